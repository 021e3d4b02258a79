/*
 * The hand-over of a live migration. The new host's client reads beside the old host's, and takes
 * the lease only when its guest has arrived. So there are never two writers.
 */
#pragma once

#include "client/session/session.h"

/* Holds one queue's writes back, and passes all else on. */
struct write_gate {
	struct disk disk;
	struct disk *below;
	struct loop *loop;
	struct incoming *incoming;
	bool is_open;
	struct list held;
	struct task open;
};

/* Starts zeroed, and then the calls after incoming_start() do nothing. They are for the main loop.
 */
struct incoming {
	struct client_session *session;
	struct loop *main_loop;
	uint64_t deadline;
	bool has_arrived, is_open;
	struct task arrival;
	struct write_gate gates[VOLUME_QUEUES_MAX];
};

/*
 * Puts the gates into the volume of a session that defers its lease. After `patience`, an arrival
 * no longer takes the lease from another writer.
 */
void incoming_start(struct incoming *incoming, struct client_session *session,
		    struct loop *main_loop, uint64_t patience);
/* The first write does this by itself. */
void incoming_note_arrival(struct incoming *incoming);
bool incoming_holds_writes(const struct incoming *incoming);
/* Once the session has its lease, or has failed. */
void incoming_release_writes(struct incoming *incoming);
