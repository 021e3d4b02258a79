#include "client/lib/fences.h"

#include <stdlib.h>

enum {
	/* A stalled disk can hold up one fence for each path. The server allows more than this. */
	FENCES_AT_ONCE = 2 * WIRE_PATHS_MAX
};

struct fence {
	struct list node;
	struct client_conn *closed;
	uint64_t askers[WIRE_PATHS_MAX]; /* the generation on each path that has asked */
};

void fences_init(struct fences *fences)
{
	list_init(&fences->waiting);
}

void fences_add(struct fences *fences, struct client_conn *closed)
{
	if (!client_conn_was_up(closed)) {
		client_conn_release(closed);
		return;
	}

	struct fence *fence = allocate(sizeof(*fence));

	fence->closed = closed;
	list_append(&fences->waiting, &fence->node);
}

void fences_ask(struct fences *fences, unsigned path, struct client_conn *asker)
{
	uint64_t generation = client_conn_generation(asker);
	unsigned count = 0;

	list_for_each(fence, &fences->waiting, struct fence, node) {
		if (++count > FENCES_AT_ONCE)
			break;
		if (fence->askers[path] != generation)
			client_conn_ask_for_fence(asker, client_conn_generation(fence->closed));
		fence->askers[path] = generation;
	}
}

static void release(struct fence *fence)
{
	client_conn_release(fence->closed);
	list_remove(&fence->node);
	free(fence);
}

void fences_confirm(struct fences *fences, uint64_t generation)
{
	list_for_each(fence, &fences->waiting, struct fence, node)
		if (client_conn_generation(fence->closed) == generation)
			release(fence);
}

void fences_drop(struct fences *fences)
{
	list_for_each(fence, &fences->waiting, struct fence, node)
		release(fence);
}
