#include "client/lib/lease_state.h"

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

int lease_state_save(const struct lease_state *lease_state, struct error *error)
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

int lease_state_take(struct lease_state *lease_state, const struct state_store *state_store,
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

int lease_state_resume(struct lease_state *lease_state, const struct state_store *state_store,
		       const struct id *export, uint64_t epoch, struct error *error)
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

void lease_state_put_back(struct lease_state *lease_state, bool should_destroy)
{
	if (lease_state->file != NULL)
		lease_state->file->close(lease_state->file, should_destroy);
	lease_state->file = NULL;
}
