/* All the queues of a session, as the main loop sees them, and the flushes that it makes itself. */
#pragma once

#include "client/lib/queue.h"
#include "client/lib/volume.h"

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
