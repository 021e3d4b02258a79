#include "common/state/state_json.h"

#include <inttypes.h>

enum {
	FORMAT_VERSION = 1
};

json_object *fields_create(void)
{
	json_object *fields = json_object_new_object();

	fields_put_number(fields, "version", FORMAT_VERSION);
	return fields;
}

int fields_damaged(const struct record *record, struct error *error)
{
	return error_set(error, -EINVAL,
			 "the state file %s is damaged; remove it, after which running sessions "
			 "cannot resume",
			 record->place);
}

static int check_version(const struct record *record, json_object *fields, struct error *error)
{
	uint64_t version;

	if (!fields_get_number(fields, "version", &version))
		return fields_damaged(record, error);
	if (version != FORMAT_VERSION)
		return error_set(error, -EINVAL,
				 "the state file %s has format %" PRIu64 " and this release reads "
				 "format %d; run the newer release that wrote it",
				 record->place, version, FORMAT_VERSION);
	return 0;
}

int fields_load(const struct record *record, json_object **fields, struct error *error)
{
	*fields = NULL;
	if (record->text[0] == '\0')
		return 0;

	json_object *parsed = json_tokener_parse(record->text);
	int err = check_version(record, parsed, error);

	if (err < 0)
		json_object_put(parsed);
	else
		*fields = parsed;
	return err;
}

int fields_save(struct record *record, json_object *fields, struct error *error)
{
	const char *text = json_object_to_json_string_ext(fields, JSON_C_TO_STRING_PRETTY);
	int err = record->save(record, text, error);

	json_object_put(fields);
	return err;
}

void fields_put_number(json_object *fields, const char *name, uint64_t number)
{
	json_object_object_add(fields, name, json_object_new_uint64(number));
}

void fields_put_text(json_object *fields, const char *name, const char *text)
{
	json_object_object_add(fields, name, json_object_new_string(text));
}

void fields_put_id(json_object *fields, const char *name, const struct id *id)
{
	fields_put_text(fields, name, id_text(id).text);
}

static json_object *find(json_object *fields, const char *name, json_type type)
{
	json_object *field;

	if (!json_object_object_get_ex(fields, name, &field) || !json_object_is_type(field, type))
		return NULL;
	return field;
}

bool fields_get_number(json_object *fields, const char *name, uint64_t *number)
{
	json_object *field = find(fields, name, json_type_int);

	if (field != NULL)
		*number = json_object_get_uint64(field);
	return field != NULL;
}

bool fields_get_text(json_object *fields, const char *name, char *text, size_t size)
{
	json_object *field = find(fields, name, json_type_string);

	if (field != NULL)
		text_copy(text, size, json_object_get_string(field));
	return field != NULL;
}

bool fields_get_id(json_object *fields, const char *name, struct id *id)
{
	json_object *field = find(fields, name, json_type_string);

	return field != NULL && id_parse(json_object_get_string(field), id);
}
