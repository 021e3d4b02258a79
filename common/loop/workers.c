#include "common/loop/workers.h"

#include "common/base/thread.h"

static void *run_worker(void *loop)
{
	loop_run(loop);
	return NULL;
}

int worker_start(struct loop **loop, pthread_t *thread, enum spin_policy spin, struct error *error)
{
	int err = loop_create(loop, error);

	if (err < 0)
		return err;
	/* Each turn on epoll is a system call, which makes a spin too long to be called brief. */
	if (spin == SPIN_ALWAYS || loop_has_uring(*loop))
		loop_set_spin(*loop, spin);
	err = thread_start(thread, "worker", run_worker, *loop, error);
	if (err < 0)
		loop_destroy(*loop);
	return err;
}

void worker_stop(struct loop *loop, pthread_t thread)
{
	loop_stop(loop);
	pthread_join(thread, NULL);
	loop_destroy(loop);
}

int workers_start(struct workers *workers, unsigned count, enum spin_policy spin,
		  struct error *error)
{
	assert(count <= WORKERS_MAX);
	for (workers->count = 0; workers->count < count; workers->count++) {
		int err = worker_start(&workers->loops[workers->count],
				       &workers->threads[workers->count], spin, error);

		if (err < 0) {
			workers_stop(workers);
			return err;
		}
	}
	return 0;
}

void workers_stop(struct workers *workers)
{
	for (unsigned i = 0; i < workers->count; i++)
		worker_stop(workers->loops[i], workers->threads[i]);
	workers->count = 0;
}
