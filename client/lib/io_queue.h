/*
 * The client's end of one queue's link on one path. On the queue's worker, it moves each request by
 * the one-sided path where a grant allows, and else by the staged path.
 */
#pragma once

#include "client/lib/buffers.h"
#include "client/lib/grants.h"
#include "client/lib/opening.h"
#include "client/lib/queue.h"
#include "common/wire/records.h"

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
