#include "server/export/state_writer.h"

#include <string.h>

#include "common/base/log.h"

/* Saving. */

static int save_work(struct blocking_call *call, struct error *error)
{
	struct state_writer *writer = container_of(call, struct state_writer, call);

	return state_json_save(writer->file, writer->saving_fields, error);
}

static void save_done(struct blocking_call *call, int result, const struct error *error);

static void start_save(struct state_writer *writer)
{
	writer->saving_version = writer->version;
	writer->saving_checkpoint = export_state_latest(&writer->state);
	writer->saving_fields = export_state_fields(&writer->state);
	blocking_call_start(&writer->call, writer->loop, save_work, save_done);
}

static void note_success(struct state_writer *writer)
{
	if (writer->failure.text[0] != '\0')
		log_info("%s: its state is saved again", writer->export_name);
	writer->failure.text[0] = '\0';
	writer->saved_version = writer->saving_version;
	writer->saved_checkpoint = writer->saving_checkpoint;
}

static void note_failure(struct state_writer *writer, const struct error *error)
{
	if (strcmp(writer->failure.text, error->text) != 0)
		log_limited(LOG_LEVEL_ERROR, "%s: no new writer can connect: %s",
			    writer->export_name, error->text);
	writer->failure = *error;
}

static void save_done(struct blocking_call *call, int result, const struct error *error)
{
	struct state_writer *writer = container_of(call, struct state_writer, call);

	if (result == 0)
		note_success(writer);
	else
		note_failure(writer, error);
	if (writer->version != writer->saving_version)
		start_save(writer);
	writer->finished(writer, result < 0 ? error : NULL);
}

uint64_t state_writer_save(struct state_writer *writer)
{
	if (writer->file == NULL)
		return 0;
	writer->version++;
	if (!writer->call.is_running)
		start_save(writer);
	return writer->version;
}

void state_writer_add_checkpoint(struct state_writer *writer, const struct id *instance)
{
	if (writer->file == NULL)
		return;
	export_state_advance(&writer->state, instance);
	state_writer_save(writer);
	if (writer->branch_version == 0)
		writer->branch_version = writer->version;
}

static void void_leases(struct export_state *state)
{
	state->writers.count = 0;
	state->writers.damaged_epoch = state->writers.epoch;
}

void state_writer_note_lost_writes(struct state_writer *writer)
{
	void_leases(&writer->state);
	state_writer_save(writer);
}

/* Checking. */

static int check_work(struct blocking_call *call, struct error *error)
{
	struct state_file *file = container_of(call, struct state_writer, call)->file;

	return file->looks_sound(file) ? 0 : -EIO;
}

static void check_done(struct blocking_call *call, int result, const struct error *error)
{
	struct state_writer *writer = container_of(call, struct state_writer, call);

	if (result < 0 || writer->version != writer->saving_version)
		state_writer_save(writer);
	writer->finished(writer, NULL);
}

void state_writer_check(struct state_writer *writer)
{
	if (writer->file == NULL || writer->call.is_running)
		return;
	/* A failed save may have held the only note of lost writes. */
	if (writer->saved_version < writer->version)
		start_save(writer);
	else if (writer->file->looks_sound != NULL)
		blocking_call_start(&writer->call, writer->loop, check_work, check_done);
}

/* Opening and closing. */

/* Growth changes the time of modification too, so the time proves a write only at equal size. */
static bool was_written(const struct backend_stamp *left, const struct backend_stamp *found)
{
	return left->modified != 0 && found->modified != 0 && found->size == left->size &&
	       found->modified != left->modified;
}

/* Returns NULL if nothing shows that the source has changed since the state was saved. */
static const char *describe_change(const struct export_state *state, const struct backend *backend)
{
	if (backend->was_created)
		return "was missing, and is now a new, empty file";
	if (backend->first_stamp.modified != 0 &&
	    backend->first_stamp.modified < state->synced_time)
		return "is older than when it was last exported, like a snapshot";
	if (was_written(&state->stamp, &backend->first_stamp))
		return "was written to while it was not exported";
	return NULL;
}

/* No lock keeps other programs off a source while it is not exported. */
static void check_for_change(struct state_writer *writer, const struct backend *backend,
			     const char *source)
{
	struct export_state *state = &writer->state;
	const char *change = describe_change(state, backend);

	state->stamp = (struct backend_stamp){0};
	if (change == NULL)
		return;
	if (state->writers.count > 0)
		log_warning("%s: %s %s, so its waiting writers cannot resume; check that it is the "
			    "right file, then attach them afresh",
			    writer->export_name, source, change);
	else if (state->branch_count > 0)
		log_info("%s: %s %s", writer->export_name, source, change);
	state->writers.count = 0;
	state->branch_count = 0;
	state->synced_time = 0;
}

/* A move leaves a copy behind, which has the export's id as its own if it was the first source. */
static int check_for_move(struct state_writer *writer, const struct backend *backend,
			  const char *source, struct error *error)
{
	if (!id_is_set(&backend->source_id))
		return 0;
	if (export_state_has_left(&writer->state, &backend->source_id))
		return error_set(error, -ESTALE,
				 "%.250s is a copy that was left behind when this export moved; "
				 "export its new "
				 "source, or, to use the copy all the same and fail all waiting "
				 "clients, remove %.250s",
				 source, writer->file->place);
	if (export_state_move(&writer->state, &backend->id, &backend->source_id))
		log_info("%s: the export has moved to %s", writer->export_name, source);
	return 0;
}

static int open_file(const struct state_store *state_store, const struct id *id, unsigned flags,
		     struct state_file **file, struct error *error)
{
	char name[64];

	text_format(name, sizeof(name), "export-%s", id_text(id).text);
	return state_store->open(state_store, name, flags, file, error);
}

bool state_writer_knows(const struct state_store *state_store, const struct id *id)
{
	struct state_file *file;
	struct error error;
	int err = open_file(state_store, id, STATE_FILE_NO_WAIT, &file, &error);

	if (err == 0)
		file->close(file, false);
	return err == 0 || err == -EBUSY;
}

int state_writer_load(struct state_writer *writer, const struct server_world *world,
		      const struct backend *backend, const char *source, struct error *error)
{
	int err = open_file(world->state_store, &backend->id, STATE_FILE_CREATE, &writer->file,
			    error);

	if (err == -EBUSY)
		return error_set(
			error, -EEXIST,
			"another running export has the same identity; give each its own --id");
	if (err == 0)
		err = export_state_load(&writer->state, writer->file, &world->boot, error);
	if (err == 0)
		err = check_for_move(writer, backend, source, error);
	if (err < 0)
		return err;
	check_for_change(writer, backend, source);
	writer->saved_checkpoint = export_state_latest(&writer->state);
	return state_json_save(writer->file, export_state_fields(&writer->state), error);
}

int state_writer_save_last(struct state_writer *writer, struct backend *backend,
			   struct error *error)
{
	struct export_state *state = &writer->state;

	if (writer->file == NULL)
		return 0;
	if (backend->ops->durable_stamp != NULL)
		state->stamp = backend->ops->durable_stamp(backend);
	state->synced_time = state->stamp.modified;
	state->is_clean = atomic_load(&backend->fatal_error) == BACKEND_OK;
	if (!state->is_clean)
		void_leases(state);
	return state_json_save(writer->file, export_state_fields(state), error);
}

void state_writer_close(struct state_writer *writer)
{
	if (writer->file != NULL)
		writer->file->close(writer->file, false);
}
