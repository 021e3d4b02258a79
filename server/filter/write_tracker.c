#include "server/filter/write_tracker.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

struct write_tracker {
	struct filter filter;
	struct byte_range recent[RECENT_WRITES];

	pthread_mutex_t lock; /* guards the rest, and each disk's `is_settled` */
	struct list disks;
	enum tracker_mode mode;
	uint64_t frontier;
	uint64_t quota_bytes;        /* what is left of it */
	struct change_list *changes; /* NULL while it is off */
};

struct tracked_disk {
	struct disk disk;
	struct list node;
	struct write_tracker *tracker;
	struct disk *below;
	struct filter_user user;
	enum tracker_mode mode; /* the tracker's, as of the last review */
	bool is_settled, is_cancelled;
	unsigned write_count;
	struct list held;
	struct task review;
};

/* On a worker. */

static bool may_pass(struct tracked_disk *disk, const struct disk_op *op)
{
	struct write_tracker *tracker = disk->tracker;

	if (disk->mode != TRACKER_LISTING || !disk_command_modifies(op->command))
		return disk->mode != TRACKER_PAUSED;
	pthread_mutex_lock(&tracker->lock);

	bool is_copied = op->offset < tracker->frontier;
	bool passes = !is_copied || tracker->quota_bytes > 0;

	if (is_copied)
		tracker->quota_bytes -=
			min_u64(tracker->quota_bytes, max_u64(op->length, CHANGE_BYTES_MIN));
	pthread_mutex_unlock(&tracker->lock);
	return passes;
}

static void submit(struct disk *interface, struct disk_op *op)
{
	struct tracked_disk *disk = container_of(interface, struct tracked_disk, disk);

	if (may_pass(disk, op)) {
		disk_submit(disk->below, op);
		return;
	}
	op->node = (struct list){0};
	list_append(&disk->held, &op->node);
}

static void review(struct task *task)
{
	struct tracked_disk *disk = container_of(task, struct tracked_disk, review);
	struct list ops;

	pthread_mutex_lock(&disk->tracker->lock);
	disk->mode = disk->tracker->mode;
	pthread_mutex_unlock(&disk->tracker->lock);
	disk->user.follow_backend(disk->user.context);
	pthread_mutex_lock(&disk->tracker->lock);
	/* A later mode has posted this task again. */
	disk->is_settled =
		disk->mode == disk->tracker->mode &&
		(disk->mode != TRACKER_PAUSED || !disk->user.is_busy(disk->user.context));
	pthread_mutex_unlock(&disk->tracker->lock);

	list_init(&ops);
	list_splice(&ops, &disk->held);
	for (struct disk_op *op; (op = list_pop(&ops, struct disk_op, node)) != NULL;) {
		if (disk->is_cancelled)
			op->done(op, -ECANCELED);
		else
			submit(&disk->disk, op);
	}
}

/* The quota keeps the list short. If it fills all the same, its last range grows. */
static void list_change(struct change_list *changes, uint64_t offset, uint64_t end)
{
	if (changes->count == CHANGES_MAX) {
		const struct byte_range *last = &changes->ranges[--changes->count];

		end = max_u64(end, last->offset + last->length);
		offset = min_u64(offset, last->offset);
	}
	changes->ranges[changes->count++] = (struct byte_range){offset, end - offset};
}

/*
 * No lock: racing workers may pair one's offset with another's length, which is still a valid
 * sample.
 */
static void note_recent(struct tracked_disk *disk, const struct disk_op *op)
{
	struct byte_range *slot = &disk->tracker->recent[disk->write_count++ % RECENT_WRITES];

	__atomic_store_n(&slot->offset, op->offset, __ATOMIC_RELAXED);
	__atomic_store_n(&slot->length, op->length, __ATOMIC_RELAXED);
}

/* A change is listed at its end, since a copy may have read its range at any time before that. */
static void note_done(struct disk *interface, const struct disk_op *op)
{
	struct tracked_disk *disk = container_of(interface, struct tracked_disk, disk);
	struct write_tracker *tracker = disk->tracker;

	if (disk->mode == TRACKER_PAUSED)
		loop_post(disk->user.loop, &disk->review);
	if (!disk_command_modifies(op->command))
		return;
	note_recent(disk, op);
	if (disk->mode == TRACKER_OFF)
		return;
	pthread_mutex_lock(&tracker->lock);
	if (tracker->changes != NULL && op->offset < tracker->frontier)
		list_change(tracker->changes, op->offset,
			    min_u64(op->offset + op->length, tracker->frontier));
	pthread_mutex_unlock(&tracker->lock);
}

static struct disk *open_disk(struct filter *filter, struct disk *below,
			      const struct filter_user *user)
{
	struct write_tracker *tracker = container_of(filter, struct write_tracker, filter);
	struct tracked_disk *disk = allocate(sizeof(*disk));

	*disk = (struct tracked_disk){
		.disk.submit = submit,
		.tracker = tracker,
		.below = below,
		.user = *user,
		.is_settled = true,
		.review.run = review,
	};
	list_init(&disk->held);
	pthread_mutex_lock(&tracker->lock);
	disk->mode = tracker->mode;
	list_append(&tracker->disks, &disk->node);
	pthread_mutex_unlock(&tracker->lock);
	return &disk->disk;
}

static void cancel_disk(struct disk *interface)
{
	struct tracked_disk *disk = container_of(interface, struct tracked_disk, disk);

	disk->is_cancelled = true;
	if (!list_is_empty(&disk->held))
		loop_post(disk->user.loop, &disk->review);
}

static void close_disk(struct disk *interface)
{
	struct tracked_disk *disk = container_of(interface, struct tracked_disk, disk);

	pthread_mutex_lock(&disk->tracker->lock);
	list_remove(&disk->node);
	pthread_mutex_unlock(&disk->tracker->lock);
	loop_withdraw(disk->user.loop, &disk->review);
	free(disk);
}

/* For a move. */

void write_tracker_set_mode(struct write_tracker *tracker, enum tracker_mode mode)
{
	pthread_mutex_lock(&tracker->lock);
	if (mode == TRACKER_OFF) {
		free(tracker->changes);
		tracker->changes = NULL;
	} else if (tracker->changes == NULL) {
		tracker->changes = allocate(sizeof(*tracker->changes));
		tracker->frontier = 0;
	}
	tracker->mode = mode;
	list_for_each(disk, &tracker->disks, struct tracked_disk, node) {
		disk->is_settled = false;
		loop_post(disk->user.loop, &disk->review);
	}
	pthread_mutex_unlock(&tracker->lock);
}

bool write_tracker_is_settled(struct write_tracker *tracker)
{
	bool is_settled = true;

	pthread_mutex_lock(&tracker->lock);
	list_for_each(disk, &tracker->disks, struct tracked_disk, node)
		is_settled &= disk->is_settled;
	pthread_mutex_unlock(&tracker->lock);
	return is_settled;
}

void write_tracker_set_frontier(struct write_tracker *tracker, uint64_t end)
{
	pthread_mutex_lock(&tracker->lock);
	tracker->frontier = end;
	pthread_mutex_unlock(&tracker->lock);
}

void write_tracker_take_changes(struct write_tracker *tracker, struct change_list *changes,
				uint64_t quota_bytes)
{
	pthread_mutex_lock(&tracker->lock);
	changes->count = 0;
	if (tracker->changes != NULL) {
		*changes = *tracker->changes;
		tracker->changes->count = 0;
	}
	if (tracker->quota_bytes == 0) {
		list_for_each(disk, &tracker->disks, struct tracked_disk, node)
			loop_post(disk->user.loop, &disk->review);
	}
	tracker->quota_bytes = quota_bytes;
	pthread_mutex_unlock(&tracker->lock);
}

/* Its life. */

struct byte_range *write_tracker_recent(struct write_tracker *tracker)
{
	return tracker->recent;
}

struct filter *write_tracker_filter(struct write_tracker *tracker)
{
	return &tracker->filter;
}

struct write_tracker *write_tracker_create(void)
{
	static const struct filter_ops ops = {open_disk, cancel_disk, close_disk, note_done};
	struct write_tracker *tracker = allocate(sizeof(*tracker));

	tracker->filter.ops = &ops;
	pthread_mutex_init(&tracker->lock, NULL);
	list_init(&tracker->disks);
	return tracker;
}

void write_tracker_destroy(struct write_tracker *tracker)
{
	assert(list_is_empty(&tracker->disks) && tracker->mode == TRACKER_OFF);
	pthread_mutex_destroy(&tracker->lock);
	free(tracker);
}
