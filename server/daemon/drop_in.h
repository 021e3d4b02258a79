/* The drop-in in which the server keeps what commands have done to one export. See config.h. */
#pragma once

#include "server/daemon/config.h"

/*
 * The text of the drop-in that gives the export its `settings` and `override`; NULL if it needs
 * none. The config owns the text.
 */
int drop_in_compose(struct config *config, const struct config_export *export, const char **text,
		    struct error *error);
/* Blocks. Replaces the file atomically and durably, or with NULL removes it. */
int drop_in_write(const char *path, const char *text, struct error *error);
