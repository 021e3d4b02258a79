#include "client/session/lease.h"

#include "client/session/resume.h"
#include "common/base/log.h"

/* The file. These calls block. */

enum {
	LEASE_STATES_MAX = 64 /* for one export, on one host */
};

/* Waits for a holder that may be dying, but only once: then `flags` gains STATE_FILE_NO_WAIT. */
static int open_state_file(struct lease_state *lease_state, const struct state_store *state_store,
			   const struct id *export, unsigned number, unsigned *flags,
			   struct error *error)
{
	char name[64];

	*lease_state = (struct lease_state){0};
	text_format(name, sizeof(name), "writer-%s-%u", id_text(export).text, number);

	int err = state_store->open(state_store, name, *flags, &lease_state->file, error);

	if (err == -EBUSY)
		*flags |= STATE_FILE_NO_WAIT;
	return err;
}

/* Gives -EBUSY if there is none. */
static int open_free_state_file(struct lease_state *lease_state,
				const struct state_store *state_store, const struct id *export,
				unsigned flags, struct error *error)
{
	for (unsigned i = 0; i < LEASE_STATES_MAX; i++) {
		int err = open_state_file(lease_state, state_store, export, i, &flags, error);

		if (err != -EBUSY && (err != -ENOENT || (flags & STATE_FILE_CREATE)))
			return err;
	}
	return error_set(error, -EBUSY,
			 "%d clients on this host write to this export; stop one of them",
			 LEASE_STATES_MAX);
}

/* Destroy it once no lease can be held with it. */
static void lease_state_put_back(struct lease_state *lease_state, bool should_destroy)
{
	if (lease_state->file != NULL)
		lease_state->file->close(lease_state->file, should_destroy);
	lease_state->file = NULL;
}

static int load(struct lease_state *lease_state, struct error *error)
{
	json_object *fields;
	int err = state_json_load(lease_state->file, &fields, error);

	if (err < 0)
		return err;
	lease_state->is_new = fields == NULL;
	if (lease_state->is_new)
		lease_state->token = id_random();
	else if (!state_json_get_id(fields, "token", &lease_state->token) ||
		 !state_json_get_number(fields, "run", &lease_state->run) ||
		 !state_json_get_number(fields, "epoch", &lease_state->epoch) ||
		 !state_json_get_id(fields, "cache", &lease_state->cache))
		err = state_json_damaged(lease_state->file, error);
	/* A file that release 0.1.0 wrote has none. */
	if (state_json_get_id(fields, "branch", &lease_state->checkpoint.branch))
		state_json_get_number(fields, "serial", &lease_state->checkpoint.serial);
	json_object_put(fields);
	return err;
}

static int lease_state_save(const struct lease_state *lease_state, struct error *error)
{
	json_object *fields = state_json_create();

	state_json_put_id(fields, "token", &lease_state->token);
	state_json_put_number(fields, "run", lease_state->run);
	state_json_put_number(fields, "epoch", lease_state->epoch);
	state_json_put_id(fields, "cache", &lease_state->cache);
	state_json_put_id(fields, "branch", &lease_state->checkpoint.branch);
	state_json_put_number(fields, "serial", lease_state->checkpoint.serial);
	return state_json_save(lease_state->file, fields, error);
}

static int begin_run(struct lease_state *lease_state, uint64_t epoch, struct error *error)
{
	lease_state->run++;
	lease_state->epoch = epoch;
	return lease_state_save(lease_state, error);
}

/* These two lock a file for this export that no running client holds, and count a new run in it. */

/* For a new lease. Creates a file if none is free. */
static int lease_state_take(struct lease_state *lease_state, const struct state_store *state_store,
			    const struct id *export, struct error *error)
{
	int err = open_free_state_file(lease_state, state_store, export, 0, error);

	if (err == -EBUSY)
		err = open_free_state_file(lease_state, state_store, export,
					   STATE_FILE_CREATE | STATE_FILE_NO_WAIT, error);
	if (err == 0)
		err = load(lease_state, error);
	if (err == 0)
		err = begin_run(lease_state, 0, error);
	if (err < 0)
		lease_state_put_back(lease_state, lease_state->is_new);
	return err;
}

/* Only the file that records this epoch will do. */
static int lease_state_resume(struct lease_state *lease_state,
			      const struct state_store *state_store, const struct id *export,
			      uint64_t epoch, struct error *error)
{
	bool has_seen_other = false;
	unsigned flags = 0;

	for (unsigned i = 0; i < LEASE_STATES_MAX; i++) {
		int err = open_state_file(lease_state, state_store, export, i, &flags, error);

		if (err == -EBUSY || err == -ENOENT)
			continue;
		if (err == 0)
			err = load(lease_state, error);

		bool is_match = err == 0 && epoch != 0 && lease_state->epoch == epoch;

		if (is_match)
			err = begin_run(lease_state, epoch, error);
		if (is_match && err == 0)
			return 0;
		lease_state_put_back(lease_state, lease_state->is_new);
		if (err < 0)
			return err;
		has_seen_other = true;
	}
	if (has_seen_other)
		return error_set_reason(
			error, REASON_LEASE_LOST,
			"another writer on this host has had the export, or the earlier "
			"client never recorded its lease; unmount and attach afresh");
	return error_set(
		error, -ENOENT,
		"the earlier client's state is missing or in use, so its session cannot be "
		"resumed; give the same state directory, or unmount and attach afresh");
}

/* Keeping it up to date, from the main loop. */

static int take_work(struct blocking_call *call, struct error *error)
{
	struct lease_file *file = container_of(call, struct lease_file, call);
	const struct lease_file_setup *setup = &file->setup;

	if (setup->is_resume)
		return lease_state_resume(&file->state, setup->state_store, &file->export,
					  setup->resume_epoch, error);
	return lease_state_take(&file->state, setup->state_store, &file->export, error);
}

static void take_done(struct blocking_call *call, int result, const struct error *error)
{
	struct lease_file *file = container_of(call, struct lease_file, call);
	struct resume_check *check = file->check;

	file->is_taken = result == 0;
	if (file->is_taken)
		resume_check_note_run(check, file->state.run);
	if (file->is_taken && file->setup.is_resume) {
		/* Nobody knows whether the earlier client had flushed. */
		flush_tracker_note_write(&check->flush_tracker);
		check->epoch = file->state.epoch;
		check->cache = file->state.cache;
		check->checkpoint = file->state.checkpoint;
	}
	file->setup.done(file->setup.context, result, error);
}

static int save_work(struct blocking_call *call, struct error *error)
{
	return lease_state_save(&container_of(call, struct lease_file, call)->state, error);
}

static void save_done(struct blocking_call *call, int result, const struct error *error)
{
	struct lease_file *file = container_of(call, struct lease_file, call);

	file->last_save_failed = result < 0;
	/* Go on after a failed save: a stale file can only make a later resume fail. */
	if (result < 0)
		log_warning("%s", error->text);
	file->setup.done(file->setup.context, 0, error);
}

static bool is_out_of_date(const struct lease_file *file, bool for_successor)
{
	const struct resume_check *check = file->check;
	const struct lease_state *state = &file->state;

	/* A failed save gets one more try, when a successor is about to need it. */
	if (for_successor && file->last_save_failed && !file->last_save_was_for_successor)
		return true;
	return state->epoch != check->epoch || !id_equal(&state->cache, &check->cache) ||
	       !id_equal(&state->checkpoint.branch, &check->checkpoint.branch) ||
	       (for_successor && state->checkpoint.serial != check->checkpoint.serial);
}

void lease_file_init(struct lease_file *file, const struct lease_file_setup *setup,
		     struct resume_check *check)
{
	*file = (struct lease_file){.setup = *setup, .check = check};
}

void lease_file_update(struct lease_file *file, bool for_successor)
{
	const struct resume_check *check = file->check;

	if (file->call.is_running)
		return;
	if (!file->is_taken) {
		file->export = check->export;
		blocking_call_start(&file->call, file->setup.main_loop, take_work, take_done);
	} else if (id_is_set(&check->instance) && is_out_of_date(file, for_successor)) {
		file->last_save_was_for_successor = for_successor;
		file->state.epoch = check->epoch;
		file->state.cache = check->cache;
		file->state.checkpoint = check->checkpoint;
		blocking_call_start(&file->call, file->setup.main_loop, save_work, save_done);
	}
}

bool lease_file_is_busy(const struct lease_file *file)
{
	return file->call.is_running;
}

const struct lease_state *lease_file_state(const struct lease_file *file)
{
	return file->is_taken ? &file->state : NULL;
}

void lease_file_close(struct lease_file *file, bool is_lease_free)
{
	bool never_had_lease = file->state.is_new && file->check->epoch == 0;

	lease_state_put_back(&file->state, is_lease_free || never_had_lease);
}
