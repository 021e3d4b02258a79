/* A state file's contents: a JSON object with a format version. */
#pragma once

#include <json.h>

#include "common/base/host.h"
#include "common/state/store.h"

json_object *state_json_create(void);
/* *fields is NULL for a state file that is new. */
int state_json_load(const struct state_file *file, json_object **fields, struct error *error);
/* Frees the fields, whatever the result. */
int state_json_save(struct state_file *file, json_object *fields, struct error *error);

/* Sets the error for a state file that lacks a field, and returns -EINVAL. */
int state_json_damaged(const struct state_file *file, struct error *error);

void state_json_put_number(json_object *fields, const char *name, uint64_t number);
void state_json_put_text(json_object *fields, const char *name, const char *text);
void state_json_put_id(json_object *fields, const char *name, const struct id *id);

/* False if the field is missing or of another type. */
bool state_json_get_number(json_object *fields, const char *name, uint64_t *number);
bool state_json_get_text(json_object *fields, const char *name, char *text, size_t size);
bool state_json_get_id(json_object *fields, const char *name, struct id *id);
