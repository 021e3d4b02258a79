#include "common/base/thread.h"

#include <signal.h>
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
