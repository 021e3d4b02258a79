/* What a server remembers of a writable export, so that no restart hides a loss from a client. */
#pragma once

#include "common/state/fields.h"
#include "server/export/lease.h"
#include "server/store/store.h"

struct history {
	struct id boot;           /* of the host, when the export was last opened */
	bool is_clean;            /* it was then synced and closed */
	struct store_stamp stamp; /* as it was then closed */
	struct id cache;          /* renewed when the page cache may have died with writes in it */
	struct lease_table writers;
};

/* Reads the record, and carries it over to a server that starts now, in `boot`. */
int history_load(struct history *history, const struct record *record, const struct id *boot,
		 struct error *error);
json_object *history_fields(const struct history *history);
