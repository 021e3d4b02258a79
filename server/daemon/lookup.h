/* LIST and LOOKUP: which exports a client may see, and what it is told of them. */
#pragma once

#include "server/export/export.h"

/* Describes the first export after that name, or ends the list. */
void lookup_list(const struct list *table, struct conn *conn, const char *after);
/* Describes the export, and sets `found`. An empty name means the only one. */
int lookup_export(const struct list *table, struct conn *conn, const char *name,
		  const struct export **found, struct error *error);
