/*
 * The client's end of one queue's link on one path. On the queue's worker, it moves each request by
 * the one-sided path where a grant allows, and else by the staged path.
 */
#pragma once

#include "client/session/buffers.h"
#include "client/session/queue.h"
#include "common/disk/stats.h"
#include "common/wire/ctrl_msg.h"
#include "common/wire/records.h"

/*
 * The parts of the export that one connection may reach one-sided. The main loop changes the table
 * as the server says, and answers it. The I/O queues look each request up in it, with no lock.
 */

struct grant {
	/* One more than the part's number, or 0. The rest is valid while this is set. */
	_Atomic uint64_t tag;
	uint64_t address;
	uint32_t bytes;
	uint32_t key;
};

/* What one I/O queue has moved one-sided. Only its worker writes here. */
struct grant_usage {
	counter counts[2], bytes[2];               /* by DISK_READ and DISK_WRITE */
	_Atomic uint32_t weights[WIRE_SLOT_COUNT]; /* of the reads in each slot; they wrap */
};

/* The owner sets `msgs`, and leaves the rest zeroed. */
struct client_grants {
	struct ctrl_msgs *msgs;
	_Atomic unsigned part_shift; /* 0 until the server's first word, and then it stays */
	bool is_writable;            /* set before that */
	char why_staged[sizeof(((struct wire_offer *)0)->why_staged)];
	struct grant *slots;
	unsigned slot_count; /* up to the last that was ever granted */

	const struct grant_usage *usages[WIRE_QUEUES_MAX];
	unsigned usage_count;
	uint32_t *reported_weights;
	uint64_t reported_count;
	bool owes_answer;
};

/*
 * Applies a GRANTS message. Answer it with client_grants_report(): at once, or if it `recalls`
 * anything, when every one-sided transfer that had begun by then has ended.
 */
int client_grants_update(struct client_grants *grants, const struct wire_grants *message,
			 size_t size, bool *recalls, struct error *error);
/* Sends a USAGE message, if it is an answer or there is news. */
void client_grants_report(struct client_grants *grants, bool is_answer);
void client_grants_destroy(struct client_grants *grants);

/* For a worker. False unless the whole range is in one granted part. */
static inline bool client_grants_find(const struct client_grants *grants, uint64_t offset,
				      uint32_t length, bool is_write, struct remote_place *place)
{
	unsigned shift = atomic_load_explicit(&grants->part_shift, memory_order_acquire);

	if (shift == 0 || (is_write && !grants->is_writable))
		return false;

	uint64_t number = offset >> shift, start = offset - (number << shift);
	const struct grant *grant = &grants->slots[wire_slot_of(number)];

	if (atomic_load_explicit(&grant->tag, memory_order_acquire) != number + 1 ||
	    !range_fits(start, length, grant->bytes))
		return false;
	*place = (struct remote_place){grant->address + start, grant->key, wire_slot_of(number)};
	return true;
}

static inline void grant_usage_add(struct grant_usage *usage, enum disk_command command,
				   unsigned slot, uint32_t length)
{
	uint32_t weight = atomic_load_explicit(&usage->weights[slot], memory_order_relaxed);

	counter_add(&usage->counts[command], 1);
	counter_add(&usage->bytes[command], length);
	atomic_store_explicit(&usage->weights[slot], weight + wire_read_weight(length),
			      memory_order_relaxed);
}

/* Memory of the server's that we may reach. */
struct remote_region {
	uint64_t address;
	uint64_t bytes;
	uint32_t key;
};

/* Called on the main loop. */
struct client_io_queue_events {
	void (*broken)(void *context, int code, const struct error *error);
	/* Answers client_io_queue_drain_direct(), unless the link has ended first. */
	void (*drained)(void *context);
	/* Every read of its check has been answered. */
	void (*checked)(void *context);
	/* It has left its link, and still holds the requests that were in flight. */
	void (*detached)(void *context);
};

struct client_io_queue_setup {
	struct queue *queue;
	unsigned path;
	struct link *link;
	const struct link_mr *pool_mr; /* NULL on an encrypted link */
	struct buffer_mrs buffers;
	struct remote_region staging;
	const struct client_grants *grants;
	struct sample_check *check; /* to run once it is attached; or NULL */
	const struct client_io_queue_events *events;
	void *context;
};

struct client_io_queue {
	struct client_io_queue_setup setup;
	struct packer packer;
	struct arena staging; /* the server's area, which is ours to divide */
	struct list staged;
	struct list direct; /* in the order of their transfers */
	unsigned request_count;
	uint64_t write_count; /* of staged writes whose data is not inline */
	unsigned idle_room;   /* of its link */
	/* The last direct request waits here until it is known whether it ends a batch. */
	struct io_request *held;
	size_t batch_bytes;
	unsigned draining_count; /* the first so many direct requests began before a recall */
	struct grant_usage usage;

	/* A change of the buffers, which is answered once no request uses one that has gone. */
	const struct buffer_mrs *new_buffers;
	struct wait_group *answers;
	bool owes_answer;

	/* Posted to the worker, and to the main loop. */
	struct task attach, join, set_buffers, drain, detach, forget_link, release;
	struct task broken, checked, answer, drained, detached;
	bool is_link_gone;
	int failure;
	struct error error;
};

/* For the main loop, in this order. */

struct client_io_queue *client_io_queue_attach(const struct client_io_queue_setup *setup);
/* From now on its queue gives it requests. Not while its check runs. */
void client_io_queue_join(struct client_io_queue *io_queue);
/* The group counts it until it has read `buffers`, and uses no other. One change at a time. */
void client_io_queue_set_buffers(struct client_io_queue *io_queue, const struct buffer_mrs *buffers,
				 struct wait_group *answers);
/* Waits for the one-sided transfers that have begun. One such wait at a time. */
void client_io_queue_drain_direct(struct client_io_queue *io_queue);
void client_io_queue_detach(struct client_io_queue *io_queue);
/* Once its link is destroyed. */
void client_io_queue_forget_link(struct client_io_queue *io_queue);
/* Once it is fenced too: hands its requests back to the queue, and frees it. */
void client_io_queue_release(struct client_io_queue *io_queue);

/* For the queue. */

/* Takes the request from its list, or gives false: then the queue is scheduled when it might. */
bool client_io_queue_send(struct client_io_queue *io_queue, struct io_request *req);
void client_io_queue_flush(struct client_io_queue *io_queue);
/* Whether the link cannot reach the request's data. If it can, this ends the connection. */
bool client_io_queue_let_go(struct client_io_queue *io_queue, const struct io_request *req);
