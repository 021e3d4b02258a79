/* INI files as people save them, and how their settings reach the tables of options. */
#pragma once

#include "common/base/error.h"
#include "common/base/list.h"
#include "common/cli/options.h"

enum {
	CONFIG_FILE_BYTES_MAX = 1 << 20
};

struct config_place {
	const char *file;
	unsigned line;
};

struct config_entry {
	struct list node;
	struct config_place place;
	char *name;  /* in lower case, with dashes */
	char *value; /* without quotes or a comment */
};

/* [KIND] or [KIND NAME]. Settings before a file's first heading are a section of no kind. */
struct config_section {
	struct list node;
	struct config_place place;
	const char *kind; /* in lower case */
	const char *name; /* may be empty */
	struct list entries;
};

/* Owns all the text. */
struct config_files {
	struct list sections;
	struct list blocks;
};

void config_files_init(struct config_files *files);
void config_files_free(struct config_files *files);

/* Zeroed, and freed with the files. */
void *config_files_allocate(struct config_files *files, size_t size);
char *config_files_format(struct config_files *files, const char *format, ...) PRINTF_LIKE(2);

/* These add a file's sections. Reading blocks. */
int config_files_read(struct config_files *files, const char *path, struct error *error);
int config_files_parse(struct config_files *files, const char *path, const void *bytes, size_t size,
		       struct error *error);
/* Reads the *.conf files of the directory PATH.d, sorted by name. It may be missing. */
int config_files_read_drop_ins(struct config_files *files, const char *path, struct error *error);

/* Puts "FILE:LINE: " in front of the sentence, and returns -EINVAL. */
int config_blame(const struct config_place *place, struct error *error);

/* Gives a config file's settings to the tables that serve the command line. */

/* The words of a command line. Its flags win over a file. */
struct command_words {
	char *const *values;
	int count;
};

/* The index of the last --NAME or --NAME=VALUE, or 0. */
int command_words_find(const struct command_words *words, const char *name);

/*
 * Sets every option of the section except those in `flags`, which may be NULL. Settings borrow
 * their text from `files`. Rewrites each entry as a flag would spell it: a switch becomes on or
 * off, and a relative path gets the directory of its config file in front.
 */
int config_apply(struct config_files *files, const struct config_section *section,
		 const struct option_group *groups, const struct command_words *flags,
		 struct error *error);

/* Makes `path` absolute, without resolving symbolic links. `files` owns the result. */
int config_absolute_path(struct config_files *files, const char *path, const char **absolute,
			 struct error *error);
