#include "server/backend/sync.h"

#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "server/backend/size.h"

void sync_note_failure(struct source *source, int err)
{
	if (source_set_fatal_error(source, BACKEND_SYNC_FAILED))
		log_error("cannot sync %s: %s, so acknowledged writes may be lost and all its I/O "
			  "now fails; repair the disk, check the data, then export it again",
			  source->name, strerror(-err));
}

static int sync_in_turn(struct source *source)
{
	if (source_has_failed(source))
		return -EIO;

	int err = source->backend.is_read_only ? 0 : errno_unless(fdatasync(source->fd) == 0);

	if (err < 0)
		sync_note_failure(source, err);
	size_detect_shrink(source);
	return err == 0 && source_has_failed(source) ? -EIO : err;
}

/* The kernel reports a write-back error once, so a sync beside the failing one would succeed. */
int sync_now(struct syncer *syncer)
{
	pthread_mutex_lock(&syncer->turn);
	int err = sync_in_turn(syncer->source);

	pthread_mutex_unlock(&syncer->turn);
	return err;
}

static void finish_follower(struct task *task)
{
	struct request *request = container_of(task, struct request, task);

	request_finish(request, request->result);
}

static void finish_leader(struct job *job)
{
	struct request *request = container_of(job, struct request, job);

	request_finish(request, request->result);
}

static void lead(struct task *task);

static void choose_next_leader(struct syncer *syncer)
{
	pthread_mutex_lock(&syncer->lock);
	struct disk_op *next = list_pop(&syncer->waiting, struct disk_op, node);

	syncer->has_leader = next != NULL;
	pthread_mutex_unlock(&syncer->lock);
	if (next != NULL)
		request_post(request_of(next), lead);
}

static void sync_for_all_waiting(struct job *job)
{
	struct request *leader = container_of(job, struct request, job);
	struct syncer *syncer = leader->disk->syncer;
	struct list followers;

	list_init(&followers);
	pthread_mutex_lock(&syncer->lock);
	list_splice(&followers, &syncer->waiting);
	pthread_mutex_unlock(&syncer->lock);

	leader->result = sync_now(syncer);

	choose_next_leader(syncer);
	for (struct disk_op *op; (op = list_pop(&followers, struct disk_op, node)) != NULL;) {
		request_of(op)->result = leader->result;
		request_post(request_of(op), finish_follower);
	}
}

static void lead(struct task *task)
{
	struct request *leader = container_of(task, struct request, task);

	leader->job = (struct job){.work = sync_for_all_waiting, .done = finish_leader};
	loop_offload(leader->disk->loop, &leader->job);
}

void sync_then_finish(struct request *request)
{
	struct syncer *syncer = request->disk->syncer;

	pthread_mutex_lock(&syncer->lock);
	bool is_leader = !syncer->has_leader;

	syncer->has_leader = true;
	if (!is_leader)
		list_append(&syncer->waiting, &op_of(request)->node);
	pthread_mutex_unlock(&syncer->lock);
	/* At the end of the turn, so that the rest of this turn's flushes come along. */
	if (is_leader) {
		request->task.run = lead;
		loop_defer(request->disk->loop, &request->task);
	}
}

void syncer_init(struct syncer *syncer, struct source *source)
{
	syncer->source = source;
	pthread_mutex_init(&syncer->turn, NULL);
	pthread_mutex_init(&syncer->lock, NULL);
	list_init(&syncer->waiting);
}

void syncer_destroy(struct syncer *syncer)
{
	pthread_mutex_destroy(&syncer->turn);
	pthread_mutex_destroy(&syncer->lock);
}
