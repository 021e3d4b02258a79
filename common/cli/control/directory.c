#include "common/cli/control/directory.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/host.h"
#include "common/base/unix_socket.h"

#define ADVICE "set RDMA_NBD_RUNTIME_DIR to a private directory, or give --control"

static bool is_ours(const char *path)
{
	struct stat status;

	return path != NULL && stat(path, &status) == 0 && status.st_uid == geteuid();
}

static struct socket_path directory_path(void)
{
	const char *chosen = getenv("RDMA_NBD_RUNTIME_DIR");
	const char *session = getenv("XDG_RUNTIME_DIR"); /* after su, another user's */
	struct socket_path directory;

	if (chosen != NULL && chosen[0] != '\0')
		text_copy(directory.text, sizeof(directory.text), chosen);
	else if (geteuid() == 0)
		text_copy(directory.text, sizeof(directory.text), "/run/rdma-nbd");
	else if (is_ours(session))
		text_format(directory.text, sizeof(directory.text), "%s/rdma-nbd", session);
	else
		text_format(directory.text, sizeof(directory.text), "/tmp/rdma-nbd-%u", geteuid());
	return directory;
}

static int cannot_read(const char *directory, struct error *error)
{
	return error_set(error, -errno, "cannot read the directory %s: %s; " ADVICE, directory,
			 strerror(errno));
}

/* Whoever can write to the directory can pose as one of our programs. */
static int check_private(const char *directory, struct error *error)
{
	struct stat status;

	if (lstat(directory, &status) != 0)
		return cannot_read(directory, error);
	if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
	    (status.st_mode & (S_IWGRP | S_IWOTH)) != 0)
		return error_set(error, -EPERM,
				 "%s is not a directory that you alone can write to; " ADVICE,
				 directory);
	return 0;
}

/* A symbolic link leads to another user's program, such as a server that has a user of its own. */
static bool is_in_use(const char *path)
{
	struct stat status;

	if (lstat(path, &status) == 0 && S_ISLNK(status.st_mode))
		return stat(path, &status) == 0 && S_ISSOCK(status.st_mode);
	return unix_socket_sweep(path);
}

int control_directory_list(const char *role, struct socket_paths *list, struct error *error)
{
	struct socket_path directory = directory_path();
	struct dirent **entries;
	char pattern[32];
	int err = check_private(directory.text, error);

	*list = (struct socket_paths){0};
	if (err < 0)
		return err == -ENOENT ? 0 : err;

	int count = scandir(directory.text, &entries, NULL, versionsort);

	if (count < 0)
		return cannot_read(directory.text, error);
	text_format(pattern, sizeof(pattern), "%s-*.sock", role);
	list->paths = allocate((size_t)count * sizeof(*list->paths));
	for (int i = 0; i < count; i++) {
		struct socket_path *path = &list->paths[list->count];

		text_format(path->text, sizeof(path->text), "%s/%s", directory.text,
			    entries[i]->d_name);
		if (fnmatch(pattern, entries[i]->d_name, 0) == 0 && is_in_use(path->text))
			list->count++;
		free(entries[i]);
	}
	free((void *)entries);
	return 0;
}

int control_directory_reserve(const char *role, struct socket_path *path, struct error *error)
{
	struct socket_path directory = directory_path();
	struct socket_paths others = {0};
	int err = host_make_directory(directory.text, error);

	if (err == 0)
		err = control_directory_list(role, &others, error);
	if (err < 0)
		return err;
	free(others.paths);
	text_format(path->text, sizeof(path->text), "%s/%s-%d.sock", directory.text, role,
		    getpid());
	/* Containers that share the directory may have the same process ids. */
	for (unsigned i = 2; access(path->text, F_OK) == 0; i++)
		text_format(path->text, sizeof(path->text), "%s/%s-%d-%u.sock", directory.text,
			    role, getpid(), i);
	return 0;
}
