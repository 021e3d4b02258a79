#include "common/base/unix_socket.h"

#include <fcntl.h>
#include <libgen.h>
#include <poll.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
	DIRECTORY_LOCK_WAIT_MS = 200,
	/* A killed program's io_uring keeps its sockets listening a moment longer. */
	DYING_WAIT_MS = 1000,
};

int unix_socket_address(const char *path, struct sockaddr_un *address, struct error *error)
{
	*address = (struct sockaddr_un){.sun_family = AF_UNIX};
	if (path[0] == '\0' || strlen(path) >= sizeof(address->sun_path))
		return error_set(error, -ENAMETOOLONG,
				 "the socket path '%s' is empty or too long; give one of at most "
				 "%zu bytes",
				 path, sizeof(address->sun_path) - 1);
	text_copy(address->sun_path, sizeof(address->sun_path), path);
	return 0;
}

static int cannot_create(const char *path, const char *flag, int err, struct error *error)
{
	return error_set(error, err,
			 "cannot create the socket %s: %s; give %s a path in a directory that "
			 "exists and that you may write to",
			 path, strerror(-err), flag);
}

/* Gives -ECONNRESET if the listener hangs up within `wait_ms`. */
static int try_connecting(const struct sockaddr_un *address, int wait_ms)
{
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	int err = fd < 0 || connect(fd, (const struct sockaddr *)address, sizeof(*address)) < 0
			  ? -errno
			  : 0;

	if (err == 0 && wait_ms > 0 && poll(&(struct pollfd){.fd = fd}, 1, wait_ms) > 0)
		err = -ECONNRESET;
	fd_close(&fd);
	return err;
}

/* Succeeds if there is nothing at the address, or a socket that a dead program left behind. */
static int check_vacant(const struct sockaddr_un *address, const char *flag, int wait_ms,
			bool *is_stale, struct error *error)
{
	const char *path = address->sun_path;
	struct stat status;

	*is_stale = false;
	if (lstat(path, &status) < 0)
		return errno == ENOENT ? 0 : cannot_create(path, flag, -errno, error);
	if (!S_ISSOCK(status.st_mode))
		return error_set(error, -EEXIST,
				 "%s exists and is not a socket; give %s another path", path, flag);

	int err = try_connecting(address, wait_ms);

	if (err == -ECONNRESET)
		err = try_connecting(address, 0);
	*is_stale = err == -ECONNREFUSED;
	if (*is_stale || err == -ENOENT)
		return 0;
	if (err == -EACCES)
		return error_set(error, err,
				 "the socket %s belongs to another user and may be in use; give "
				 "%s another path",
				 path, flag);
	return error_set(error, -EADDRINUSE,
			 "the socket %s is in use; stop the program that listens there, or give "
			 "%s another path",
			 path, flag);
}

int unix_socket_check(const char *path, const char *flag, struct error *error)
{
	struct sockaddr_un address;
	bool is_stale;
	int err = unix_socket_address(path, &address, error);

	if (err == 0)
		err = check_vacant(&address, flag, DYING_WAIT_MS, &is_stale, error);
	if (err == 0 && faccessat(AT_FDCWD, dirname(address.sun_path), W_OK | X_OK, AT_EACCESS) < 0)
		err = cannot_create(path, flag, -errno, error);
	return err;
}

/*
 * Between bind() and listen() a socket looks stale, so programs that start at once take turns.
 * Anybody can lock a directory, which is why the wait is bounded.
 */
static int lock_directory(struct sockaddr_un address)
{
	int fd = open(dirname(address.sun_path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	for (int waited = 0; fd >= 0 && waited < DIRECTORY_LOCK_WAIT_MS; waited++) {
		if (flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
			break;
		usleep(1000);
	}
	return fd;
}

static int bind_privately(struct unix_socket *listening, const char *flag, struct error *error)
{
	const struct sockaddr_un *address = &listening->address;
	struct stat status;

	listening->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	/* The name is created with the descriptor's mode, less the umask. */
	if (listening->fd < 0 || fchmod(listening->fd, S_IRUSR | S_IWUSR) < 0 ||
	    bind(listening->fd, (const struct sockaddr *)address, sizeof(*address)) < 0 ||
	    lstat(address->sun_path, &status) < 0)
		return cannot_create(address->sun_path, flag, -errno, error);
	listening->device = status.st_dev;
	listening->inode = status.st_ino;
	if (listen(listening->fd, SOMAXCONN) < 0)
		return cannot_create(address->sun_path, flag, -errno, error);
	return 0;
}

int unix_socket_open(struct unix_socket *listening, const char *path, const char *flag,
		     struct error *error)
{
	bool is_stale;

	*listening = (struct unix_socket){.fd = -1};
	int err = unix_socket_address(path, &listening->address, error);

	if (err < 0)
		return err;

	int directory_fd = lock_directory(listening->address);

	err = check_vacant(&listening->address, flag, DYING_WAIT_MS, &is_stale, error);
	if (err == 0 && is_stale && unlink(path) < 0)
		err = cannot_create(path, flag, -errno, error);
	if (err == 0)
		err = bind_privately(listening, flag, error);
	if (err < 0)
		unix_socket_close(listening);
	fd_close(&directory_fd);
	return err;
}

void unix_socket_close(struct unix_socket *listening)
{
	struct stat status;

	if (listening->fd >= 0 && lstat(listening->address.sun_path, &status) == 0 &&
	    status.st_dev == listening->device && status.st_ino == listening->inode)
		unlink(listening->address.sun_path);
	fd_close(&listening->fd);
}

bool unix_socket_sweep(const char *path)
{
	struct sockaddr_un address;
	struct error error;
	bool is_stale;

	if (unix_socket_address(path, &address, &error) < 0)
		return false;

	int directory_fd = lock_directory(address);
	int err = check_vacant(&address, "", 0, &is_stale, &error);

	if (is_stale)
		unlink(path);
	fd_close(&directory_fd);
	return err == -EADDRINUSE || err == -EACCES;
}
