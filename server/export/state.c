#include "server/export/state.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/json/report.h"
#include "server/export/history.h"

/* What a server remembers of a writable export, so that no restart hides a loss from a client. */

static struct checkpoint export_state_latest(const struct export_state *state)
{
	return state->branch_count > 0 ? state->branches[state->branch_count - 1]
				       : (struct checkpoint){0};
}

/* Makes the next checkpoint, on the branch of this instance. */
static void export_state_advance(struct export_state *state, const struct id *instance)
{
	struct checkpoint latest = export_state_latest(state);

	if (id_equal(&latest.branch, instance))
		state->branch_count--;
	else if (state->branch_count == EXPORT_STATE_BRANCHES_MAX)
		memmove(state->branches, state->branches + 1,
			--state->branch_count * sizeof(latest));
	state->branches[state->branch_count++] = (struct checkpoint){*instance, latest.serial + 1};
}

bool export_state_includes(const struct export_state *state, const struct checkpoint *checkpoint)
{
	for (unsigned i = 0; i < state->branch_count; i++)
		if (id_equal(&state->branches[i].branch, &checkpoint->branch))
			return checkpoint->serial <= state->branches[i].serial;
	return !id_is_set(&checkpoint->branch);
}

static json_object *branch_list(const struct export_state *state)
{
	json_object *list = json_object_new_array();

	for (unsigned i = 0; i < state->branch_count; i++) {
		json_object *fields = json_object_new_object();

		state_json_put_id(fields, "branch", &state->branches[i].branch);
		state_json_put_number(fields, "serial", state->branches[i].serial);
		json_object_array_add(list, fields);
	}
	return list;
}

/* A file that release 0.1.0 wrote has none. */
static bool read_branches(json_object *fields, struct export_state *state)
{
	json_object *list = json_object_object_get(fields, "branches");

	if (list == NULL)
		return true;
	if (!json_object_is_type(list, json_type_array) ||
	    json_object_array_length(list) > EXPORT_STATE_BRANCHES_MAX)
		return false;
	state->branch_count = (unsigned)json_object_array_length(list);
	for (unsigned i = 0; i < state->branch_count; i++) {
		json_object *item = json_object_array_get_idx(list, i);

		if (!state_json_get_id(item, "branch", &state->branches[i].branch) ||
		    !state_json_get_number(item, "serial", &state->branches[i].serial))
			return false;
	}
	return true;
}

static json_object *lease_fields(const struct lease_claim *claim)
{
	json_object *fields = json_object_new_object();

	state_json_put_id(fields, "token", &claim->token);
	state_json_put_number(fields, "run", claim->run);
	state_json_put_id(fields, "session", &claim->session);
	state_json_put_number(fields, "epoch", claim->epoch);
	state_json_put_number(fields, "duration_ns", claim->duration);
	state_json_put_text(fields, "holder", claim->holder);
	client_names_put(fields, &claim->names);
	return fields;
}

static bool read_lease(json_object *fields, struct lease *lease)
{
	struct lease_claim *claim = &lease->claim;

	if (!state_json_get_text(fields, "holder", claim->holder, sizeof(claim->holder)))
		return false;
	claim->names = client_names_get(fields, claim->holder);
	lease->is_used = lease->is_confirmed = true;
	return state_json_get_id(fields, "token", &claim->token) &&
	       state_json_get_number(fields, "run", &claim->run) &&
	       state_json_get_id(fields, "session", &claim->session) &&
	       state_json_get_number(fields, "epoch", &claim->epoch) &&
	       state_json_get_number(fields, "duration_ns", &claim->duration);
}

static json_object *export_state_fields(const struct export_state *state)
{
	json_object *fields = state_json_create();
	json_object *leases = json_object_new_array();

	state_json_put_id(fields, "boot", &state->boot);
	state_json_put_number(fields, "clean", state->is_clean);
	/* Release 0.2.0 takes a file without these two for damaged. */
	state_json_put_number(fields, "size", 0);
	state_json_put_number(fields, "modified_ns", 0);
	state_json_put_number(fields, "foreign_header", state->is_header_foreign);
	state_json_put_id(fields, "cache", &state->cache);
	state_json_put_number(fields, "epoch", state->writers.epoch);
	state_json_put_number(fields, "damaged_epoch", state->writers.damaged_epoch);
	state_json_put_number(fields, "admissions", state->writers.admissions);
	for (unsigned i = 0; i < state->writers.count; i++)
		if (state->writers.leases[i].displaced_by == 0)
			json_object_array_add(leases,
					      lease_fields(&state->writers.leases[i].claim));
	json_object_object_add(fields, "leases", leases);
	json_object_object_add(fields, "branches", branch_list(state));
	history_put(fields, &state->history);
	return fields;
}

static bool read_writers(json_object *fields, struct lease_table *writers)
{
	json_object *leases = json_object_object_get(fields, "leases");

	if (!json_object_is_type(leases, json_type_array) ||
	    json_object_array_length(leases) > WRITERS_MAX)
		return false;
	writers->count = (unsigned)json_object_array_length(leases);
	for (unsigned i = 0; i < writers->count; i++)
		if (!read_lease(json_object_array_get_idx(leases, i), &writers->leases[i]))
			return false;
	/* A file that release 0.2.0 wrote has none. */
	state_json_get_number(fields, "admissions", &writers->admissions);
	return state_json_get_number(fields, "epoch", &writers->epoch) &&
	       state_json_get_number(fields, "damaged_epoch", &writers->damaged_epoch);
}

static bool read_state(json_object *fields, struct export_state *state)
{
	uint64_t clean;

	if (!state_json_get_number(fields, "clean", &clean))
		return false;
	state->is_clean = clean == 1;
	state->is_header_foreign = report_number(fields, "foreign_header") == 1;
	return state_json_get_id(fields, "boot", &state->boot) &&
	       state_json_get_id(fields, "cache", &state->cache) &&
	       read_writers(fields, &state->writers) && read_branches(fields, state) &&
	       history_get(fields, &state->history);
}

/* Reads the state file, and updates the state for a server that starts now, in `boot`. */
static int export_state_load(struct export_state *state, const struct state_file *file,
			     const struct id *boot, struct error *error)
{
	json_object *fields;
	int err = state_json_load(file, &fields, error);

	state->is_header_foreign = true;
	if (err == 0 && fields != NULL && !read_state(fields, state))
		err = state_json_damaged(file, error);
	json_object_put(fields);
	if (err < 0)
		return err;
	if (!state->is_clean && !id_equal(&state->boot, boot))
		state->cache = id_random();
	state->boot = *boot;
	return 0;
}

/* Keeps an export's state in its state file. It runs on the main loop, and saves in the pool. */

/* Saving. */

static json_object *fields_of(const struct export_state *state,
			      const struct export_settings *settings)
{
	json_object *fields = export_state_fields(state);

	json_object_object_add(
		fields, "settings",
		export_settings_to_json(settings, export_options_with(OPTION_CARRIED) &
							  export_settings_given(settings)));
	return fields;
}

/* The disk that has lost writes may hold the state file too. Then the spare store keeps that. */
static int save_fields(const struct state_writer *writer, json_object *fields, bool tell_of_loss,
		       struct error *error)
{
	const struct state_store *spare = tell_of_loss ? writer->spare_store : NULL;

	if (spare != NULL && note_write(spare, "lost", id_text(&writer->id).text, NULL, error) < 0)
		spare = NULL;

	int err = state_json_save(writer->file, fields, error);

	if (err == 0 && spare != NULL)
		note_remove(spare, "lost", id_text(&writer->id).text);
	return err;
}

static int save_work(struct blocking_call *call, struct error *error)
{
	struct state_writer *writer = container_of(call, struct state_writer, call);

	return save_fields(writer, writer->saving_fields, writer->is_saving_loss, error);
}

static void save_done(struct blocking_call *call, int result, const struct error *error);

static void start_save(struct state_writer *writer)
{
	writer->saving_version = writer->version;
	writer->is_saving_loss = writer->has_lost_writes;
	writer->saving_checkpoint = export_state_latest(&writer->state);
	writer->saving_fields = fields_of(&writer->state, writer->settings);
	blocking_call_start(&writer->call, writer->loop, save_work, save_done);
}

static void note_success(struct state_writer *writer)
{
	if (writer->failure.text[0] != '\0')
		log_info("%s: its state is saved again", writer->settings->name);
	writer->failure.text[0] = '\0';
	writer->saved_version = writer->saving_version;
	writer->saved_checkpoint = writer->saving_checkpoint;
}

static void note_failure(struct state_writer *writer, const struct error *error)
{
	if (strcmp(writer->failure.text, error->text) != 0)
		log_limited(LOG_LEVEL_ERROR, "%s: no new writer can connect: %s",
			    writer->settings->name, error->text);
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
	writer->has_lost_writes = true;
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

/* With --id, a file that --size has made anew has the identity of the one that is gone. */
static void end_history(struct state_writer *writer, const char *source)
{
	struct export_state *state = &writer->state;

	if (state->writers.count > 0)
		log_warning(
			"%s: %s was missing, and is now a new, empty file, so its waiting writers "
			"cannot resume; check that it is the right file, then attach them afresh",
			writer->settings->name, source);
	state->writers.count = 0;
	state->branch_count = 0;
}

static int open_file(const struct state_store *store, const struct id *id, unsigned flags,
		     struct state_file **file, struct error *error)
{
	char name[64];

	text_format(name, sizeof(name), "export-%s", id_text(id).text);
	return store->open(store, name, flags, file, error);
}

int state_writer_open_file(const struct state_store *store, const struct id *id,
			   struct state_file **file, struct error *error)
{
	int err = open_file(store, id, STATE_FILE_CREATE, file, error);

	if (err == -EBUSY)
		return error_set(
			error, -EEXIST,
			"another running export has the same identity; give each its own --id");
	return err;
}

int state_writer_peek(const struct state_store *store, const struct id *id,
		      struct source_history *history, struct export_settings *settings,
		      struct error *error)
{
	struct state_file *file;
	json_object *fields;
	int err = open_file(store, id, STATE_FILE_NO_WAIT, &file, error);

	if (err < 0)
		return err;
	err = state_json_load(file, &fields, error);
	if (err == 0 && history != NULL && !history_get(fields, history))
		err = state_json_damaged(file, error);
	if (err == 0 && settings != NULL &&
	    export_settings_from_json(settings, report_part(fields, "settings"), error) < 0)
		err = error_prefix(error, -EINVAL, "%s", file->place);
	json_object_put(fields);
	file->close(file, false);
	return err;
}

/* A move to another server takes the state file along, and leaves this note of its removal. */
static int check_not_departed(const struct state_store *store, const struct backend *backend,
			      const char *source, struct error *error)
{
	struct note note;

	if (backend->was_created ||
	    note_read(store, "closed", id_text(&backend->id).text, &note, error) < 0 ||
	    !note.exists)
		return 0;
	return error_set(
		error, -ESTALE,
		"%.200s seems to be left behind by a move to another server, since its "
		"state file has gone; bring that back with the latest copy, or, to use this "
		"one all the same and fail all waiting clients, remove %.250s",
		source, note.place);
}

static int check_new_source(const struct export_state *state, const struct server_world *world,
			    struct backend *backend, const char *source, struct error *error)
{
	const struct source_history *history = &state->history;
	bool may_be_stale = !backend->is_read_only || state->branch_count > 0;

	/* A file that --size has made anew is a fresh start, which no waiting client survives. */
	if (backend->was_created &&
	    (history->path[0] == '\0' || strcmp(history->path, source) == 0))
		return 0;
	if (may_be_stale && history_has_left(history, &backend->source_id))
		return error_set(error, -ESTALE,
				 "%.250s is a copy that was left behind when this export moved; "
				 "export its new source",
				 source);
	return history_check_copy(history, world, backend, source, error);
}

/* Loads the state, and makes the backend its latest source. Returns 1 if that is a new one. */
static int load_for(struct export_state *state, const struct state_file *file,
		    const struct server_world *world, struct backend *backend,
		    const struct export_settings *settings, struct error *error)
{
	struct source_history *history = &state->history;
	struct id literal;
	int err = export_state_load(state, file, &world->boot, error);

	if (err < 0)
		return err;
	/* In a file of release 0.2.0 that lists no source, the export has its first one's id. */
	if (history->count == 0 && history->path[0] == '\0' && file->text[0] != '\0' &&
	    id_parse(settings->id, &literal))
		history->ids[history->count++] = backend->id;

	bool is_new = history_is_new_source(history, backend);

	if (is_new && check_new_source(state, world, backend, settings->source, error) < 0) {
		/* Remove the note, or it would refuse the operator who follows this advice. */
		note_remove(world->state_store, "closed", id_text(&backend->id).text);
		return error_set(error, -ESTALE,
				 "%s, or, to use it all the same and fail all waiting clients, "
				 "remove %s",
				 error->text, file->place);
	}
	if (is_new)
		log_info("%s: the export has moved to %s", settings->name, settings->source);
	history_note_source(history, backend, settings->source);
	return is_new;
}

/* Several read-only exports may have one id, so none holds the state file for longer than this. */
static int visit_file(const struct state_writer *writer, const struct server_world *world,
		      struct backend *backend, bool is_removal, struct error *error)
{
	static const struct byte_range none[RECENT_WRITES];
	struct state_file *file;
	int err = open_file(world->state_store, &backend->id,
			    is_removal ? STATE_FILE_CREATE : STATE_FILE_NO_WAIT, &file, error);

	if (err == -ENOENT && !is_removal)
		return check_not_departed(world->state_store, backend, writer->settings->source,
					  error);
	if (err < 0)
		return is_removal ? err : 0;

	struct export_state *state = allocate(sizeof(*state));

	err = load_for(state, file, world, backend, writer->settings, error);
	if (err >= 0 && is_removal &&
	    !(state->history.are_samples_current &&
	      contents_match(backend, &state->history.samples))) {
		contents_sample(backend, none, &state->history.samples);
		state->history.are_samples_current = true;
	}
	if (err > 0 || (err == 0 && is_removal))
		err = state_json_save(file, fields_of(state, writer->settings), error);
	file->close(file, err < 0 && file->text[0] == '\0');
	free(state);
	return err;
}

static const char *find_format(struct backend *backend)
{
	return backend->ops->find_format != NULL ? backend->ops->find_format(backend) : NULL;
}

/* A client would see a blank disk, and its first write would destroy the image. */
static int check_format(const struct state_writer *writer, struct backend *backend,
			struct error *error)
{
	const struct export_settings *settings = writer->settings;
	const char *format = settings->is_raw ? NULL : find_format(backend);

	if (format != NULL && backend->is_read_only)
		log_info("%s is a %s image, so clients get that container, and not the disk in it",
			 settings->source, format);
	else if (format != NULL && writer->state.is_header_foreign)
		return error_set(error, -EMEDIUMTYPE,
				 "%.250s is a %s image, which a client's writes would destroy; "
				 "convert it with 'qemu-img convert -O raw', or give --raw if the "
				 "client reads that format itself",
				 settings->source, format);
	return 0;
}

/* Returns whether the spare store tells of lost writes. */
static bool recall_loss(struct state_writer *writer, struct backend *backend)
{
	const struct lease_table *writers = &writer->state.writers;
	struct note note = {0};
	struct error ignored;

	if (writer->spare_store != NULL)
		note_read(writer->spare_store, "lost", id_text(&writer->id).text, &note, &ignored);
	if (note.exists)
		void_leases(&writer->state);
	/* Lost writes that are still in the page cache would pass a check, and then vanish. */
	if ((note.exists || (writers->epoch > 0 && writers->damaged_epoch == writers->epoch)) &&
	    backend->ops->drop_cache != NULL)
		backend->ops->drop_cache(backend);
	return note.exists;
}

int state_writer_load(struct state_writer *writer, const struct server_world *world,
		      struct backend *backend, struct error *error)
{
	struct export_state *state = &writer->state;

	if (source_is_memory(writer->settings->source))
		return 0;
	if (backend->is_read_only) {
		check_format(writer, backend, error);
		return visit_file(writer, world, backend, false, error);
	}
	writer->id = backend->id;
	writer->spare_store = world->spare_store;

	int err = state_writer_open_file(world->state_store, &backend->id, &writer->file, error);

	if (err == 0 && writer->file->text[0] == '\0')
		err = check_not_departed(world->state_store, backend, writer->settings->source,
					 error);
	if (err == 0)
		err = load_for(state, writer->file, world, backend, writer->settings, error);
	if (err >= 0)
		err = check_format(writer, backend, error);
	if (err < 0)
		return err;
	if (backend->was_created)
		end_history(writer, writer->settings->source);
	state->is_header_foreign = false;

	bool has_lost_writes = recall_loss(writer, backend);

	state->is_clean = state->history.are_samples_current = false;
	writer->saved_checkpoint = export_state_latest(state);
	writer->has_saved_load = true;
	note_remove(world->state_store, "closed", id_text(&backend->id).text);
	return save_fields(writer, fields_of(state, writer->settings), has_lost_writes, error);
}

int state_writer_save_last(struct state_writer *writer, struct backend *backend,
			   const struct byte_range *recent_writes, struct error *error)
{
	struct export_state *state = &writer->state;

	if (writer->file == NULL)
		return 0;
	state->is_clean = atomic_load(&backend->fatal_error) == BACKEND_OK;
	state->history.size = atomic_load(&backend->size);
	state->history.are_samples_current = state->is_clean;
	if (!state->is_clean)
		void_leases(state);
	else if (id_is_set(&backend->source_id))
		contents_sample(backend, recent_writes, &state->history.samples);
	state->is_header_foreign = state->is_clean && find_format(backend) == NULL;
	return save_fields(writer, fields_of(state, writer->settings), !state->is_clean, error);
}

void state_writer_save_removal(struct state_writer *writer, const struct server_world *world,
			       struct backend *backend)
{
	struct error error;

	if (writer->file != NULL)
		note_write(world->state_store, "closed", id_text(&backend->id).text, NULL, &error);
	else if (!source_is_memory(writer->settings->source) &&
		 visit_file(writer, world, backend, true, &error) < 0)
		log_warning("%s: 'add --id' will need all its settings: %s", writer->settings->name,
			    error.text);
}

void state_writer_close(struct state_writer *writer, bool undoes_load)
{
	struct state_file *file = writer->file;
	struct error ignored;

	if (file == NULL)
		return;
	if (undoes_load && writer->has_saved_load && file->text[0] != '\0')
		state_json_save(file, json_tokener_parse(file->text), &ignored);
	file->close(file, undoes_load && file->text[0] == '\0');
}
