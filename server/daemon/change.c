#include "server/daemon/change.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "server/daemon/config.h"

/* For conditions that depend on more than the records. */
#define POLL_INTERVAL (10 * MILLISECOND)

static struct loop *loop_of(const struct manager *manager)
{
	return manager->server->env.world.main_loop;
}

static void fail(struct change *change, int result)
{
	change_step *undo = change->undo;

	change->result = result;
	change->undo = NULL;
	change_unlock_config(change);
	if (undo == NULL || undo(change) < 0)
		change_end(change);
}

void change_start(struct change *change, change_step *first)
{
	int err = first(change);

	if (err < 0)
		fail(change, err);
}

/* Waiting. */

static void check_wait(struct change *change)
{
	uint64_t now = loop_now(loop_of(change->manager));

	if (now < change->deadline && (change->condition == NULL || !change->condition(change))) {
		timer_start(&change->timer, loop_of(change->manager),
			    min_u64(change->deadline - now, POLL_INTERVAL));
		return;
	}
	timer_stop(&change->timer);
	change_start(change, change->next);
}

static void on_timer(struct timer *timer)
{
	check_wait(container_of(timer, struct change, timer));
}

static void review_changes(struct task *task)
{
	list_for_each(change, &container_of(task, struct manager, review)->changes, struct change,
		      node)
		if (timer_is_running(&change->timer))
			check_wait(change);
}

int change_await(struct change *change, change_condition *condition, uint64_t timeout,
		 change_step *next)
{
	struct loop *loop = loop_of(change->manager);

	change->condition = condition;
	change->next = next;
	change->deadline = time_add(loop_now(loop), timeout);
	timer_start(&change->timer, loop, POLL_INTERVAL);
	loop_defer(loop, &change->manager->review);
	return 0;
}

static int run_work(struct blocking_call *call, struct error *error)
{
	struct change *change = container_of(call, struct change, call);

	return change->work(change);
}

static void on_worked(struct blocking_call *call, int result, const struct error *error)
{
	struct change *change = container_of(call, struct change, call);

	if (result < 0)
		fail(change, result);
	else
		change_start(change, change->next);
}

int change_offload(struct change *change, change_step *work, change_step *next)
{
	change->work = work;
	change->next = next;
	blocking_call_start(&change->call, loop_of(change->manager), run_work, on_worked);
	return 0;
}

/* The config files. */

static bool has_config_lock(struct change *change)
{
	return change->manager->config_queue.next == &change->queue_node;
}

int change_lock_config(struct change *change, change_step *next)
{
	list_append(&change->manager->config_queue, &change->queue_node);
	return change_await(change, has_config_lock, FOREVER, next);
}

void change_unlock_config(struct change *change)
{
	list_remove(&change->queue_node);
	loop_defer(loop_of(change->manager), &change->manager->review);
}

int change_load_config(struct change *change, struct config **config)
{
	const struct manager *manager = change->manager;

	config_destroy(*config);
	*config = config_create(manager->origin);

	int err = manager->ops->read_config(*config, &change->error);

	if (err == 0)
		err = config_interpret(*config, &change->error);
	if (err == 0 && manager->has_main_section && !(*config)->has_main_section)
		err = config_refuse_empty(*config, &change->error);
	return err;
}

/* Makes the export's drop-in say what `export`, one of the config's or a new one, says. */
static int change_save_export(struct change *change, struct config *config,
			      const struct config_export *export)
{
	struct file_path path = config_drop_in_path(config->origin, export->settings.name);
	const char *text;
	int err = drop_in_compose(config, export, &text, &change->error);

	if (err < 0 || (text == NULL && export->saved == NULL))
		return err;
	return change->manager->ops->write_drop_in(path.text, text, &change->error);
}

void change_update_drop_ins(struct change *change, struct config *config)
{
	config_for_each_export(export, config)
		if (export->is_outdated && change_save_export(change, config, export) < 0)
			log_warning(
				"%s: undoing the edit of its config would bring back what it has "
				"replaced: %s",
				export->settings.name, change->error.text);
}

/* Its life. */

static void change_add_note(struct change *change, enum log_level level, const char *text)
{
	log_line(level, "%s", text);
	report_put_text(report_add_item(report_part(change->answer, "notes")), "text", text);
}

void change_note(struct change *change, const char *format, ...)
{
	struct error note;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(note.text, sizeof(note.text), format, arguments);
	va_end(arguments);
	change_add_note(change, LOG_LEVEL_WARNING, note.text);
}

void change_hold_record(struct change *change, struct record *record)
{
	if (record != NULL)
		record_hold(record);
	if (change->record != NULL)
		record_release(change->record);
	change->record = record;
}

void *change_create(struct manager *manager, size_t size, change_done_fn *done, void *context)
{
	struct change *change = allocate(size);

	change->manager = manager;
	change->done = done;
	change->context = context;
	change->timer.expired = on_timer;
	change->answer = json_object_new_object();
	report_add_list(change->answer, "notes");
	list_append(&manager->changes, &change->node);
	server_env_hold(&manager->server->env);
	return change;
}

int change_end(struct change *change)
{
	list_remove(&change->node);
	change_unlock_config(change);
	if (change->destroy != NULL)
		change->destroy(change);
	change_hold_record(change, NULL);
	if (change->done != NULL)
		change->done(change->context,
			     change->result == 0 ? json_object_get(change->answer) : NULL,
			     change->result, &change->error);
	json_object_put(change->answer);
	server_env_release(&change->manager->server->env);
	free(change);
	return 0;
}

void manager_init(struct manager *manager)
{
	list_init(&manager->records);
	list_init(&manager->changes);
	list_init(&manager->config_queue);
	manager->review.run = review_changes;
}

/* A command's edit of one record, which is saved in the config before it takes effect. */

/* In the blocking pool. */

static int edit_export(const struct edit *edit, struct config_export *export, struct error *error)
{
	const struct export_settings *settings = &edit->settings;

	if (edit->kind == EDIT_REMOVE) {
		if (config_export_is_wanted(export) &&
		    (export_settings_differ(&export->settings, settings) & edit->options))
			return error_set(error, -EEXIST,
					 "the config has new settings for '%s'; reload to open it "
					 "with those, or repeat this with --save",
					 settings->name);
		export->override = OVERRIDE_REMOVED;
	} else if (edit->kind == EDIT_ADD) {
		export->settings = *settings;
		export->settings.size = 0; /* so an image that goes missing is never made anew */
		export->override = export->definition != NULL && strcmp(export->definition->source,
									settings->source) != 0
					   ? OVERRIDE_REPLACED
					   : OVERRIDE_NONE;
	} else if (config_export_is_wanted(export)) {
		export_settings_copy(&export->settings, settings, edit->options);
	} else {
		return error_set(error, -ENOENT,
				 "'%s' is in no config file; repeat its 'add' with --save first",
				 settings->name);
	}
	return 0;
}

static int save_in(struct edit *edit, struct config *config)
{
	struct config_export unlisted = {.settings = edit->settings, .override = OVERRIDE_REMOVED};
	struct config_export *export = config_find_export(config, edit->settings.name) ?: &unlisted;
	struct error *error = &edit->change.error;
	bool is_new = edit->kind == EDIT_ADD && !config_export_is_wanted(export);
	int err = is_new ? config_check_room(config, error) : 0;

	if (err == 0)
		err = edit_export(edit, export, error);
	if (err == 0 && config_export_is_wanted(export))
		err = config_check_export(config, &export->settings, error);
	edit->is_defined = export->definition != NULL;
	return err < 0 ? err : change_save_export(&edit->change, config, export);
}

static int give_up(struct edit *edit, int code)
{
	edit->why_unsaved = edit->change.error;
	if (edit->keeping != KEEP_OR_FAIL)
		return 0;
	return error_prefix(&edit->change.error, code, "cannot save, so nothing is changed");
}

static int save(struct change *change)
{
	struct edit *edit = edit_of(change);
	struct config *config = NULL;
	int err = change_load_config(change, &config);

	if (err == 0)
		err = save_in(edit, config);
	config_destroy(config);
	edit->is_saved = err == 0;
	return err < 0 ? give_up(edit, err) : 0;
}

/* On the main loop. */

static int check_can_save(const struct edit *edit, struct error *error)
{
	if (edit->change.manager->origin->path == NULL)
		return error_set(error, -EINVAL,
				 "the server has no config file to save to; start it with 'run "
				 "--config'");
	if (edit->kind == EDIT_SET && edit->change.record->is_added)
		return error_set(error, -ENOENT,
				 "'%s' is in no config file; repeat its 'add' with --save first",
				 edit->settings.name);
	return 0;
}

static int check_and_save(struct change *change)
{
	struct edit *edit = edit_of(change);
	int err = edit->check != NULL ? edit->check(change) : 0;

	if (err < 0 || edit->keeping == KEEP_NOT)
		return err < 0 ? err : edit->commit(change);
	err = check_can_save(edit, &change->error);
	if (err == 0)
		return change_offload(change, save, edit->commit);
	return give_up(edit, err) ?: edit->commit(change);
}

int edit_save(struct edit *edit, int (*check)(struct change *change), change_step *commit)
{
	edit->check = check;
	edit->commit = commit;
	return edit->keeping == KEEP_NOT ? check_and_save(&edit->change)
					 : change_lock_config(&edit->change, check_and_save);
}

static void note_saved(const struct edit *edit, struct record *record)
{
	record->is_defined = edit->is_defined;
	if (edit->kind == EDIT_SET) {
		if (record->kept != NULL)
			export_settings_copy(record->kept, &edit->settings, edit->options);
		record->temporary &= ~edit->options;
	} else {
		record_set_kept(record, edit->kind == EDIT_ADD ? &edit->settings : NULL);
		record->temporary = 0;
		record->is_added = false;
	}
	record->is_forwarded &= (record->temporary & export_option_named("source")) != 0;
}

static void note_unsaved(const struct edit *edit, struct record *record)
{
	const struct export_settings *kept = record->kept;

	if (edit->kind == EDIT_SET) {
		record->temporary |= edit->options;
	} else if (edit->kind == EDIT_ADD) {
		record->temporary = kept != NULL ? export_settings_differ(&edit->settings, kept)
						 : export_settings_given(&edit->settings);
		record->is_added = record->temporary & export_option_named("source");
		record->is_forwarded = false;
	} else if (record->is_added) {
		record->temporary = 0;
	}
}

void edit_note_outcome(struct edit *edit)
{
	struct change *change = &edit->change;
	const struct config_origin *origin = change->manager->origin;
	struct error error;

	(edit->is_saved ? note_saved : note_unsaved)(edit, change->record);
	change_unlock_config(change);
	report_put_text(change->answer, "saved",
			edit->is_saved ? config_drop_in_path(origin, edit->settings.name).text
				       : NULL);

	bool is_kept = record_check_kept(change->record, &error) == 0;

	report_put_flag(change->answer, "temporary", !is_kept && !edit->is_saved);
	if (is_kept || edit->is_saved || edit->keeping == KEEP_NOT)
		return;
	error_set(&error, -EIO, "%s: a restart will undo this change, since %s",
		  edit->settings.name, edit->why_unsaved.text);
	/* A server without a config file cannot save, which is worth a note but no warning. */
	change_add_note(change, origin->path != NULL ? LOG_LEVEL_WARNING : LOG_LEVEL_INFO,
			error.text);
}
