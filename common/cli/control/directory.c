#include "common/cli/control/directory.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/host.h"
#include "common/base/unix_socket.h"

#define ADVICE "set RDMA_NBD_RUNTIME_DIR to a private folder, or give --control"

static bool is_ours(const char *path)
{
	struct stat status;

	return path != NULL && stat(path, &status) == 0 && status.st_uid == geteuid();
}

static struct socket_path folder_path(void)
{
	const char *chosen = getenv("RDMA_NBD_RUNTIME_DIR");
	const char *session = getenv("XDG_RUNTIME_DIR"); /* after su, another user's */
	struct socket_path folder;

	if (chosen != NULL && chosen[0] != '\0')
		text_copy(folder.text, sizeof(folder.text), chosen);
	else if (geteuid() == 0)
		text_copy(folder.text, sizeof(folder.text), "/run/rdma-nbd");
	else if (is_ours(session))
		text_format(folder.text, sizeof(folder.text), "%s/rdma-nbd", session);
	else
		text_format(folder.text, sizeof(folder.text), "/tmp/rdma-nbd-%u", geteuid());
	return folder;
}

static int cannot_read(const char *folder, struct error *error)
{
	return error_set(error, -errno, "cannot read the folder %s: %s; " ADVICE, folder,
			 strerror(errno));
}

/* Whoever can write to the folder can pose as one of our programs. */
static int check_private(const char *folder, struct error *error)
{
	struct stat status;

	if (lstat(folder, &status) != 0)
		return cannot_read(folder, error);
	if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
	    (status.st_mode & (S_IWGRP | S_IWOTH)) != 0)
		return error_set(error, -EPERM,
				 "%s is not a folder that you alone can write to; " ADVICE, folder);
	return 0;
}

int control_folder_list(const char *role, struct socket_paths *list, struct error *error)
{
	struct socket_path folder = folder_path();
	struct dirent **entries;
	char pattern[32];
	int err = check_private(folder.text, error);

	*list = (struct socket_paths){0};
	if (err < 0)
		return err == -ENOENT ? 0 : err;

	int count = scandir(folder.text, &entries, NULL, versionsort);

	if (count < 0)
		return cannot_read(folder.text, error);
	text_format(pattern, sizeof(pattern), "%s-*.sock", role);
	list->paths = allocate((size_t)count * sizeof(*list->paths));
	for (int i = 0; i < count; i++) {
		struct socket_path *path = &list->paths[list->count];

		text_format(path->text, sizeof(path->text), "%s/%s", folder.text,
			    entries[i]->d_name);
		if (fnmatch(pattern, entries[i]->d_name, 0) == 0 && unix_socket_sweep(path->text))
			list->count++;
		free(entries[i]);
	}
	free((void *)entries);
	return 0;
}

int control_folder_reserve(const char *role, struct socket_path *path, struct error *error)
{
	struct socket_path folder = folder_path();
	struct socket_paths others = {0};
	int err = host_make_folder(folder.text, error);

	if (err == 0)
		err = control_folder_list(role, &others, error);
	if (err < 0)
		return err;
	free(others.paths);
	text_format(path->text, sizeof(path->text), "%s/%s-%d.sock", folder.text, role, getpid());
	/* Containers that share the folder may have the same process ids. */
	for (unsigned i = 2; access(path->text, F_OK) == 0; i++)
		text_format(path->text, sizeof(path->text), "%s/%s-%d-%u.sock", folder.text, role,
			    getpid(), i);
	return 0;
}
