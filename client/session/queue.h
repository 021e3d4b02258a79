/*
 * One worker's share of the session. A queue cuts operations into requests and gives each to an
 * I/O queue, of which it has one for every path that is up. With no I/O queue, operations wait.
 */
#pragma once

#include <stdatomic.h>

#include "client/session/samples.h"
#include "client/session/volume.h"
#include "common/base/arena.h"
#include "common/base/util.h"
#include "common/disk/stats.h"
#include "common/wire/wire.h"

/*
 * Tells whether any acknowledged write is not yet known to be durable. Writes are grouped into
 * numbered periods, and sending a flush ends a period. All queues share one tracker, but only the
 * first write of a period changes it, so that they do not fight over its cache line.
 */

struct flush_tracker {
	_Atomic uint64_t written; /* the latest period that has a write */
	_Atomic uint64_t ended;   /* the latest for which a flush has been sent */
	_Atomic uint64_t flushed; /* the latest for which one has succeeded */
};

static inline void raise_to(_Atomic uint64_t *value, uint64_t least)
{
	uint64_t seen = atomic_load(value);

	while (seen < least && !atomic_compare_exchange_weak(value, &seen, least))
		continue;
}

/* For a write that the server has answered, before its caller hears of that. */
static inline void flush_tracker_note_write(struct flush_tracker *tracker)
{
	raise_to(&tracker->written, atomic_load(&tracker->ended) + 1);
}

/* Just before a flush is sent. Returns the period that it covers. */
static inline uint64_t flush_tracker_begin_flush(struct flush_tracker *tracker)
{
	uint64_t period = atomic_load(&tracker->written);

	raise_to(&tracker->ended, period);
	return period;
}

static inline void flush_tracker_end_flush(struct flush_tracker *tracker, uint64_t period)
{
	raise_to(&tracker->flushed, period);
}

static inline bool flush_tracker_is_dirty(const struct flush_tracker *tracker)
{
	return atomic_load(&tracker->flushed) < atomic_load(&tracker->written);
}

enum path_policy {
	PATH_LEAST_BUSY,
	PATH_FAILOVER,
};

enum io_request_state { /* who may touch its data */
	REQUEST_FREE,
	REQUEST_UNSENT, /* the queue */
	REQUEST_STAGED, /* the server, until it replies or the I/O queue is fenced */
	REQUEST_DIRECT, /* the card, until the transfer completes or the I/O queue is fenced */
};

/* A place in the server's memory. */
struct remote_place {
	uint64_t address;
	uint32_t key;
	unsigned slot;
};

/* A request's index in its queue is its tag on the wire. */
struct io_request {
	struct list node;
	enum io_request_state state;
	struct disk_op *op;
	uint32_t start; /* within the operation */
	uint32_t length;
	struct client_io_queue *io_queue;
	uint64_t sent;
	size_t staging_offset;
	bool is_inline;           /* its data travels within a message */
	const struct link_mr *mr; /* else the region that holds it, unless the link encrypts */
	uint8_t *bounce;          /* a place in the pool that stands in for other memory, or NULL */
	uint64_t write_number;    /* see write_count of the I/O queue */
	uint64_t flush_period;    /* what a flush covers */
	struct remote_place place; /* of a direct request's data */
	bool ends_batch;           /* a direct request whose transfer notifies */
	bool is_abandoned;         /* its data is no longer ours to touch */
	struct sampled_request sampled;
};

/* Where the operation has the request's data. */
static inline uint8_t *io_request_data(const struct io_request *req)
{
	return (uint8_t *)req->op->data + req->start;
}

struct queue_setup {
	struct loop *main_loop;
	struct loop *loop;
	size_t pool_bytes;
	unsigned depth;
	enum path_policy policy;
	struct flush_tracker *flush_tracker;
	struct sampler sampler;
};

struct queue {
	struct disk disk;
	struct loop *loop;
	uint8_t *pool; /* pool_bytes for the front end, then a page for reading writes back */
	size_t pool_bytes;
	struct arena bounces; /* divides the pool, for a front end whose data lies elsewhere */
	enum path_policy policy;
	struct flush_tracker *flush_tracker;
	struct sampler sampler;
	unsigned depth;
	struct io_request *requests;
	struct list free_requests;
	struct list unsent;
	struct list uncut;  /* operations with a part that is in no request yet */
	struct list active; /* all operations, oldest first */
	unsigned active_count;
	uint64_t active_load;
	struct client_io_queue *io_queues[WIRE_PATHS_MAX];
	unsigned path_count; /* no later entry has ever been used */
	unsigned next_path;
	bool has_failed;
	struct task pump;
	struct task *released; /* see queue_abandon() */

	struct task fail, stop; /* posted from the main loop */
	struct loop *main_loop;
	struct task *stopped;

	struct io_stats stats;
	counter cached_write_count; /* writes that only a flush makes durable */
	counter copied_bytes;       /* payload that has passed through a message or a bounce */
	counter oldest_request;     /* when it was submitted, or FOREVER */
};

enum {
	QUEUE_SCRATCH_BYTES = 4096
};

/* For the main loop. */

int queue_init(struct queue *queue, const struct queue_setup *setup, struct error *error);
/* From now on operations fail, each as soon as no I/O queue holds a request of it. */
void queue_fail(struct queue *queue);
/* For a queue with no operations, whose I/O queues have all been released. Then destroy it. */
void queue_stop(struct queue *queue, struct task *stopped);
void queue_destroy(struct queue *queue);

/*
 * On the worker, for one operation at a time: nothing more of it is sent, and it fails once what
 * was sent has ended or been fenced. Runs `released` as soon as no link can reach its data, which
 * may cost a connection. A stop need not wait for it.
 */
void queue_abandon(struct disk *disk, struct disk_op *op, struct task *released);

/* For its I/O queues, on the worker. */

void queue_schedule(struct queue *queue);
/* For when a link is gone. */
void queue_review_abandoned(struct queue *queue);
/* The only writer of a request's state. */
void io_request_enter(struct io_request *req, enum io_request_state state);
/* Gives the request a bounce. False means wait. */
bool queue_take_bounce(struct queue *queue, struct io_request *req);
/* Harmless if it has none. */
void queue_return_bounce(struct queue *queue, struct io_request *req);
void queue_complete(struct queue *queue, struct io_request *req, int result, uint64_t disk_time,
		    uint64_t limit_time);
/* Takes requests that the server is known to be done with, to send them again. */
void queue_replay(struct queue *queue, struct list *requests);

/* All the queues of a session, as the main loop sees them, and the flushes that it makes itself. */

/* Called on the main loop. */
struct queue_set_events {
	void (*idle)(void *context); /* each second in which no write has completed */
	void (*flushed)(void *context, int result);
	void (*stopped)(void *context);
};

struct queue_set {
	struct loop *main_loop;
	const struct queue_set_events *events;
	void *context;
	struct queue queues[VOLUME_QUEUES_MAX];
	unsigned count;

	struct timer tick;
	uint64_t write_count; /* at the last tick */
	struct disk_op flush;
	struct task send_flush, report_flush;
	bool is_flushing;
	int flush_result;

	unsigned stopped_count;
	struct task stop_next;
};

struct queue_totals {
	struct io_stats stats;
	uint64_t copied_bytes;
	uint64_t oldest_request; /* when it was submitted, or FOREVER */
};

void queue_set_init(struct queue_set *set, struct loop *main_loop,
		    const struct queue_set_events *events, void *context);
/* Adds a queue, here and to the volume. */
int queue_set_add(struct queue_set *set, const struct queue_setup *setup, struct volume *volume,
		  struct error *error);
void queue_set_destroy(struct queue_set *set);

/* Does nothing if a flush is under way. */
void queue_set_flush(struct queue_set *set);
bool queue_set_is_flushing(const struct queue_set *set);
/* As queue_fail() and queue_stop(), for each. */
void queue_set_fail(struct queue_set *set);
void queue_set_stop(struct queue_set *set);

void queue_set_sum(const struct queue_set *set, struct queue_totals *totals);
