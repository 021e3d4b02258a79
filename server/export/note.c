#include "server/export/note.h"

#include "common/state/state_json.h"

static int open_note(const struct state_store *store, const char *kind, const char *key,
		     unsigned flags, struct state_file **file, struct error *error)
{
	struct id hash = id_of_text(key);
	char name[64];

	text_format(name, sizeof(name), "%s-%s", kind, id_text(&hash).text);
	return store->open(store, name, flags, file, error);
}

int note_read(const struct state_store *store, const char *kind, const char *key, struct note *note,
	      struct error *error)
{
	struct state_file *file;
	int err = open_note(store, kind, key, 0, &file, error);

	*note = (struct note){0};
	if (err < 0)
		return err == -ENOENT ? 0 : err;

	json_object *fields = json_tokener_parse(file->text);

	note->exists = file->text[0] != '\0';
	state_json_get_id(fields, "id", &note->id);
	text_copy(note->place, sizeof(note->place), file->place);
	json_object_put(fields);
	file->close(file, false);
	return 0;
}

int note_write(const struct state_store *store, const char *kind, const char *key,
	       const struct id *id, struct error *error)
{
	struct state_file *file;
	int err = open_note(store, kind, key, STATE_FILE_CREATE, &file, error);

	if (err < 0)
		return err;

	json_object *fields = state_json_create();

	state_json_put_text(fields, "about", key);
	if (id != NULL)
		state_json_put_id(fields, "id", id);
	err = state_json_save(file, fields, error);
	file->close(file, err < 0 && file->text[0] == '\0');
	return err;
}

void note_remove(const struct state_store *store, const char *kind, const char *key)
{
	struct state_file *file;
	struct error ignored;

	if (open_note(store, kind, key, 0, &file, &ignored) == 0)
		file->close(file, true);
}
