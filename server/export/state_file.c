/* Keeps an export's history in its state file. */
#include <string.h>

#include "common/base/log.h"
#include "server/session/conn.h"

/* Saving. */

static void save_work(struct job *job)
{
	struct export *export = container_of(job, struct export, save.job);

	export->save.result =
		state_json_save(export->file, export->saving_fields, &export->save.error);
}

static void save_done(struct job *job);

static void start_save(struct export *export)
{
	export->saving_version = export->version;
	export->saving_checkpoint = export_state_latest(&export->export_state);
	export->saving_fields = export_state_fields(&export->export_state);
	export_run_job(export, &export->save, save_work, save_done);
}

static void announce_checkpoint(struct export *export)
{
	struct wire_checkpoint_message message = {wire_header(WIRE_CHECKPOINT, 0),
						  checkpoint_to_wire(&export->saved_checkpoint)};

	list_for_each(conn, &export->conns, struct conn, export_node)
		if ((conn->state == CONN_OPEN || conn->state == CONN_FINISHING) &&
		    (conn->resources.features & WIRE_FEATURE_CHECKPOINTS))
			ctrl_msg_send(&conn->msgs, &message, sizeof(message));
}

static void on_saved(struct export *export)
{
	if (export->state_trouble.text[0] != '\0')
		log_info("%s: its state is saved again", export->name);
	export->state_trouble.text[0] = '\0';
	export->saved_version = export->saving_version;
	if (export->saved_checkpoint.serial != export->saving_checkpoint.serial) {
		export->saved_checkpoint = export->saving_checkpoint;
		announce_checkpoint(export);
	}
}

static void on_save_failed(struct export *export, const struct error *error)
{
	if (strcmp(export->state_trouble.text, error->text) != 0)
		log_limited(LOG_LEVEL_ERROR, "%s: no new writer can connect: %s", export->name,
			    error->text);
	export->state_trouble = *error;
	list_for_each(conn, &export->conns, struct conn, export_node)
		if (conn->state == CONN_ADMITTED && conn->state_version > export->saved_version)
			conn_dismiss(conn, -EAGAIN, error);
}

static void save_done(struct job *job)
{
	struct export *export = container_of(job, struct export, save.job);

	export->save.is_running = false;
	if (export->save.result == 0)
		on_saved(export);
	else
		on_save_failed(export, &export->save.error);
	if (export->version != export->saving_version)
		start_save(export);
	export_review(export);
}

void export_save_state(struct export *export)
{
	if (export->file == NULL)
		return;
	export->version++;
	if (!export->save.is_running)
		start_save(export);
}

void export_add_checkpoint(struct export *export)
{
	if (export->file == NULL)
		return;
	export_state_advance(&export->export_state, &export->instance);
	export_save_state(export);
	if (export->branch_version == 0)
		export->branch_version = export->version;
}

/* Watching. */

static void look_work(struct job *job)
{
	struct export *export = container_of(job, struct export, save.job);

	export->state_looks_sound = export->file->looks_sound(export->file);
}

static void look_done(struct job *job)
{
	struct export *export = container_of(job, struct export, save.job);

	export->save.is_running = false;
	if (!export->state_looks_sound || export->version != export->saving_version)
		export_save_state(export);
	export_review(export);
}

void export_check_state_file(struct export *export)
{
	if (export->file == NULL || export->save.is_running)
		return;
	/* A failed save may have held the only note of lost writes. */
	if (export->saved_version < export->version)
		start_save(export);
	else if (export->file->looks_sound != NULL)
		export_run_job(export, &export->save, look_work, look_done);
}

/* Opening. */

/* Growth sets the time too, so it hides any write. */
static bool was_written(const struct backend_stamp *left, const struct backend_stamp *found)
{
	return left->modified != 0 && found->modified != 0 && found->size == left->size &&
	       found->modified != left->modified;
}

/* NULL if the source is as the history left it, as far as that shows. */
static const char *describe_change(const struct export_state *export_state,
				   const struct backend *backend)
{
	if (backend->was_created)
		return "was missing, and is now a new, empty file";
	if (backend->first_stamp.modified != 0 &&
	    backend->first_stamp.modified < export_state->synced_time)
		return "is older than when it was last exported, like a snapshot";
	if (was_written(&export_state->stamp, &backend->first_stamp))
		return "was written to while it was not exported";
	return NULL;
}

/* No lock keeps other programs off a source while it is not exported. */
static void notice_change(struct export *export)
{
	struct export_state *export_state = &export->export_state;
	const char *change = describe_change(export_state, export->backend);

	export_state->stamp = (struct backend_stamp){0};
	if (change == NULL)
		return;
	if (export_state->writers.count > 0)
		log_warning("%s: %s %s, so its waiting writers cannot resume; check that it is the "
			    "right file, then attach them afresh",
			    export->name, export->source, change);
	else if (export_state->branch_count > 0)
		log_info("%s: %s %s", export->name, export->source, change);
	export_state->writers.count = 0;
	export_state->branch_count = 0;
	export_state->synced_time = 0;
}

int export_load_state(struct export *export, struct error *error)
{
	const struct server_world *world = &export->server->world;
	char name[64];

	text_format(name, sizeof(name), "export-%s", id_text(&export->backend->id).text);

	int err = world->state_store->open(world->state_store, name, STATE_FILE_CREATE,
					   &export->file, error);

	if (err == -EBUSY)
		return error_set(error, -EEXIST,
				 "another running export has the same identity; give each its own "
				 "--id");
	if (err == 0)
		err = export_state_load(&export->export_state, export->file, &world->boot, error);
	if (err < 0)
		return err;
	notice_change(export);
	export->saved_checkpoint = export_state_latest(&export->export_state);
	return state_json_save(export->file, export_state_fields(&export->export_state), error);
}
