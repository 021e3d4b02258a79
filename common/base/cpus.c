#include "common/base/cpus.h"

#include <ctype.h>
#include <glob.h>
#include <limits.h>
#include <stdlib.h>

#include "common/base/host.h"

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
