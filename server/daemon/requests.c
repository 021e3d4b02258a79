/* The commands that change one export. Each succeeds again if it is repeated. */
#include <string.h>

#include "common/base/log.h"
#include "server/daemon/change.h"

/* How long a `move` request waits before it answers with the progress. */
#define PROGRESS_INTERVAL (250 * MILLISECOND)

struct command_request {
	struct edit edit; /* its settings begin as the request's, and its options as those given */
	json_object *message;
	struct export *export; /* held, for a resize or an eviction */

	struct export_settings carried; /* add: from where the export was before */
	struct export_settings before;  /* add: the record's */
	uint64_t size;                  /* resize */
	struct id session;              /* evict */
	bool was_done;                  /* remove, evict: by an earlier request */
};

static struct command_request *request_of(struct change *change)
{
	return container_of(change, struct command_request, edit.change);
}

static const char *name_of(struct change *change)
{
	return edit_of(change)->settings.name;
}

static const struct state_store *store_of(const struct change *change)
{
	return change->manager->server->env.world.state_store;
}

static int answer(struct change *change, bool has_changed)
{
	report_put_text(change->answer, "export", name_of(change));
	report_put_flag(change->answer, "changed", has_changed);
	return change_end(change);
}

/* Finding the export. */

static int refuse_unknown(struct change *change)
{
	char names[384] = "";

	record_for_each(record, change->manager)
		if (record->goal == GOAL_SERVED)
			text_append(names, sizeof(names), "%s%s", names[0] != '\0' ? ", " : "",
				    record->wanted.name);
	return error_set(&change->error, -ENOENT, "there is no export '%s'; %s%s", name_of(change),
			 names[0] != '\0' ? "choose from: " : "add one first", names);
}

/* Fails if the export is on its way in or out. */
static int check_steady(struct change *change)
{
	const struct record *record = change->record;
	int err = manager_check_serving(change->manager, &change->error);

	if (err < 0 || record->goal == GOAL_SERVED ||
	    (record->goal == GOAL_GONE && record->state == RECORD_CLOSED))
		return err;
	return error_set(&change->error, -EAGAIN, "export '%s' is being %s; try again after that",
			 name_of(change), record->goal == GOAL_OPEN ? "added" : "removed");
}

static int check_exists(struct change *change)
{
	return check_steady(change)
		       ?: change->record->goal == GOAL_SERVED ? 0
							      : refuse_unknown(change);
}

static int check_open(struct change *change)
{
	int err = check_exists(change);

	if (err < 0 || change->record->state == RECORD_SERVING ||
	    change->record->state == RECORD_MOVING)
		return err;
	return error_set(&change->error, -EAGAIN, "export '%s' is not served yet; see 'status'",
			 name_of(change));
}

static int check_not_moving(struct change *change)
{
	if (change->record->move == NULL)
		return 0;
	return error_set(&change->error, -EAGAIN,
			 "export '%s' is being moved to %.200s; wait for that, or cancel it with a "
			 "'move' to %.200s",
			 name_of(change), change->record->move->target,
			 record_settings(change->record)->source);
}

static bool is_settled(struct change *change)
{
	return record_is_settled(change->record);
}

/* set */

static struct export_settings edited_settings(struct change *change)
{
	struct export_settings settings = change->record->wanted;

	export_settings_copy(&settings, &edit_of(change)->settings, edit_of(change)->options);
	return settings;
}

static int check_set(struct change *change)
{
	const struct record *record = change->record;
	struct export_settings settings = edited_settings(change);
	int err = check_exists(change);

	if (err == 0)
		err = access_check_rules(&edit_of(change)->settings.access,
					 change->manager->keyring, &change->error);
	if (err == 0 && record->export != NULL)
		err = export_check_settings(record->export, &settings, edit_of(change)->options,
					    &change->error);
	return err < 0 ? err
		       : export_check_limits(settings.data_path, &settings.limits, &change->error);
}

static int commit_set(struct change *change)
{
	struct record *record = change->record;
	struct export_settings settings = edited_settings(change);
	bool has_changed = export_settings_differ(record_settings(record), &settings) &
			   edit_of(change)->options;

	record_want(record, record->goal, &settings);
	server_recheck_clients(change->manager->server, change->manager->keyring);
	edit_note_outcome(edit_of(change));
	return answer(change, has_changed);
}

static int start_set(struct change *change)
{
	if (!report_has(request_of(change)->message, "options"))
		return error_set(&change->error, -EINVAL,
				 "this 'set' is from release 0.1.0; use the rdma-nbd-server of the "
				 "running server's release");
	export_options_for_each(spec, edit_of(change)->options & ~export_options_with(OPTION_LIVE))
		return error_set(&change->error, -EINVAL,
				 "%s cannot change live; remove the export and add it again",
				 spec->name);
	return edit_save(edit_of(change), check_set, commit_set);
}

/* add */

static int answer_add(struct change *change, bool is_new)
{
	const struct backend *backend = export_backend(change->record->export);

	state_json_put_id(change->answer, "id", &backend->id);
	state_json_put_number(change->answer, "size_bytes", atomic_load(&backend->size));
	json_object_object_add(change->answer, "settings",
			       export_settings_report(record_settings(change->record)));
	edit_note_outcome(edit_of(change));
	return answer(change, is_new);
}

static int commit_add(struct change *change)
{
	struct record *record = change->record;

	/* During a stop, only set the goal: a review would close the export before the answer. */
	record->goal = GOAL_SERVED;
	if (!change->manager->is_stopping)
		record_want(record, GOAL_SERVED, NULL);
	return answer_add(change, true);
}

static int check_opened(struct change *change)
{
	const struct record *record = change->record;

	if (record->state == RECORD_UNAVAILABLE)
		return error_set(&change->error, record->result, "%s", record->problem.text);
	return manager_check_serving(change->manager, &change->error);
}

static int save_add(struct change *change)
{
	return check_opened(change) ?: edit_save(edit_of(change), check_opened, commit_add);
}

static int end_failed_add(struct change *change)
{
	change->record->result = 0;
	return change_end(change);
}

static int undo_add(struct change *change)
{
	record_want(change->record, GOAL_GONE, &request_of(change)->before);
	return change_await(change, is_settled, FOREVER, end_failed_add);
}

static int commit_repeated_add(struct change *change)
{
	return check_open(change) ?: answer_add(change, false);
}

/* It may have grown since. */
static bool is_as_asked(const struct edit *edit, const struct record *record)
{
	const struct export_settings *asked = &edit->settings;
	unsigned different = export_settings_differ(record_settings(record), asked);
	struct id id = export_id_of_text(asked->id);

	if (record->is_defined || record->has_carried)
		different &= edit->options;
	if (asked->id[0] != '\0')
		different &= edit->options &
			     ~(id_equal(&id, &record->id) ? export_option_named("id") : 0);
	return (different & ~export_option_named("size")) == 0 &&
	       asked->size <= atomic_load(&export_backend(record->export)->size);
}

/* A repeated `add` must not vouch for an export that has failed, or whose source has gone. */
static int repeat_add(struct change *change)
{
	struct edit *edit = edit_of(change);
	const struct record *record = change->record;

	if (record->entry.export == NULL || record->export == NULL || !is_as_asked(edit, record))
		return error_set(&change->error, -EEXIST,
				 "there is an export '%s' already, with other settings; use 'set', "
				 "remove it, or give NAME=SOURCE",
				 name_of(change));

	const struct source_place *place = export_status(record->export).place;
	int err = export_check_intact(record->export, &change->error);

	if (err == 0 && place->kind != BACKEND_IN_PLACE)
		err = error_set(&change->error, -ENOENT, "%s", place->problem.text);
	if (err < 0)
		return error_prefix(&change->error, err, "'%s' exists already", name_of(change));
	edit->settings = record->wanted;
	edit->options &= ~export_option_named("size");
	edit->kind = record->is_added ? EDIT_ADD : EDIT_SET;
	return edit_save(edit, check_open, commit_repeated_add);
}

/* What the request leaves out is as it was: at its last source, or else before its removal. */
static void carry_settings(struct command_request *request, struct record *record)
{
	struct edit *edit = &request->edit;
	bool is_back = strcmp(record->wanted.source, edit->settings.source) == 0;
	unsigned left_out = ~edit->options & ~export_option_named("size");

	if (is_back)
		export_settings_copy(&edit->settings, &record->wanted, left_out);
	else
		export_settings_copy(&edit->settings, &request->carried,
				     left_out & export_options_with(OPTION_CARRIED));
	record->has_carried = is_back;
}

static int open_for_add(struct change *change)
{
	struct command_request *request = request_of(change);
	struct export_settings *settings = &request->edit.settings;
	struct record *record = change->record;
	int err = check_steady(change);

	if (err < 0 || record->goal == GOAL_SERVED)
		return err < 0 ? err : repeat_add(change);
	/* A rule that is carried over may be for a key that has been revoked. */
	err = access_check_rules(&settings->access, change->manager->keyring, &change->error);
	carry_settings(request, record);
	if (err == 0)
		err = record_check_new(change->manager, settings, &change->error);
	if (err < 0)
		return err;
	request->edit.kind = EDIT_ADD;
	request->before = record->wanted;
	change->undo = undo_add;
	record->is_added = true;
	record_want(record, GOAL_OPEN, settings);
	return change_await(change, is_settled, FOREVER, save_add);
}

static int read_carried_settings(struct change *change)
{
	struct command_request *request = request_of(change);
	struct id id = export_id_of_text(request->edit.settings.id);
	int err = state_writer_peek(store_of(change), &id, NULL, &request->carried, &change->error);

	if (err == -EBUSY && !request->edit.settings.is_read_only)
		return error_set(&change->error, -EEXIST,
				 "another running export has the same identity; remove it, or "
				 "choose another --id");
	return err == -ENOENT || err == -EBUSY ? 0 : err;
}

static int start_add(struct change *change)
{
	struct command_request *request = request_of(change);
	const struct export_settings *settings = &request->edit.settings;
	int err = check_steady(change);

	if (err == 0 && settings->source[0] == '\0')
		err = error_set(&change->error, -EINVAL, "the request has no source; give one");
	if (err == 0 && change->record->goal == GOAL_GONE)
		err = record_check_new(change->manager, settings, &change->error);
	if (err < 0)
		return err;
	export_settings_init(&request->carried, settings->name);
	if (settings->id[0] == '\0' || source_is_memory(settings->source) ||
	    change->record->goal == GOAL_SERVED)
		return open_for_add(change);
	return change_offload(change, read_carried_settings, open_for_add);
}

/* remove. A note in the state directory tells a repeat from a mistyped name. */

static int read_removal_note(struct change *change)
{
	struct note note;

	note_read(store_of(change), "removed", name_of(change), &note, &change->error);
	request_of(change)->was_done = note.exists;
	return 0;
}

static int write_removal_note(struct change *change)
{
	note_write(store_of(change), "removed", name_of(change), NULL, &change->error);
	return 0;
}

static int drop_removal_note(struct change *change)
{
	note_remove(store_of(change), "removed", name_of(change));
	return 0;
}

static int finish_remove(struct change *change)
{
	struct record *record = change->record;

	if (record->result < 0 && record->state == RECORD_CLOSED && !record->has_failed)
		change->result =
			error_set(&change->error, record->result, "%s", record->problem.text);
	else if (record->place.kind == BACKEND_DELETED)
		change->result = error_set(&change->error, -ENOENT,
					   "removed, but its source had been deleted, so its data "
					   "is gone; use a copy");
	if (change->result < 0)
		return change_offload(change, drop_removal_note, change_end);
	return answer(change, !request_of(change)->was_done);
}

static bool has_closed(struct change *change)
{
	return change->record->state != RECORD_CLOSING && change->record->export == NULL;
}

static bool has_closed_or_is_back(struct change *change)
{
	return has_closed(change) || (change->record->goal == GOAL_SERVED && is_settled(change));
}

static int commit_remove(struct change *change)
{
	struct record *record = change->record;

	if (record->goal == GOAL_SERVED)
		record_want(record, GOAL_GONE, NULL);
	edit_note_outcome(edit_of(change));
	if (record->place.kind == BACKEND_MOVED)
		change_note(change, "%s: %s", name_of(change), record->place.problem.text);
	return change_await(change, has_closed_or_is_back, FOREVER, finish_remove);
}

static int check_remove(struct change *change)
{
	const struct record *record = change->record;
	const struct export *export = record->export;
	const char *user = export != NULL ? session_table_any_user(export_sessions(export)) : NULL;
	int err = record->goal == GOAL_GONE ? manager_check_serving(change->manager, &change->error)
					    : check_steady(change) ?: check_not_moving(change);

	if (err < 0 || export == NULL || report_flag(request_of(change)->message, "force"))
		return err;
	if (record->place.kind == BACKEND_DELETED)
		return error_set(&change->error, -EBUSY, "%s, and give --force",
				 record->place.problem.text);
	if (user != NULL)
		return error_set(&change->error, -EBUSY,
				 "'%s' is in use by %s; detach that client, or give --force",
				 name_of(change), user);
	return 0;
}

/* To remove an export and reload is how an edit that needs a reopen is applied. */
static int save_remove(struct change *change)
{
	struct edit *edit = edit_of(change);
	const struct record *record = change->record;

	edit->kind = EDIT_REMOVE;
	edit->settings = *record_settings(record);
	edit->options = edit->keeping == KEEP_OR_FAIL || record->goal == GOAL_GONE
				? 0
				: export_options_with(OPTION_REOPEN) & ~record->temporary;
	return edit_save(edit, check_remove, commit_remove);
}

static int note_removal(struct change *change)
{
	return check_remove(change) ?: change_offload(change, write_removal_note, save_remove);
}

static bool is_located(struct change *change)
{
	return !change->record->locating.is_running;
}

static int answer_if_removed(struct change *change)
{
	report_put_text(change->answer, "saved", NULL);
	report_put_flag(change->answer, "temporary", false);
	return request_of(change)->was_done ? answer(change, false) : refuse_unknown(change);
}

static int start_remove(struct change *change)
{
	struct record *record = change->record;

	request_of(change)->was_done =
		record->goal == GOAL_GONE &&
		(record->kept == NULL || edit_of(change)->keeping != KEEP_OR_FAIL);
	if (record->goal == GOAL_GONE && record->wanted.source[0] == '\0')
		return change_offload(change, read_removal_note, answer_if_removed);
	/* The source may have been deleted since the last check, and then this is its only copy. */
	if (record->goal != GOAL_GONE)
		record_locate(record);
	return change_await(change, is_located, FOREVER, note_removal);
}

/* resize and evict, which change no setting. */

static void release_export(struct change *change)
{
	export_release(request_of(change)->export);
}

static struct export *hold_export(struct change *change)
{
	struct export *export = request_of(change)->export = change->record->export;

	export_hold(export);
	change->destroy = release_export;
	return export;
}

static int grow(struct change *change)
{
	struct command_request *request = request_of(change);
	struct backend *backend = export_backend(request->export);
	uint64_t size = min_u64(report_number(request->message, "size"), INT64_MAX);

	request->size = atomic_load(&backend->size);
	if (size == 0) {
		backend->ops->check_size(backend);
		size = atomic_load(&backend->size);
	}
	return backend->ops->grow(backend, size, &change->error);
}

static int answer_resize(struct change *change)
{
	uint64_t size = atomic_load(&export_backend(request_of(change)->export)->size);

	state_json_put_number(change->answer, "size_bytes", size);
	return answer(change, size != request_of(change)->size);
}

static int start_resize(struct change *change)
{
	int err = check_open(change) ?: check_not_moving(change);

	if (err < 0)
		return err;

	const struct backend *backend = export_backend(hold_export(change));

	/* A backend that is itself read-only says so, once it has looked at its source. */
	if (record_settings(change->record)->is_read_only && !backend->is_read_only &&
	    report_number(request_of(change)->message, "size") > atomic_load(&backend->size))
		return error_set(&change->error, -EROFS,
				 "'%s' is read-only; turn that off and reload, or grow its source "
				 "and give no size",
				 name_of(change));
	return change_offload(change, grow, answer_resize);
}

/* A note in the state directory tells a repeat from a mistyped client. */
static int visit_eviction_note(struct change *change)
{
	struct command_request *request = request_of(change);
	char key[EXPORT_NAME_BYTES + sizeof(struct report_text)];
	struct note note = {0};

	text_format(key, sizeof(key), "%s %s", name_of(change),
		    report_text(request->message, "client").text);
	if (id_is_set(&request->session))
		note_write(store_of(change), "evicted", key, NULL, &change->error);
	else
		note_read(store_of(change), "evicted", key, &note, &change->error);
	request->was_done = note.exists;
	return 0;
}

static int answer_evict(struct change *change)
{
	struct command_request *request = request_of(change);

	if (!id_is_set(&request->session) && !request->was_done)
		return error_set(&change->error, -ENOENT, "'%s' has no such session; see 'status'",
				 name_of(change));
	return answer(change, !request->was_done);
}

static bool is_evicted(struct change *change)
{
	return !export_is_evicting(request_of(change)->export, &request_of(change)->session);
}

/* The answer means that the client's last write has landed, and that a restart will remember. */
static int finish_evict(struct change *change)
{
	const char *save_failure = export_status(request_of(change)->export).save_failure;

	if (save_failure[0] != '\0')
		return error_set(&change->error, -EIO,
				 "the client is evicted, but only until a restart: %s",
				 save_failure);
	return change_offload(change, visit_eviction_note, answer_evict);
}

static int start_evict(struct change *change)
{
	struct command_request *request = request_of(change);
	int err = check_open(change);

	if (err < 0)
		return err;

	struct export *export = hold_export(change);

	if (state_json_get_id(request->message, "session", &request->session) &&
	    export_evict(export, &request->session))
		log_info("%s: evicting session %.8s", name_of(change),
			 id_text(&request->session).text);
	else
		request->session = (struct id){0};
	return change_await(change, is_evicted, FOREVER, finish_evict);
}

/* move. It goes on by itself, and the command asks again with "follows" until it has ended. */

static bool is_at_target(struct change *change)
{
	const char *source = record_settings(change->record)->source;
	const char *target = edit_of(change)->settings.source;
	struct file_path path;
	struct error error;

	return strcmp(source, target) == 0 ||
	       (file_absolute_path(source, &path, &error) == 0 && strcmp(path.text, target) == 0);
}

static int answer_move(struct change *change)
{
	report_put_text(change->answer, "source", record_settings(change->record)->source);
	state_json_put_id(change->answer, "id", &change->record->id);
	edit_note_outcome(edit_of(change));
	return answer(change, !request_of(change)->was_done);
}

static bool has_stopped_moving(struct change *change)
{
	return change->record->move == NULL;
}

/* The move has saved itself if it could. A second try tells this caller how that went. */
static int report_move(struct change *change)
{
	struct edit *edit = edit_of(change);
	const struct record *record = change->record;

	if (record->move != NULL) {
		json_object_object_add(change->answer, "move", record_report_move(record));
		return answer(change, false);
	}
	if (!is_at_target(change))
		return error_set(&change->error, -EIO, "%s",
				 record->result < 0
					 ? record->problem.text
					 : "the export has another source now; see 'status'");
	edit->settings = record->wanted;
	edit->options = record->temporary & ~export_options_with(OPTION_CARRIED);
	return edit_save(edit, NULL, answer_move);
}

static int start_move(struct change *change)
{
	struct command_request *request = request_of(change);
	const char *target = request->edit.settings.source;
	struct record *record = change->record;
	bool follows = report_flag(request->message, "follows");
	int err = check_open(change);

	if (err < 0)
		return err;
	request->was_done = is_at_target(change) && !follows;
	if (record->move == NULL && !follows && !is_at_target(change))
		record_move(record, target, report_flag(request->message, "force"));
	else if (record->move == NULL || strcmp(record->move->target, target) == 0)
		request->was_done &= record->move == NULL;
	else if (is_at_target(change))
		record->move->is_cancelled = true;
	else
		return check_not_moving(change);
	return change_await(change, has_stopped_moving, PROGRESS_INTERVAL, report_move);
}

/* Reading a request. */

static int read_option(struct edit *edit, const char *name, const char *value)
{
	const struct option_group groups[] = {{export_options, &edit->settings}, {0}};

	edit->options |= export_option_named(name);
	return options_apply(groups, name, value, &edit->change.error);
}

static const char *text_of(json_object *object, const char *name)
{
	return json_object_get_string(report_part(object, name)) ?: "";
}

static int read_request(struct edit *edit, json_object *message)
{
	int err = export_name_check(text_of(message, "name"), &edit->change.error);

	export_settings_init(&edit->settings, text_of(message, "name"));
	if (err == 0 && report_has(message, "source"))
		err = read_option(edit, "source", text_of(message, "source"));
	report_for_each(option, message, "options")
		if (err == 0)
			err = read_option(edit, text_of(option.part, "name"),
					  text_of(option.part, "value"));
	if (report_flag(message, "allow_all"))
		edit->options |= export_option_named("allow");
	if (report_flag(message, "save"))
		edit->keeping = KEEP_OR_FAIL;
	if (report_flag(message, "temporary"))
		edit->keeping = KEEP_NOT;
	return err;
}

static int start_request(struct change *change)
{
	static const struct {
		const char *name;
		change_step *start;
	} commands[] = {
		{"add", start_add},       {"remove", start_remove}, {"set", start_set},
		{"resize", start_resize}, {"evict", start_evict},   {"move", start_move},
	};
	json_object *message = request_of(change)->message;
	size_t index = 0;
	int err = manager_check_serving(change->manager, &change->error)
			  ?: read_request(edit_of(change), message);

	if (err < 0)
		return err;
	while (strcmp(commands[index].name, text_of(message, "request")) != 0) {
		index++;
		assert(index < ARRAY_LENGTH(commands));
	}
	change_hold_record(change, record_get(change->manager, name_of(change)));
	return commands[index].start(change);
}

void manager_request(struct manager *manager, json_object *message, change_done_fn *done,
		     void *context)
{
	struct command_request *request = change_create(manager, sizeof(*request), done, context);

	request->message = message;
	change_start(&request->edit.change, start_request);
}
