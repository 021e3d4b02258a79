#include "client/nbd/socket.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
	SEND_BUFFER_BYTES = 2 * 1024 * 1024
};

int nbd_socket_check(const char *path, struct error *error)
{
	return unix_socket_check(path, "--socket", error);
}

static int grant_access(const struct nbd_socket_settings *settings, struct error *error)
{
	const char *path = settings->path;

	if (settings->group != (gid_t)-1 && lchown(path, (uid_t)-1, settings->group) < 0)
		return error_set(error, -errno,
				 "cannot give the socket %s to group %u: %s; give --socket-group a "
				 "group that you are in",
				 path, (unsigned)settings->group, strerror(errno));
	if (fchmodat(AT_FDCWD, path, settings->mode, AT_SYMLINK_NOFOLLOW) < 0)
		return error_set(error, -errno,
				 "cannot set the mode of the socket %s: %s; check that /proc is "
				 "mounted, or give --socket a path on a local file system",
				 path, strerror(errno));
	return 0;
}

int nbd_socket_open(struct unix_socket *listening, const struct nbd_socket_settings *settings,
		    struct error *error)
{
	int err = unix_socket_open(listening, settings->path, "--socket", error);

	if (err == 0)
		err = grant_access(settings, error);
	if (err < 0)
		unix_socket_close(listening);
	return err;
}

void nbd_socket_enlarge(int fd)
{
	int size = SEND_BUFFER_BYTES;

	/* Without privilege, net.core.wmem_max caps it. */
	if (setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &size, sizeof(size)) < 0)
		setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof(size));
}
