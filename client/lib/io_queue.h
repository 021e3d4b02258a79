/*
 * The client's end of one queue's link on one path. On the queue's worker, it moves each piece by
 * the one-sided path where the window allows, and else by the staged path.
 */
#pragma once

#include "client/lib/backlog.h"
#include "client/lib/queue.h"
#include "common/base/arena.h"
#include "common/wire/records.h"

/* Called on the home loop. */
struct lane_events {
	void (*broken)(void *context, int code, const struct error *error);
	/* It has left its link, and still holds the pieces that were in flight. */
	void (*detached)(void *context);
};

struct lane_window {
	uint64_t bytes; /* 0 if there is none */
	uint32_t key;
	uint64_t address;
	bool is_writable;
};

struct lane_setup {
	struct queue *queue;
	unsigned path;
	struct link *link;
	const struct link_region *pool_region; /* NULL on a sealed link */
	uint32_t staging_key;
	uint64_t staging_address;
	uint32_t staging_bytes;
	struct lane_window window;
	const struct lane_events *events;
	void *context;
};

struct lane {
	struct lane_setup setup;
	struct packer packer;
	struct arena staging; /* the server's area, which is ours to divide */
	struct list staged;
	struct list direct; /* in the order of their transfers */
	unsigned piece_count;
	struct backlog backlog;
	/* The last direct piece waits here until it is known whether it ends a batch. */
	struct piece *held;
	size_t batch_bytes;

	struct task attach, detach, release; /* posted to the worker */
	struct task broken, detached;        /* posted home */
	int failure;
	struct error error;
};

/* For the home loop, in this order. */

struct lane *lane_attach(const struct lane_setup *setup);
void lane_detach(struct lane *lane);
/* Once its link is destroyed and fenced: hands its pieces back to the queue, and frees it. */
void lane_release(struct lane *lane);

/* For the queue. */

/* Takes the piece from its list, or gives false: then the queue is scheduled when it might. */
bool lane_send(struct lane *lane, struct piece *piece);
void lane_flush(struct lane *lane);
