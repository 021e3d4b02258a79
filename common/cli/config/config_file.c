#include "common/cli/config/config_file.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/quantity.h"

struct block {
	struct list node;
	max_align_t bytes[];
};

void config_files_init(struct config_files *files)
{
	list_init(&files->sections);
	list_init(&files->blocks);
}

void config_files_free(struct config_files *files)
{
	list_for_each(block, &files->blocks, struct block, node)
		free(block);
	config_files_init(files);
}

void *config_files_allocate(struct config_files *files, size_t size)
{
	struct block *block = allocate(sizeof(*block) + size);

	list_append(&files->blocks, &block->node);
	return block->bytes;
}

char *config_files_format(struct config_files *files, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;

	va_end(arguments);

	char *text = config_files_allocate(files, size);

	va_start(arguments, format);
	vsnprintf(text, size, format, arguments);
	va_end(arguments);
	return text;
}

int config_blame(const struct config_place *place, struct error *error)
{
	return error_prefix(error, -EINVAL, "%s:%u", place->file, place->line);
}

static int cannot_read(const char *path, struct error *error)
{
	return error_set(error, -errno, "cannot read %s: %s; check its name and permissions", path,
			 strerror(errno));
}

/* The caller frees `bytes`. They are not zeroed first, which a thousand drop-ins would feel. */
static int read_whole(int fd, const char *path, char **bytes, size_t *size, struct error *error)
{
	struct stat status;
	ssize_t count;

	if (fd < 0 || fstat(fd, &status) != 0)
		return cannot_read(path, error);
	if (!S_ISREG(status.st_mode))
		return error_set(error, -EINVAL, "%s is not a regular file; give a config file",
				 path);
	*bytes = malloc(CONFIG_FILE_BYTES_MAX + 1);
	if (*bytes == NULL)
		return cannot_read(path, error);
	while ((count = read(fd, *bytes + *size, CONFIG_FILE_BYTES_MAX + 1 - *size)) > 0)
		*size += (size_t)count;
	if (count < 0)
		return cannot_read(path, error);
	if (*size > CONFIG_FILE_BYTES_MAX)
		return error_set(error, -EFBIG, "%s is larger than %s; give a config file", path,
				 size_text(CONFIG_FILE_BYTES_MAX).text);
	return 0;
}

int config_files_read(struct config_files *files, const char *path, struct error *error)
{
	char *bytes = NULL;
	size_t size = 0;
	int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
	int err = read_whole(fd, path, &bytes, &size, error);

	if (err == 0)
		err = config_files_parse(files, path, bytes, size, error);
	fd_close(&fd);
	free(bytes);
	return err;
}

static int is_drop_in(const struct dirent *entry)
{
	return fnmatch("*.conf", entry->d_name, FNM_PERIOD | FNM_CASEFOLD) == 0;
}

int config_files_read_drop_ins(struct config_files *files, const char *path, struct error *error)
{
	const char *directory = config_files_format(files, "%s.d", path);
	struct dirent **entries;
	int count = scandir(directory, &entries, is_drop_in, alphasort);
	int err = 0;

	if (count < 0)
		return errno == ENOENT ? 0 : cannot_read(directory, error);
	for (int i = 0; i < count; i++) {
		const char *file =
			config_files_format(files, "%s/%s", directory, entries[i]->d_name);

		if (err == 0)
			err = config_files_read(files, file, error);
		free(entries[i]);
	}
	free((void *)entries);
	return err;
}
