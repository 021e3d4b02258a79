/* INI files as people save them, read into sections of settings that know where they came from. */
#pragma once

#include "common/base/error.h"
#include "common/base/list.h"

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
