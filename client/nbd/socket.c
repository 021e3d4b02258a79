#include "client/nbd/socket.h"
#include "common/base/host.h"

#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

enum {
	SEND_BUFFER_BYTES = 2 * 1024 * 1024
};

/* `node` is the socket, or a stand-in for it. */
static int grant_access(const char *node, const struct nbd_socket_settings *settings,
			struct error *error)
{
	if (settings->group != (gid_t)-1 && lchown(node, (uid_t)-1, settings->group) < 0)
		return error_set(error, -errno,
				 "cannot give the socket %s to group %u: %s; give --socket-group a "
				 "group that you are in",
				 settings->path, (unsigned)settings->group, strerror(errno));
	if (fchmodat(AT_FDCWD, node, settings->mode, AT_SYMLINK_NOFOLLOW) < 0)
		return error_set(error, -errno,
				 "cannot set the mode of the socket %s: %s; check that /proc is "
				 "mounted, or give --socket a path on a local file system",
				 settings->path, strerror(errno));
	return 0;
}

int nbd_socket_check(const struct nbd_socket_settings *settings, struct error *error)
{
	struct id unique = id_random();
	char stand_in[PATH_MAX];
	int err = unix_socket_check(settings->path, "--socket", error);

	if (err < 0)
		return err;
	text_format(stand_in, sizeof(stand_in), "%s.%s", settings->path, id_text(&unique).text);
	if (mknod(stand_in, S_IFSOCK, 0) < 0)
		return error_set(error, -errno,
				 "cannot create the socket %s: %s; give --socket a path on a local "
				 "file system, such as /run",
				 settings->path, strerror(errno));
	err = grant_access(stand_in, settings, error);
	unlink(stand_in);
	return err;
}

int nbd_socket_open(struct unix_socket *listening, const struct nbd_socket_settings *settings,
		    struct error *error)
{
	int err = unix_socket_open(listening, settings->path, "--socket", error);

	if (err == 0)
		err = grant_access(settings->path, settings, error);
	if (err < 0)
		unix_socket_close(listening);
	return err;
}

int nbd_socket_take_activated(struct unix_socket *listening, struct error *error)
{
	int count = sd_listen_fds(true), fd = SD_LISTEN_FDS_START;

	/* With an empty address, closing it leaves the name to its owner. */
	*listening = (struct unix_socket){.fd = -1};
	if (count == 0)
		return 0;
	/* NBD has no authentication here, so a network socket would give the export to anybody. */
	if (count != 1 || sd_is_socket(fd, AF_UNIX, SOCK_STREAM, true) <= 0 ||
	    fcntl(fd, F_SETFL, O_NONBLOCK) < 0)
		return error_set(
			error, -EINVAL,
			"socket activation did not pass exactly one listening Unix stream "
			"socket; give the socket unit one ListenStream=PATH, and Accept=no");
	listening->fd = fd;
	return 0;
}

struct sockaddr_un nbd_socket_address(int fd)
{
	struct sockaddr_un address = {0};
	socklen_t size = sizeof(address) - 1;

	getsockname(fd, (struct sockaddr *)&address, &size);
	return address;
}

bool nbd_socket_owns_name(const struct unix_socket *listening)
{
	struct stat status;

	return lstat(listening->address.sun_path, &status) == 0 &&
	       status.st_dev == listening->device && status.st_ino == listening->inode;
}

struct unix_socket nbd_socket_inherit(int fd, bool owns_name)
{
	struct sockaddr_un address = nbd_socket_address(fd);
	struct stat status;

	if (!owns_name || lstat(address.sun_path, &status) < 0)
		return (struct unix_socket){.fd = fd};
	return (struct unix_socket){fd, address, status.st_dev, status.st_ino};
}

void nbd_socket_enlarge(int fd)
{
	int size = SEND_BUFFER_BYTES;

	/* Without privilege, net.core.wmem_max caps it. */
	if (setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &size, sizeof(size)) < 0)
		setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof(size));
}
