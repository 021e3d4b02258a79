/*
 * The client's end of one queue's link on one path. On the queue's worker, it moves each request by
 * the one-sided path where the window allows, and else by the staged path.
 */
#pragma once

#include "client/lib/backlog.h"
#include "client/lib/queue.h"
#include "common/base/arena.h"
#include "common/wire/records.h"

/* Called on the main loop. */
struct client_io_queue_events {
	void (*broken)(void *context, int code, const struct error *error);
	/* It has left its link, and still holds the requests that were in flight. */
	void (*detached)(void *context);
};

struct client_io_queue_window {
	uint64_t bytes; /* 0 if there is none */
	uint32_t key;
	uint64_t address;
	bool is_writable;
};

struct client_io_queue_setup {
	struct queue *queue;
	unsigned path;
	struct link *link;
	const struct link_mr *pool_mr; /* NULL on an encrypted link */
	uint32_t staging_key;
	uint64_t staging_address;
	uint32_t staging_bytes;
	struct client_io_queue_window window;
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
	struct backlog backlog;
	/* The last direct request waits here until it is known whether it ends a batch. */
	struct io_request *held;
	size_t batch_bytes;

	struct task attach, detach, release; /* posted to the worker */
	struct task broken, detached;        /* posted home */
	int failure;
	struct error error;
};

/* For the main loop, in this order. */

struct client_io_queue *client_io_queue_attach(const struct client_io_queue_setup *setup);
void client_io_queue_detach(struct client_io_queue *io_queue);
/* Once its link is destroyed and fenced: hands its requests back to the queue, and frees it. */
void client_io_queue_release(struct client_io_queue *io_queue);

/* For the queue. */

/* Takes the request from its list, or gives false: then the queue is scheduled when it might. */
bool client_io_queue_send(struct client_io_queue *io_queue, struct io_request *req);
void client_io_queue_flush(struct client_io_queue *io_queue);
