/*
 * The drop-in file in which --save keeps one export. A change has two steps, so that all that can
 * fail does so before the server acts: staging writes a temporary file, and a commit renames it.
 * Every call blocks.
 */
#pragma once

#include "server/config.h"

enum drop_in_change {
	DROP_IN_REPLACE, /* with the settings of the request */
	DROP_IN_UPDATE,  /* those settings replace the lines of the same names */
	DROP_IN_REMOVE,
};

struct drop_in {
	/* The owner sets these, and keeps what they point to. */
	const struct config_origin *origin;
	const char *export_name;
	enum drop_in_change change;
	json_object *request; /* its "source", "options" and "allow_all" count */

	/* After staging, the owner may read these. */
	char path[PATH_MAX];
	bool existed;
	struct config *staged; /* the new file, with its one export; NULL for a removal */
};

/* Fails if the config has an error, or if it defines the export in a file that is not this one. */
int drop_in_stage(struct drop_in *drop_in, struct error *error);
/* After staging has succeeded, call one of these. */
int drop_in_commit(const struct drop_in *drop_in, struct error *error);
void drop_in_abort(const struct drop_in *drop_in);
