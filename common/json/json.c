#include "common/json/json.h"

#include <inttypes.h>

enum {
	FORMAT_VERSION = 1
};

json_object *state_json_create(void)
{
	json_object *fields = json_object_new_object();

	state_json_put_number(fields, "version", FORMAT_VERSION);
	return fields;
}

int state_json_damaged(const struct state_file *file, struct error *error)
{
	return error_set(error, -EINVAL,
			 "the state file %s is damaged; remove it, after which running sessions "
			 "cannot resume",
			 file->place);
}

static int check_version(const struct state_file *file, json_object *fields, struct error *error)
{
	uint64_t version;

	if (!state_json_get_number(fields, "version", &version))
		return state_json_damaged(file, error);
	if (version != FORMAT_VERSION)
		return error_set(error, -EINVAL,
				 "the state file %s has format %" PRIu64 " and this release reads "
				 "format %d; run the newer release that wrote it",
				 file->place, version, FORMAT_VERSION);
	return 0;
}

int state_json_load(const struct state_file *file, json_object **fields, struct error *error)
{
	*fields = NULL;
	if (file->text[0] == '\0')
		return 0;

	json_object *parsed = json_tokener_parse(file->text);
	int err = check_version(file, parsed, error);

	if (err < 0)
		json_object_put(parsed);
	else
		*fields = parsed;
	return err;
}

int state_json_save(struct state_file *file, json_object *fields, struct error *error)
{
	const char *text = json_object_to_json_string_ext(fields, JSON_C_TO_STRING_PRETTY);
	int err = file->save(file, text, error);

	json_object_put(fields);
	return err;
}

void state_json_put_number(json_object *fields, const char *name, uint64_t number)
{
	json_object_object_add(fields, name, json_object_new_uint64(number));
}

void state_json_put_text(json_object *fields, const char *name, const char *text)
{
	json_object_object_add(fields, name, json_object_new_string(text));
}

void state_json_put_id(json_object *fields, const char *name, const struct id *id)
{
	state_json_put_text(fields, name, id_text(id).text);
}

static json_object *find(json_object *fields, const char *name, json_type type)
{
	json_object *field;

	if (!json_object_object_get_ex(fields, name, &field) || !json_object_is_type(field, type))
		return NULL;
	return field;
}

bool state_json_get_number(json_object *fields, const char *name, uint64_t *number)
{
	json_object *field = find(fields, name, json_type_int);

	if (field != NULL)
		*number = json_object_get_uint64(field);
	return field != NULL;
}

bool state_json_get_text(json_object *fields, const char *name, char *text, size_t size)
{
	json_object *field = find(fields, name, json_type_string);

	if (field != NULL)
		text_copy(text, size, json_object_get_string(field));
	return field != NULL;
}

bool state_json_get_id(json_object *fields, const char *name, struct id *id)
{
	json_object *field = find(fields, name, json_type_string);

	return field != NULL && id_parse(json_object_get_string(field), id);
}
