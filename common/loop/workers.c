#include "common/loop/workers.h"

#include "common/base/thread.h"

static void *run_worker(void *loop)
{
	loop_run(loop);
	return NULL;
}

static int add_worker(struct workers *workers, enum spin_policy spin, struct error *error)
{
	struct loop **loop = &workers->loops[workers->count];
	int err = loop_create(loop, error);

	if (err < 0)
		return err;
	/* Each turn on epoll is a system call, which makes a spin too long to be called brief. */
	if (spin == SPIN_ALWAYS || loop_has_uring(*loop))
		loop_set_spin(*loop, spin);
	err = thread_start(&workers->threads[workers->count], "worker", run_worker, *loop, error);
	if (err < 0) {
		loop_destroy(*loop);
		return err;
	}
	workers->count++;
	return 0;
}

int workers_start(struct workers *workers, unsigned count, enum spin_policy spin,
		  struct error *error)
{
	assert(count <= WORKERS_MAX);
	for (workers->count = 0; workers->count < count;) {
		int err = add_worker(workers, spin, error);

		if (err < 0) {
			workers_stop(workers);
			return err;
		}
	}
	return 0;
}

void workers_stop(struct workers *workers)
{
	for (unsigned i = 0; i < workers->count; i++) {
		loop_stop(workers->loops[i]);
		pthread_join(workers->threads[i], NULL);
		loop_destroy(workers->loops[i]);
	}
	workers->count = 0;
}
