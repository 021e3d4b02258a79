/* The server's config file with its drop-in directory, as settings. */
#pragma once

#include "common/cli/config/apply.h"
#include "server/settings.h"

/* What stays the same from one reading to the next. */
struct config_origin {
	const char *path; /* absolute */
	struct command_words flags;
	struct daemon_settings settings; /* the defaults, with those flags */
};

struct config {
	const struct config_origin *origin;
	struct config_files files;
	struct daemon_settings settings;
	struct export_settings *exports;
	struct config_place *export_places;
	unsigned export_count;
	struct name_index names;
	struct name_entry *name_entries; /* one for each export */
};

struct config *config_create(const struct config_origin *origin);
/* Takes NULL. */
void config_destroy(struct config *config);

/* Blocks. Reads the files, and then interprets them. */
int config_load(struct config *config, struct error *error);
/* Turns config->files into settings, and looks at nothing else. */
int config_interpret(struct config *config, struct error *error);

/* NULL if there is none. */
const struct export_settings *config_find_export(const struct config *config, const char *name);
