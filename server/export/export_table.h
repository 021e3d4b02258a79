/* A server's exports, in the order of their start. Finding one by name takes constant time. */
#pragma once

#include "common/base/list.h"
#include "server/export/export_settings.h"
#include "server/name_index.h"

struct export;

/* An export's place in the table, from its start until its backend is being closed. */
struct export_entry {
	struct export *export;
	struct list node;
	struct name_entry by_name, by_id;
};

/* A configured export whose source is not open yet. */
struct absent_export {
	struct export_settings settings;
	int code;
	struct error reason;
	uint64_t since;
	struct list node;
	struct name_entry by_name;
};

struct export_table {
	struct list exports, absent;
	unsigned export_count, absent_count;
	struct name_index names, ids, absent_names;
};

void export_table_init(struct export_table *table);

/* Borrows the texts. `id` is the export's --id, or NULL. */
void export_table_add(struct export_table *table, struct export_entry *entry, const char *name,
		      const char *id);
void export_table_remove(struct export_table *table, struct export_entry *entry);
/* These return NULL if there is none. */
struct export *export_table_find(const struct export_table *table, const char *name);
struct export *export_table_find_id(const struct export_table *table, const char *id);

/* Declares `item`. The body may retire it. A `break` goes on to the next one. */
#define export_table_for_each(item, table)                                                         \
	list_for_each(item##_entry, &(table)->exports, struct export_entry, node)                  \
		for (struct export *item = item##_entry->export; item != NULL; item = NULL)

void export_table_add_absent(struct export_table *table, struct absent_export *absent);
/* Harmless on one that is not in the table. */
void export_table_remove_absent(struct export_table *table, struct absent_export *absent);
/* `absent` takes the place of `old` in the order. */
void export_table_replace_absent(struct export_table *table, struct absent_export *old,
				 struct absent_export *absent);
struct absent_export *export_table_find_absent(const struct export_table *table, const char *name);

#define export_table_for_each_absent(item, table)                                                  \
	list_for_each(item, &(table)->absent, struct absent_export, node)
