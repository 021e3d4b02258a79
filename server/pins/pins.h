/*
 * An export's pins: the parts that its connections may pin and grant to their clients.
 *
 * A pin keeps the pages that it found, even if the source drops them. A client would then read old
 * bytes, and its one-sided writes would be lost. So pins must end before pages are dropped:
 *
 *   - A trim or a zero waits until no connection holds a part in its range.
 *   - Another program must open the source first. That recalls every part, and until they are all
 *     back no write or flush is acknowledged. Pins begin again once the server is alone with it.
 *
 * It runs on the main loop, but for the calls that say that they are for a worker.
 */
#pragma once

#include <pthread.h>

#include "server/pins/parts.h"

enum pins_state {       /* what it waits for */
	PINS_OFF,       /* a reason to pin, with nothing in the way */
	PINS_PREPARING, /* a job that maps the first parts, and makes sure that we are alone */
	PINS_ON,
	PINS_RECALLING, /* the connections to unpin everything */
	PINS_ENDING,    /* a job that finds out whether one-sided writes were lost */
	PINS_STATE_COUNT
};

/* A connection that takes the offered parts. */
struct pin_holder {
	struct list node;
	struct task *review; /* deferred when the offer may have changed */
};

/* A worker's wait. `resume` is posted to its loop at the end. */
struct pin_wait {
	struct list node;
	struct loop *loop;
	struct task resume;
	uint64_t start, end; /* of what a trim or zero may drop */
	bool is_waiting;
};

struct pins_setup {
	const char *name;
	struct backend *backend;
	struct loop *loop;
	struct pin_budget *budget;
	uint64_t (*measure_reclaimable)(void); /* blocks */
	struct task *changed; /* deferred when it has become idle, or the backend may have failed */
};

struct pins_job {
	struct blocking_call call;
	struct list parts;
	enum pins_state state; /* in which it began */
	bool follows_failure;
	bool has_unsure_writes;
	uint64_t reclaimable_bytes;
};

struct pins {
	struct pins_setup setup;
	enum pins_state state;
	struct parts parts; /* from the first holder on */
	struct list holders;
	const char *needs_cpu;
	struct error obstacle; /* why the last try failed; or empty */
	uint64_t retry_time;
	bool is_due;            /* a tick has passed since the last job began */
	bool has_unsure_writes; /* one-sided ones, which may have come after another program's open
				 */
	struct pins_job job;
	struct timer tick;
	struct task review, opened;
	struct task wake; /* posted by workers */

	atomic_bool is_ticking;
	atomic_bool is_active; /* not PINS_OFF */
	pthread_mutex_t lock;  /* guards these lists of struct pin_wait */
	struct list drops, acknowledgements;
};

void pins_init(struct pins *pins, const struct pins_setup *setup);
/* It becomes idle by itself once no holder is left. */
bool pins_are_idle(const struct pins *pins);
/* Only when it is idle. */
void pins_destroy(struct pins *pins);
/* Looks at everything afresh, soon. */
void pins_review(struct pins *pins);
/* Recalls every part while `why` is set. It is a clause that outlives the export, or NULL. */
void pins_set_needs_cpu(struct pins *pins, const char *why);

/* Whether nothing is pinned, and no one-sided write can land any more. */
bool pins_are_off(const struct pins *pins);
/* For a move, while they are off and no op is at the backend. It may take away `backend`'s pinning.
 */
void pins_change_backend(struct pins *pins, struct backend *backend);

/* A clause that says why nothing can be pinned now; empty if something can. */
const char *pins_why_staged(const struct pins *pins);
bool pins_are_offered(const struct pins *pins);
uint64_t pins_pinned_bytes(const struct pins *pins);

/* For holders. */

void pins_add_holder(struct pins *pins, struct pin_holder *holder);
/* It must hold no part. */
void pins_remove_holder(struct pins *pins, struct pin_holder *holder);
/* Whether the first offer of an export that pins everything is on its way. */
bool pins_are_starting(const struct pins *pins);
void pins_note_usage(struct pins *pins, unsigned slot, unsigned weight);
/* A client has written one-sided since the last such call for it, or may have. */
void pins_note_writes(struct pins *pins);

/* For workers. */

/* For a staged read by a client that could be granted parts. */
void pins_note_read(struct pins *pins, const struct disk_op *op);
/* Before a trim or zero. False means wait. Either way, end it once the op is done. */
bool pins_begin_drop(struct pins *pins, const struct disk_op *op, struct pin_wait *wait);
void pins_end_drop(struct pins *pins, struct pin_wait *wait);
/* Between a change or flush and its answer. False means wait, and then ask again. */
bool pins_may_acknowledge(struct pins *pins, struct pin_wait *wait);
