/* A record's contents: a JSON object with a format version. */
#pragma once

#include <json.h>

#include "common/base/host.h"
#include "common/state/state_store.h"

json_object *fields_create(void);
/* *fields is NULL for a record that is new. */
int fields_load(const struct record *record, json_object **fields, struct error *error);
/* Frees the fields, whatever the result. */
int fields_save(struct record *record, json_object *fields, struct error *error);

/* The sentence for a record that lacks a field. Gives -EINVAL. */
int fields_damaged(const struct record *record, struct error *error);

void fields_put_number(json_object *fields, const char *name, uint64_t number);
void fields_put_text(json_object *fields, const char *name, const char *text);
void fields_put_id(json_object *fields, const char *name, const struct id *id);

/* False if the field is missing or of another type. */
bool fields_get_number(json_object *fields, const char *name, uint64_t *number);
bool fields_get_text(json_object *fields, const char *name, char *text, size_t size);
bool fields_get_id(json_object *fields, const char *name, struct id *id);
