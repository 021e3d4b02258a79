/* Key files on disk: where the default one is, and how one is read and made. */
#include <fcntl.h>
#include <libgen.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/auth/keyring.h"
#include "common/base/file.h"
#include "common/base/host.h"
#include "common/base/log.h"
#include "common/base/random.h"

#define DEFAULT_FILE "rdma-nbd/key.psk"
#define DEFAULT_IDENTITY "default"

enum {
	NEW_KEY_BYTES = 32
};

static const char *absolute_variable(const char *name)
{
	const char *value = getenv(name);

	return value != NULL && value[0] == '/' ? value : NULL;
}

static int default_path(struct file_path *path, struct error *error)
{
	const char *config = geteuid() == 0 ? "/etc" : absolute_variable("XDG_CONFIG_HOME");
	const char *home = absolute_variable("HOME");
	struct passwd user, *found = NULL;
	char user_text[16 * KIB];

	if (config == NULL && home == NULL)
		getpwuid_r(geteuid(), &user, user_text, sizeof(user_text), &found);
	if (found != NULL)
		home = found->pw_dir;
	if (config != NULL)
		text_format(path->text, sizeof(path->text), "%s/" DEFAULT_FILE, config);
	else if (home != NULL)
		text_format(path->text, sizeof(path->text), "%s/.config/" DEFAULT_FILE, home);
	else
		return error_set(error, -ENOENT,
				 "there is no home directory for the default key file; set HOME");
	return 0;
}

static int write_new_key(int fd, const char *identity)
{
	uint8_t secret[NEW_KEY_BYTES];
	char line[IDENTITY_BYTES + 2 * NEW_KEY_BYTES + 2];

	random_fill(secret, sizeof(secret));
	text_format(line, sizeof(line), "%s:", identity);
	for (size_t i = 0; i < sizeof(secret); i++)
		text_append(line, sizeof(line), "%02x", secret[i]);
	text_append(line, sizeof(line), "\n");

	size_t size = strlen(line);
	ssize_t written = write(fd, line, size);

	explicit_bzero(secret, sizeof(secret));
	explicit_bzero(line, sizeof(line));
	if (written != (ssize_t)size)
		return written < 0 ? -errno : -ENOSPC;
	return fchmod(fd, S_IRUSR | S_IWUSR) < 0 || fsync(fd) < 0 ? -errno : 0;
}

/* Unlike rename(), link() never replaces a file: of two racing servers, one wins. */
static int publish_new_key(const char *path, const char *identity)
{
	struct file_path draft;

	text_format(draft.text, sizeof(draft.text), "%s.XXXXXX", path);

	int fd = mkostemp(draft.text, O_CLOEXEC);

	if (fd < 0)
		return -errno;

	int code = write_new_key(fd, identity);

	if (code == 0 && link(draft.text, path) < 0)
		code = -errno;
	unlink(draft.text);
	fd_close(&fd);
	return code < 0 ? code : file_sync_directory(path);
}

int key_file_create(const char *path, const char *identity, struct error *error)
{
	int code = identity_check(identity, strlen(identity), error);

	if (code < 0)
		return code;
	code = publish_new_key(path, identity);
	if (code == -EEXIST)
		return error_set(error, code,
				 "%s exists, and a key is never overwritten; choose another name",
				 path);
	if (code < 0)
		return error_set(error, code,
				 "cannot create key file %s: %s; choose a directory that you can "
				 "write to",
				 path, strerror(-code));
	return 0;
}

static int create_default(const struct file_path *path, struct error *error)
{
	struct file_path directory = *path;
	int code = host_make_directory(dirname(directory.text), error);

	if (code == 0)
		code = key_file_create(path->text, DEFAULT_IDENTITY, error);
	if (code == -EEXIST)
		return 0;
	if (code < 0)
		return error_set(error, code,
				 "cannot create the default key file %s: %s; make one elsewhere "
				 "with 'rdma-nbd-server keygen FILE'",
				 path->text, strerror(-code));
	log_info("created key file %s; a client on another host needs a copy: "
		 "ssh CLIENT 'umask 077; mkdir -p %s; cat > %s' < %s",
		 path->text, geteuid() == 0 ? "/etc/rdma-nbd" : ".config/rdma-nbd",
		 geteuid() == 0 ? "/etc/" DEFAULT_FILE : ".config/" DEFAULT_FILE, path->text);
	return 0;
}

static int unreadable(const char *path, int code, struct error *error)
{
	if (code == -ENOENT)
		return error_set(error, code,
				 "key file %s does not exist; copy the server's key file there, or "
				 "make one with 'rdma-nbd-server keygen'",
				 path);
	return error_set(
		error, code,
		"cannot read key file %s: %s; run as its owner, or make a copy of your own", path,
		strerror(-code));
}

static int check_private_file(int fd, const char *path, struct error *error)
{
	struct stat status;

	if (fstat(fd, &status) < 0)
		return unreadable(path, -errno, error);
	if (!S_ISREG(status.st_mode))
		return error_set(error, -EINVAL,
				 "key file %s is not a regular file; name a file of "
				 "identity:hexkey lines",
				 path);
	if (status.st_mode & (S_IRGRP | S_IWGRP | S_IROTH | S_IWOTH))
		return error_set(error, -EPERM,
				 "key file %s is open to other users (mode %04o); run "
				 "'chmod 600 %s'",
				 path, status.st_mode & ALLPERMS, path);
	return 0;
}

/* `text` has room for one byte more than the limit. */
static int read_text(int fd, const char *path, char *text, size_t *size, struct error *error)
{
	while (*size <= KEY_FILE_BYTES_MAX) {
		ssize_t got = read(fd, text + *size, KEY_FILE_BYTES_MAX + 1 - *size);

		if (got <= 0)
			return got < 0 ? unreadable(path, -errno, error) : 0;
		*size += (size_t)got;
	}
	return error_set(error, -EFBIG,
			 "key file %s is larger than %d KiB; check that it is the right file", path,
			 KEY_FILE_BYTES_MAX / 1024);
}

static int read_keyring(const char *path, struct keyring **keyring, struct error *error)
{
	/* Without O_NONBLOCK, a FIFO would hang here before it could be refused. */
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);

	if (fd < 0)
		return unreadable(path, -errno, error);

	char *text = allocate(KEY_FILE_BYTES_MAX + 1);
	size_t size = 0;
	int code = check_private_file(fd, path, error);

	if (code == 0)
		code = read_text(fd, path, text, &size, error);
	if (code == 0)
		code = keyring_parse(path, text, size, keyring, error);
	explicit_bzero(text, size);
	free(text);
	fd_close(&fd);
	return code;
}

int keyring_load(const char *path, bool may_create, struct keyring **keyring, struct error *error)
{
	struct file_path found;
	int code = path != NULL ? file_absolute_path(path, &found, error)
				: default_path(&found, error);

	if (code < 0)
		return code;
	code = read_keyring(found.text, keyring, error);
	if (code != -ENOENT || path != NULL || !may_create)
		return code;
	code = create_default(&found, error);
	return code < 0 ? code : read_keyring(found.text, keyring, error);
}
