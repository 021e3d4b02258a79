#include "common/base/thread.h"

#include <ctype.h>
#include <glob.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/host.h"

static cpu_set_t confinement; /* empty for none */

void thread_confine_new(const cpu_set_t *cpus)
{
	confinement = *cpus;
}

unsigned thread_cpu_count(void)
{
	return (unsigned)CPU_COUNT(&confinement) ?: host_cpu_count();
}

int thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
		 struct error *error)
{
	pthread_attr_t attributes;
	sigset_t blocked, ours;

	sigfillset(&blocked);
	sigdelset(&blocked, SIGBUS);
	sigdelset(&blocked, SIGSEGV);
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, 512 * KIB);
	/* The thread inherits this. As an attribute, the sanitizers of gcc 14 would ignore it. */
	pthread_sigmask(SIG_SETMASK, &blocked, &ours);

	int err = -pthread_create(thread, &attributes, run, argument);

	pthread_sigmask(SIG_SETMASK, &ours, NULL);
	pthread_attr_destroy(&attributes);
	if (err < 0)
		return error_set(error, err,
				 "cannot start a thread: %s; raise 'ulimit -u' or TasksMax=",
				 strerror(-err));
	pthread_setname_np(*thread, name);
	/* As an attribute, it would let no thread start once our cpuset had lost those CPUs. */
	if (CPU_COUNT(&confinement) > 0)
		pthread_setaffinity_np(*thread, sizeof(confinement), &confinement);
	return 0;
}

/* Sets of CPUs. */

static bool take_cpu(const char **text, unsigned long *cpu)
{
	char *end;

	if (!isdigit((unsigned char)**text))
		return false;
	*cpu = strtoul(*text, &end, 10);
	*text = end;
	return *cpu < CPU_SETSIZE;
}

bool cpus_add_list(cpu_set_t *cpus, const char *list)
{
	for (unsigned long first, last; take_cpu(&list, &first); list++) {
		last = first;
		if (*list == '-') {
			list++;
			if (!take_cpu(&list, &last) || last < first)
				return false;
		}
		for (unsigned long cpu = first; cpu <= last; cpu++)
			CPU_SET(cpu, cpus);
		if (*list != ',')
			return *list == '\0';
	}
	return false;
}

cpu_set_t cpus_near_cards(const char *pattern)
{
	char path[PATH_MAX], list[4096];
	cpu_set_t cpus = {0};
	glob_t files = {0};

	text_format(path, sizeof(path), "/sys/class/infiniband/%s/device/local_cpulist", pattern);
	glob(path, GLOB_NOSORT, NULL, &files);
	for (size_t i = 0; i < files.gl_pathc; i++)
		if (host_read_text(files.gl_pathv[i], list, sizeof(list)) == 0)
			cpus_add_list(&cpus, list);
	globfree(&files);
	return cpus;
}

/* The vectors of the CPUs in `wanted`, as a set. */
static cpu_set_t vectors_of(const cpu_set_t *wanted, const cpu_set_t *near, unsigned vector_count)
{
	unsigned next_near = 0, next_far = (unsigned)CPU_COUNT(near);
	cpu_set_t vectors = {0};

	for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++) {
		unsigned vector = CPU_ISSET(cpu, near) ? next_near++ : next_far++;

		if (CPU_ISSET(cpu, wanted) && vector < vector_count)
			CPU_SET(vector, &vectors);
	}
	return vectors;
}

unsigned cpus_choose_vector(const cpu_set_t *wanted, const cpu_set_t *near, unsigned vector_count,
			    unsigned turn)
{
	cpu_set_t both;

	CPU_AND(&both, wanted, near);

	cpu_set_t vectors = vectors_of(&both, near, vector_count);

	if (CPU_COUNT(&vectors) == 0)
		vectors = vectors_of(wanted, near, vector_count);
	if (CPU_COUNT(&vectors) == 0)
		vectors = vectors_of(near, near, vector_count);
	if (CPU_COUNT(&vectors) == 0)
		return turn % (vector_count ?: 1);

	unsigned vector = 0;

	for (unsigned left = turn % (unsigned)CPU_COUNT(&vectors);
	     !CPU_ISSET(vector, &vectors) || left-- > 0;)
		vector++;
	return vector;
}
