/*
 * The exports that a start gives: those of the command line, or of the config file and its
 * drop-ins.
 *
 * The server keeps each export that a command has touched in a drop-in of its own. If another file
 * defines that export too, the drop-in has a second section, with what that file said at the time.
 * So a later edit of the file can be told from the rest, and wins.
 */
#pragma once

#include "common/base/file.h"
#include "common/cli/config.h"
#include "server/daemon/settings.h"

enum {
	/* Room for the most exports that a server may have, and for as many removed ones. */
	CONFIG_EXPORTS_MAX = 2 * DAEMON_EXPORTS_MAX
};

/* What stays the same from one reading to the next. */
struct config_origin {
	const char *path; /* absolute; NULL for a server without a config file */
	struct command_words flags;
	struct daemon_settings settings; /* the defaults, with those flags */
};

/* What a command has done to an export that another file defines. It names the second section. */
enum override {
	OVERRIDE_NONE,
	OVERRIDE_CHANGED,
	OVERRIDE_REPLACED, /* by another source, which stays if the definition goes */
	OVERRIDE_REMOVED,
	OVERRIDE_COUNT
};

struct config_export {
	struct list node;
	struct export_settings settings; /* the outcome */
	struct id id;                    /* unset without an --id */
	struct config_place place;
	enum override override;
	bool is_outdated; /* its drop-in has yet to take in an edit of the definition */
	/* As the sections have them; NULL for one that is missing. */
	struct export_settings *definition, *saved, *overridden;
};

struct config {
	const struct config_origin *origin;
	struct config_files files;
	struct daemon_settings settings;
	struct list exports;
	unsigned export_count, wanted_count; /* the second leaves out those that were removed */
	bool has_main_section;               /* the file itself has one, not only its drop-ins */
};

#define config_for_each_export(item, config)                                                       \
	list_for_each(item, &(config)->exports, struct config_export, node)

struct config *config_create(const struct config_origin *origin);
/* Takes NULL. */
void config_destroy(struct config *config);

/* Blocks. Reads the files into config->files. */
int config_read(struct config *config, struct error *error);
/* Turns config->files into settings, and looks at nothing else. */
int config_interpret(struct config *config, struct error *error);
/* For the command line, in place of those two. */
int config_add_export(struct config *config, const struct export_settings *settings,
		      struct error *error);

/* NULL if there is none. */
struct config_export *config_find_export(const struct config *config, const char *name);
/* Checks an export against the server, and against the config's exports of other names. */
int config_check_export(const struct config *config, const struct export_settings *settings,
			struct error *error);
/* Fails if it cannot take another export. */
int config_check_room(const struct config *config, struct error *error);
/* The error for a file that has lost all its sections. */
int config_refuse_empty(const struct config *config, struct error *error);
struct file_path config_drop_in_path(const struct config_origin *origin, const char *export_name);

static inline bool config_export_is_wanted(const struct config_export *export)
{
	return export != NULL && export->override != OVERRIDE_REMOVED;
}

/* The drop-in in which the server keeps what commands have done to one export. See config.h. */

/*
 * The text of the drop-in that gives the export its `settings` and `override`; NULL if it needs
 * none. The config owns the text.
 */
int drop_in_compose(struct config *config, const struct config_export *export, const char **text,
		    struct error *error);
/* Blocks. Replaces the file atomically and durably, or with NULL removes it. */
int drop_in_write(const char *path, const char *text, struct error *error);
