#include "server/export/image_note.h"

static int open_note(const struct keeper *keeper, const char *source, unsigned flags,
		     struct record **record, struct error *error)
{
	struct id path = id_of_text(source);
	char name[64];

	text_format(name, sizeof(name), "image-%s", id_text(&path).text);
	return keeper->open(keeper, name, flags, record, error);
}

int image_note_find(const struct keeper *keeper, const struct export_settings *settings,
		    struct image_note *note, struct error *error)
{
	const struct store_settings *store = &settings->store;
	struct record *record;

	*note = (struct image_note){0};
	note->is_wanted = settings->origin == EXPORT_FROM_CONFIG && store->size > 0 &&
			  !store->is_read_only && !source_is_memory(store->source);
	if (!note->is_wanted)
		return 0;

	int err = open_note(keeper, store->source, 0, &record, error);

	if (err < 0)
		return err == -ENOENT ? 0 : err;
	note->exists = record->text[0] != '\0';
	error_set(&note->loss, -ENOENT,
		  "%.250s has existed and is gone, so no blank image takes its place; mount or "
		  "restore it, or, to start afresh with a blank one, remove %.250s",
		  store->source, record->place);
	record->close(record, false);
	return 0;
}

int image_note_write(const struct keeper *keeper, const char *source, struct error *error)
{
	struct record *record;
	int err = open_note(keeper, source, RECORD_CREATE, &record, error);

	if (err < 0)
		return err;

	json_object *fields = fields_create();

	fields_put_text(fields, "source", source);
	err = fields_save(record, fields, error);
	record->close(record, err < 0);
	return err;
}

void image_note_remove(const struct keeper *keeper, const char *source)
{
	struct record *record;
	struct error ignored;

	if (open_note(keeper, source, 0, &record, &ignored) == 0)
		record->close(record, true);
}
