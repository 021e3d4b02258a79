#include "server/export/image_note.h"
#include "common/state/state_json.h"

static int open_note(const struct state_store *state_store, const char *source, unsigned flags,
		     struct state_file **file, struct error *error)
{
	struct id path = id_of_text(source);
	char name[64];

	text_format(name, sizeof(name), "image-%s", id_text(&path).text);
	return state_store->open(state_store, name, flags, file, error);
}

int image_note_find(const struct state_store *state_store, const struct export_settings *settings,
		    struct image_note *note, struct error *error)
{
	const struct backend_settings *backend = &settings->backend;
	struct state_file *file;

	*note = (struct image_note){0};
	note->is_wanted = settings->origin == EXPORT_FROM_CONFIG && backend->size > 0 &&
			  !backend->is_read_only && !source_is_memory(backend->source);
	if (!note->is_wanted)
		return 0;

	int err = open_note(state_store, backend->source, 0, &file, error);

	if (err < 0)
		return err == -ENOENT ? 0 : err;
	note->exists = file->text[0] != '\0';
	error_set(&note->loss, -ENOENT,
		  "%.250s has existed and is gone, so no blank image takes its place; mount or "
		  "restore it, or, to start afresh with a blank one, remove %.250s",
		  backend->source, file->place);
	file->close(file, false);
	return 0;
}

int image_note_write(const struct state_store *state_store, const char *source, struct error *error)
{
	struct state_file *file;
	int err = open_note(state_store, source, STATE_FILE_CREATE, &file, error);

	if (err < 0)
		return err;

	json_object *fields = state_json_create();

	state_json_put_text(fields, "source", source);
	err = state_json_save(file, fields, error);
	file->close(file, err < 0);
	return err;
}

void image_note_remove(const struct state_store *state_store, const char *source)
{
	struct state_file *file;
	struct error ignored;

	if (open_note(state_store, source, 0, &file, &ignored) == 0)
		file->close(file, true);
}
