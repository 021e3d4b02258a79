/*
 * A change to the records: start-up, a reload or a command. It goes in steps, between which other
 * changes run. It does all that can fail before it edits a record for good. The server does not
 * stop before it has ended.
 */
#pragma once

#include "common/base/log.h"
#include "common/report.h"
#include "server/daemon/record.h"

/* After this, a source that is still being opened or closed holds up no start and no reload. */
#define SOURCE_PATIENCE (5 * SECOND)

struct change;

/* Fails, with change->error set; or returns what one of the calls under "Steps" returns. */
typedef int change_step(struct change *change);
typedef bool change_condition(struct change *change);
/* The answer is the callee's, and is NULL after a failure. */
typedef void change_done_fn(void *context, json_object *answer, int result,
			    const struct error *error);

struct change {
	struct manager *manager;
	json_object *answer;
	struct error error;
	int result;                             /* set once a step has failed */
	change_step *undo;                      /* runs then, once, in place of the end; or NULL */
	void (*destroy)(struct change *change); /* frees what it has beside itself; or NULL */
	struct record *record;                  /* held until the end; or NULL */

	change_done_fn *done; /* may be NULL */
	void *context;
	struct list node, queue_node;
	change_step *work, *next;
	change_condition *condition;
	uint64_t deadline;
	struct timer timer;
	struct blocking_call call;
};

void manager_init(struct manager *manager);

/* `size` is that of a struct that begins with the change. It is zeroed, and freed at the end. */
void *change_create(struct manager *manager, size_t size, change_done_fn *done, void *context);
void change_start(struct change *change, change_step *first);
void change_hold_record(struct change *change, struct record *record);
/* Something that did not go as asked: for the log and the answer. */
void change_note(struct change *change, const char *format, ...) PRINTF_LIKE(2);
void change_add_note(struct change *change, enum log_level level, const char *text);

/* Steps. */

/* Runs `work` in the blocking pool, and then `next` unless it has failed. */
int change_offload(struct change *change, change_step *work, change_step *next);
/* Runs `next` once the condition holds or the time is up. A NULL condition never holds. */
int change_await(struct change *change, change_condition *condition, uint64_t timeout,
		 change_step *next);
/* Runs `next` once no other change uses the config files. Wait for no export's disk meanwhile. */
int change_lock_config(struct change *change, change_step *next);
/* Not a step. The end does it too. */
void change_unlock_config(struct change *change);
/* Answers, with change->result, and frees the change. */
int change_end(struct change *change);

/* The config files. These block, and need the lock. */

int change_load_config(struct change *change, struct config **config);
/* Makes the export's drop-in say what `export`, one of the config's or a new one, says. */
int change_save_export(struct change *change, struct config *config,
		       const struct config_export *export);
/* For each export whose definition was edited. A failure is only logged. */
void change_update_drop_ins(struct change *change, struct config *config);
