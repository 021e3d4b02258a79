/* The exports that clients can ask a server for, whether or not they are served now. */
#pragma once

#include "common/base/list.h"
#include "server/export/settings.h"

struct export;

/* Its owner links it into the server's list. */
struct export_entry {
	struct list node;
	const struct export_settings *settings;
	struct export *export; /* set from the export's start until its backend is being closed */
};

#define export_entry_for_each(item, table) list_for_each(item, table, struct export_entry, node)

/* Declares `item`, for each export that is open. A `break` goes on to the next one. */
#define export_table_for_each(item, table)                                                         \
	export_entry_for_each(item##_entry, table)                                                 \
		for (struct export *item = item##_entry->export; item != NULL; item = NULL)

/* NULL if there is none. */
static inline struct export_entry *export_entry_find(const struct list *table, const char *name)
{
	export_entry_for_each(entry, table)
		if (strcmp(entry->settings->name, name) == 0)
			return entry;
	return NULL;
}

/* NULL unless it is open. */
static inline struct export *export_table_find(const struct list *table, const char *name)
{
	const struct export_entry *entry = export_entry_find(table, name);

	return entry != NULL ? entry->export : NULL;
}
