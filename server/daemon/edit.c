#include "server/daemon/edit.h"

#include <string.h>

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
	/* To have no config file is no fault of the server's. */
	change_add_note(change, origin->path != NULL ? LOG_LEVEL_WARNING : LOG_LEVEL_INFO,
			error.text);
}
