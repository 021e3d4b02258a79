/*
 * The parts of its export that one connection has pinned, and granted to its client. It follows
 * what the export's pins offer, on the main loop. One GRANTS message is unanswered at a time.
 */
#pragma once

#include "common/wire/ctrl_msg.h"
#include "server/pins/pins.h"
#include "server/session/mem_quota.h"

enum {
	GRANTS_JOB_MAX = 64
};

struct grants;

struct grants_events {
	/* It may have become settled, or been released. */
	void (*changed)(struct grants *grants);
	/* The client has not answered a recall. The owner closes the connection. */
	void (*overdue)(struct grants *grants, const struct error *error);
};

struct grants_setup {
	struct pins *pins;
	struct ctrl_msgs *msgs;
	struct mem_account *account;
	struct io_stats *totals; /* what the client reports is added here */
	bool is_writable;
	const struct grants_events *events;
};

enum grants_state {
	GRANTS_UNUSED,
	GRANTS_OPENING, /* it pins, but tells the client nothing yet */
	GRANTS_OPEN,
	GRANTS_CLOSED, /* the client can reach nothing any more, so it unpins without asking */
};

struct grant;

/* A zeroed one is unused. All of these calls are harmless then. */
struct grants {
	struct grants_setup setup;
	enum grants_state state;
	struct pin_holder holder;
	struct grant *slots;
	unsigned held_count; /* those that are registered, or being so */
	unsigned registered_count;
	bool is_settled;
	struct task review;

	struct blocking_call call; /* registers and deregisters */
	struct grant *job[GRANTS_JOB_MAX];
	unsigned job_count;
	struct error obstacle; /* why it could not pin; or empty */
	uint64_t retry_time;

	bool awaits_answer;
	bool was_full;     /* the latest message, so more of the same recall may be to come */
	bool is_writable;  /* as the client is told; a move of the export does not change it */
	bool was_writable; /* the client may have written one-sided since its last report */
	struct timer recall_deadline;
	struct wire_offer offer;   /* as last sent */
	struct wire_totals totals; /* as last reported */
	uint64_t last_read;
	atomic_bool has_staged_read; /* workers set it */
};

void grants_start(struct grants *grants, const struct grants_setup *setup);
/* Whether it has pinned what a client should have from the start. */
bool grants_are_settled(const struct grants *grants);
/* Once OPENED has been sent. */
void grants_open(struct grants *grants);
int grants_take_usage(struct grants *grants, const struct wire_usage *usage, size_t size,
		      struct error *error);
/* Now and then: memory may have become short, or free again, through other exports' clients. */
void grants_check_room(struct grants *grants);
/* Once all the connection's links are disconnected. */
void grants_close(struct grants *grants);
bool grants_are_released(const struct grants *grants);
/* Only when it is released. */
void grants_destroy(struct grants *grants);

/* A clause; empty unless reads must be staged for now. */
const char *grants_why_staged(const struct grants *grants);

/* For a worker. */
static inline void grants_note_read(struct grants *grants, const struct disk_op *op)
{
	if (!atomic_load_explicit(&grants->has_staged_read, memory_order_relaxed))
		atomic_store_explicit(&grants->has_staged_read, true, memory_order_relaxed);
	pins_note_read(grants->setup.pins, op);
}
