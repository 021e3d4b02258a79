/*
 * A change to the records: start-up, a reload or a command. It goes in steps, between which other
 * changes run. It does all that can fail before it edits a record for good. The server does not
 * stop before it has ended.
 */
#pragma once

#include "common/base/log.h"
#include "common/json/report.h"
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
/* For each export whose definition was edited. A failure is only logged. */
void change_update_drop_ins(struct change *change, struct config *config);

/* A command's edit of one record, which is saved in the config before it takes effect. */

enum edit_kind {
	EDIT_SET,
	EDIT_ADD,
	EDIT_REMOVE,
};

enum keeping {
	KEEP_IF_POSSIBLE,
	KEEP_OR_FAIL, /* --save */
	KEEP_NOT,     /* --temporary */
};

struct edit {
	struct change change;
	enum edit_kind kind;
	enum keeping keeping;
	struct export_settings settings;
	/* To set: those that change. To remove: those that the config must still agree on. */
	unsigned options;

	int (*check)(struct change *change);
	change_step *commit;
	bool is_saved, is_defined;
	struct error why_unsaved;
};

static inline struct edit *edit_of(struct change *change)
{
	return container_of(change, struct edit, change);
}

/* A step. Runs `check` if it is not NULL, saves the edit of change->record, and runs `commit`. */
int edit_save(struct edit *edit, int (*check)(struct change *change), change_step *commit);
/* For `commit`, once it has edited the record: notes what a restart would now do. */
void edit_note_outcome(struct edit *edit);

/* The changes that can be made to a server. Each calls `done` once, at its end. */

/*
 * reload.c: opens the config's exports, and waits for them where that may help. It borrows the
 * config until its end. Fails with -ECANCELED if the manager is stopped.
 */
void manager_start(struct manager *manager, struct config *config, change_done_fn *done,
		   void *context);

/* reload.c: reads the config files and the key file again. It waits for the server to be ready. */
void manager_reload(struct manager *manager, change_done_fn *done, void *context);
/* The same for the key file alone, of a server that has one. */
void manager_reload_keys(struct manager *manager, change_done_fn *done, void *context);

/* requests.c: add, remove, set, resize, move and evict. It borrows `request` until its end. */
void manager_request(struct manager *manager, json_object *message, change_done_fn *done,
		     void *context);

/* move.c: for a record that is serving. At the end, its `move` is NULL and it has a `result`. */
void record_move(struct record *record, const char *target, bool overwrites);

/* How long a start keeps trying, since the failure may pass. */
struct patience {
	uint64_t began;
	uint64_t busy_until; /* -EBUSY may be a late handover until then */
	bool has_said_why;
};

#define START_RETRY_PAUSE (50 * MILLISECOND)

/* Whether to try again. If so, the failure is the manager's obstacle. */
bool patience_lasts(struct manager *manager, struct patience *patience, uint64_t limit, int code,
		    const struct error *error);
uint64_t patience_limit(const struct manager *manager, int code);
