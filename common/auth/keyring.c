/* The text of a key file, and the keys in it. */
#include "common/auth/keyring.h"

#include <ctype.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>
#include <pwd.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/host.h"
#include "common/base/log.h"
#include "common/base/random.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define FINGERPRINT_LABEL "rdma-nbd key fingerprint"

struct keyring {
	atomic_uint reference_count;
	_Atomic(SSL_CTX *) tls_context;
	char path[PATH_MAX];
	unsigned count, most_keys;
	struct key *keys[KEYRING_KEYS_MAX];
};

struct span {
	const char *start, *end;
};

static size_t span_size(struct span span)
{
	return (size_t)(span.end - span.start);
}

static bool span_starts_with(struct span span, const char *prefix)
{
	return span_size(span) >= strlen(prefix) && memcmp(span.start, prefix, strlen(prefix)) == 0;
}

static struct span span_trim(struct span span)
{
	while (span.start < span.end && isblank((unsigned char)span.start[0]))
		span.start++;
	while (span.start < span.end && isblank((unsigned char)span.end[-1]))
		span.end--;
	return span;
}

static struct span span_before(struct span span, char stop)
{
	const char *found = memchr(span.start, stop, span_size(span));

	return (struct span){span.start, found != NULL ? found : span.end};
}

/* A line ends with LF, CRLF or CR. */
static struct span span_take_line(struct span *rest)
{
	struct span line = {rest->start, rest->start};

	while (line.end < rest->end && *line.end != '\n' && *line.end != '\r')
		line.end++;
	rest->start = line.end;
	if (span_starts_with(*rest, "\r"))
		rest->start++;
	if (span_starts_with(*rest, "\n"))
		rest->start++;
	return line;
}

int identity_check(const char *identity, size_t size, struct error *error)
{
	if (size == 0 || size >= IDENTITY_BYTES)
		return error_set(error, -EINVAL,
				 "the identity has %zu characters; give it from 1 to %d", size,
				 IDENTITY_BYTES - 1);
	for (size_t i = 0; i < size; i++) {
		if (identity[i] < ' ' || identity[i] > '~' || identity[i] == ':')
			return error_set(error, -EINVAL,
					 "character %zu of the identity is not allowed; use "
					 "printable ASCII other than ':'",
					 i + 1);
	}
	if (identity[0] == '#' || identity[0] == ' ' || identity[size - 1] == ' ')
		return error_set(error, -EINVAL,
				 "the identity starts with '#' or has a space at one end; "
				 "remove that character");
	return 0;
}

static int key_parse_secret(struct key *key, struct span hex, struct error *error)
{
	size_t digit_count = span_size(hex);

	for (size_t i = 0; i < digit_count; i++) {
		if (!isxdigit((unsigned char)hex.start[i]))
			return error_set(error, -EINVAL,
					 "character %zu of the key is not a hex digit; write "
					 "identity:hexkey, one to a line",
					 i + 1);
	}
	key->secret_size = digit_count / 2;
	if (digit_count % 2 != 0 || key->secret_size < KEY_BYTES_MIN ||
	    key->secret_size > KEY_BYTES_MAX)
		return error_set(error, -EINVAL,
				 "the key has %zu hex digits, not an even number from %d to %d; "
				 "copy it again, or make one with 'rdma-nbd-server keygen'",
				 digit_count, 2 * KEY_BYTES_MIN, 2 * KEY_BYTES_MAX);
	for (size_t i = 0; i < digit_count; i++) {
		int digit = OPENSSL_hexchar2int((unsigned char)hex.start[i]);

		key->secret[i / 2] = (uint8_t)(key->secret[i / 2] << 4 | digit);
	}
	return 0;
}

static void key_take_fingerprint(struct key *key)
{
	const size_t label_size = sizeof(FINGERPRINT_LABEL) - 1;
	uint8_t input[sizeof(FINGERPRINT_LABEL) + KEY_BYTES_MAX] = FINGERPRINT_LABEL;
	uint8_t hash[SHA256_DIGEST_LENGTH] = {0};

	memcpy(input + label_size, key->secret, key->secret_size);
	SHA256(input, label_size + key->secret_size, hash);
	explicit_bzero(input, sizeof(input));
	for (size_t i = 0; i < sizeof(key->fingerprint) / 2; i++)
		text_append(key->fingerprint, sizeof(key->fingerprint), "%02x", hash[i]);
}

static int keyring_add(struct keyring *keyring, struct span identity, struct span hex,
		       struct error *error)
{
	int code = identity_check(identity.start, span_size(identity), error);

	if (code < 0)
		return code;

	unsigned earlier_count = 0;

	while (keyring_find(keyring, identity.start, span_size(identity), earlier_count) != NULL)
		earlier_count++;
	if (earlier_count == IDENTITY_KEYS_MAX)
		return error_set(error, -E2BIG,
				 "an identity may have %d keys, and this is one more; revoke one",
				 IDENTITY_KEYS_MAX);
	keyring->most_keys = (unsigned)max_u64(keyring->most_keys, earlier_count + 1);
	if (keyring->count == KEYRING_KEYS_MAX)
		return error_set(error, -E2BIG, "there are more than %d keys; remove some",
				 KEYRING_KEYS_MAX);

	struct key *key = allocate(sizeof(*key));

	keyring->keys[keyring->count++] = key;
	memcpy(key->identity, identity.start, span_size(identity));
	code = key_parse_secret(key, hex, error);
	if (code == 0)
		key_take_fingerprint(key);
	return code;
}

static int keyring_parse_line(struct keyring *keyring, struct span line, struct error *error)
{
	/* On any line, since a server's file is often several files joined. */
	if (span_starts_with(line, BYTE_ORDER_MARK))
		line.start += strlen(BYTE_ORDER_MARK);
	line = span_trim(line);
	if (span_size(line) == 0 || span_starts_with(line, "#"))
		return 0;
	if (memchr(line.start, '\0', span_size(line)) != NULL)
		return error_set(error, -EINVAL,
				 "the line holds a zero byte; save the file as UTF-8 text");

	struct span identity = span_before(line, ':');

	if (identity.end == line.end)
		return error_set(error, -EINVAL,
				 "there is no ':'; write identity:hexkey, or start a comment "
				 "with '#'");

	struct span hex = span_before((struct span){identity.end + 1, line.end}, '#');

	return keyring_add(keyring, span_trim(identity), span_trim(hex), error);
}

static int keyring_parse_lines(struct keyring *keyring, struct span text, struct error *error)
{
	struct span rest = text;

	for (unsigned number = 1; span_size(rest) > 0; number++) {
		struct span line = span_take_line(&rest);
		unsigned index = keyring->count;
		int code = keyring_parse_line(keyring, line, error);

		if (code < 0)
			return error_prefix(error, code, "key file %s, line %u", keyring->path,
					    number);
		if (index < keyring->count) {
			keyring->keys[index]->line_start = (size_t)(line.start - text.start);
			keyring->keys[index]->line_end = (size_t)(line.end - text.start);
		}
	}
	return 0;
}

int keyring_parse(const char *path, const char *text, size_t size, struct keyring **keyring,
		  struct error *error)
{
	struct keyring *parsed = allocate(sizeof(*parsed));

	atomic_init(&parsed->reference_count, 1);
	text_copy(parsed->path, sizeof(parsed->path), path);

	int code = keyring_parse_lines(parsed, (struct span){text, text + size}, error);

	if (code < 0) {
		keyring_destroy(parsed);
		return code;
	}
	*keyring = parsed;
	return 0;
}

struct keyring *keyring_share(const struct keyring *keyring)
{
	struct keyring *shared = (struct keyring *)keyring;

	atomic_fetch_add(&shared->reference_count, 1);
	return shared;
}

void keyring_destroy(struct keyring *keyring)
{
	if (keyring == NULL || atomic_fetch_sub(&keyring->reference_count, 1) > 1)
		return;
	for (unsigned i = 0; i < keyring->count; i++) {
		explicit_bzero(keyring->keys[i], sizeof(struct key));
		free(keyring->keys[i]);
	}
	SSL_CTX_free(keyring->tls_context);
	free(keyring);
}

SSL_CTX *keyring_tls_context(const struct keyring *keyring, SSL_CTX *(*create)(void))
{
	_Atomic(SSL_CTX *) *stored = &((struct keyring *)keyring)->tls_context;

	if (atomic_load(stored) == NULL) {
		SSL_CTX *created = create(), *none = NULL;

		if (!atomic_compare_exchange_strong(stored, &none, created))
			SSL_CTX_free(created); /* another thread was first */
	}
	return atomic_load(stored);
}

const char *keyring_path(const struct keyring *keyring)
{
	return keyring->path;
}

const struct key *keyring_key(const struct keyring *keyring, unsigned index)
{
	return index < keyring->count ? keyring->keys[index] : NULL;
}

const struct key *keyring_find(const struct keyring *keyring, const char *identity, size_t size,
			       unsigned index)
{
	for (unsigned i = 0; i < keyring->count; i++) {
		const struct key *key = keyring->keys[i];

		if (strlen(key->identity) == size && memcmp(key->identity, identity, size) == 0 &&
		    index-- == 0)
			return key;
	}
	return NULL;
}

unsigned keyring_most_keys(const struct keyring *keyring)
{
	return keyring->most_keys;
}

bool keyring_has_identity(const struct keyring *keyring, const char *identity)
{
	return keyring_find(keyring, identity, strlen(identity), 0) != NULL;
}

bool keyring_has_key(const struct keyring *keyring, const struct key *key)
{
	for (unsigned i = 0; i < keyring->count; i++) {
		const struct key *held = keyring->keys[i];

		if (strcmp(held->identity, key->identity) == 0 &&
		    held->secret_size == key->secret_size &&
		    memcmp(held->secret, key->secret, key->secret_size) == 0)
			return true;
	}
	return false;
}

/* Key files on disk: where the default one is, and how one is read, made and changed. */

#define DEFAULT_FILE "rdma-nbd/key.psk"
#define DEFAULT_IDENTITY "default"
#define REVOKED_FORMAT "# revoked %s: fingerprint %s"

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

/* A key file's contents. They hold secrets, so contents_free() wipes them. */
struct contents {
	size_t size;
	char bytes[KEY_FILE_BYTES_MAX + 1];
};

static void contents_free(struct contents *text)
{
	explicit_bzero(text, sizeof(*text));
	free(text);
}

/* What does not fit shows as a size past the limit. */
static void contents_put(struct contents *text, const char *bytes, size_t size)
{
	size = min_u64(size, sizeof(text->bytes) - text->size);
	memcpy(text->bytes + text->size, bytes, size);
	text->size += size;
}

static void contents_put_key(struct contents *text, const char *identity, const uint8_t *secret,
			     size_t size)
{
	char line[IDENTITY_BYTES + 2 * KEY_BYTES_MAX + 2];

	text_format(line, sizeof(line), "%s:", identity);
	for (size_t i = 0; i < size; i++)
		text_append(line, sizeof(line), "%02x", secret[i]);
	text_append(line, sizeof(line), "\n");
	contents_put(text, line, strlen(line));
	explicit_bzero(line, sizeof(line));
}

/* Replaces the `old` file. With none it replaces nothing, so that of two racing servers one wins.
 */
static int publish(const char *path, const struct contents *text, const struct stat *old)
{
	struct file_draft draft = {
		.path = path, .mode = 0600, .has_rivals = true, .must_be_new = old == NULL};
	int code = file_draft_write(&draft, text->bytes, text->size);

	/* The server may run as another user than this command. */
	if (code == 0 && old != NULL && old->st_uid != geteuid() &&
	    fchown(draft.fd, old->st_uid, old->st_gid) < 0)
		code = -errno;
	if (code == 0 && fchmod(draft.fd, draft.mode) < 0)
		code = -errno;
	code = file_draft_commit(&draft, code);
	fd_close(&draft.fd);
	return code < 0 ? code : file_sync_directory(path);
}

static int publish_new_key(const char *path, const char *identity)
{
	struct contents *text = allocate(sizeof(*text));
	uint8_t secret[NEW_KEY_BYTES];

	random_fill(secret, sizeof(secret));
	contents_put_key(text, identity, secret, sizeof(secret));
	explicit_bzero(secret, sizeof(secret));

	int code = publish(path, text, NULL);

	contents_free(text);
	return code;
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
	log_info("created key file %s; a client on another host needs its key: "
		 "grep ^" DEFAULT_IDENTITY ": %s | ssh CLIENT 'umask 077; mkdir -p %s; cat > %s'",
		 path->text, path->text, geteuid() == 0 ? "/etc/rdma-nbd" : ".config/rdma-nbd",
		 geteuid() == 0 ? "/etc/" DEFAULT_FILE : ".config/" DEFAULT_FILE);
	return 0;
}

static int unreadable(const char *path, int code, struct error *error)
{
	if (code == -ENOENT)
		return error_set(error, code,
				 "key file %s does not exist; for a client, " KEY_ADVICE
				 ", and for a server, make one with 'rdma-nbd-server keygen'",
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

static int refuse_size(const char *path, struct error *error)
{
	return error_set(error, -EFBIG,
			 "key file %s is larger than %d KiB; check that it is the right file", path,
			 KEY_FILE_BYTES_MAX / 1024);
}

static int read_text(int fd, const char *path, struct contents *text, struct error *error)
{
	int code = check_private_file(fd, path, error);

	while (code == 0 && text->size <= KEY_FILE_BYTES_MAX) {
		ssize_t got = read(fd, text->bytes + text->size, sizeof(text->bytes) - text->size);

		if (got <= 0)
			return got < 0 ? unreadable(path, -errno, error) : 0;
		text->size += (size_t)got;
	}
	return code < 0 ? code : refuse_size(path, error);
}

/* Without O_NONBLOCK, a FIFO would hang here before it could be refused. */
static int open_key_file(const char *path, struct error *error)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);

	return fd >= 0 ? fd : unreadable(path, -errno, error);
}

static int read_keyring(const char *path, struct keyring **keyring, struct error *error)
{
	int fd = open_key_file(path, error);

	if (fd < 0)
		return fd;

	struct contents *text = allocate(sizeof(*text));
	int code = read_text(fd, path, text, error);

	if (code == 0)
		code = keyring_parse(path, text->bytes, text->size, keyring, error);
	contents_free(text);
	fd_close(&fd);
	return code;
}

int keyring_load_for_server(const char *path, bool may_create, struct keyring **keyring,
			    struct error *error)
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

int keyring_load(const char *path, struct keyring **keyring, struct error *error)
{
	int code = keyring_load_for_server(path, false, keyring, error);

	if (code < 0 || keyring_key(*keyring, 0) != NULL)
		return code;
	error_set(error, -EINVAL, "key file %s holds no key; " KEY_ADVICE, keyring_path(*keyring));
	keyring_destroy(*keyring);
	*keyring = NULL;
	return -EINVAL;
}

/* Changing a server's file. */

struct edit {
	struct file_path path; /* with links resolved, so that they stay */
	int directory;         /* locked, since the file itself is replaced */
	struct stat status;
	struct contents *old, *new;
	struct keyring *keyring;
};

static int edit_begin(struct edit *edit, const char *path, struct error *error)
{
	*edit = (struct edit){.directory = -1,
			      .old = allocate(sizeof(struct contents)),
			      .new = allocate(sizeof(struct contents))};
	if (realpath(path, edit->path.text) == NULL)
		return unreadable(path, -errno, error);

	struct file_path copy = edit->path;

	edit->directory = open(dirname(copy.text), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (edit->directory < 0 || flock(edit->directory, LOCK_EX) < 0 ||
	    stat(edit->path.text, &edit->status) < 0)
		return unreadable(path, -errno, error);

	int fd = open_key_file(path, error);
	int code = fd < 0 ? fd : read_text(fd, path, edit->old, error);

	fd_close(&fd);
	return code < 0 ? code
			: keyring_parse(path, edit->old->bytes, edit->old->size, &edit->keyring,
					error);
}

/* It never saves what the server would then refuse. */
static int edit_save(struct edit *edit, struct error *error)
{
	const char *path = edit->path.text;
	struct keyring *check = NULL;
	int code = edit->new->size > KEY_FILE_BYTES_MAX
			   ? refuse_size(path, error)
			   : keyring_parse(path, edit->new->bytes, edit->new->size, &check, error);

	keyring_destroy(check);
	if (code < 0)
		return code;
	code = publish(path, edit->new, &edit->status);
	if (code < 0)
		return error_set(error, code,
				 "cannot replace key file %s: %s; run as a user who may write to "
				 "its directory",
				 path, strerror(-code));
	return 0;
}

static void edit_end(struct edit *edit)
{
	keyring_destroy(edit->keyring);
	contents_free(edit->old);
	contents_free(edit->new);
	fd_close(&edit->directory);
}

int key_file_add(const char *path, const struct key *key, struct error *error)
{
	struct edit edit;
	int code = edit_begin(&edit, path, error);

	if (code == 0 && !keyring_has_key(edit.keyring, key)) {
		contents_put(edit.new, edit.old->bytes, edit.old->size);
		if (edit.old->size > 0 && edit.old->bytes[edit.old->size - 1] != '\n')
			contents_put(edit.new, "\n", 1);
		contents_put_key(edit.new, key->identity, key->secret, key->secret_size);
		code = edit_save(&edit, error);
	}
	edit_end(&edit);
	return code;
}

/* The comment that is left tells a repeated command from a mistyped one. */
static int revoke_keys(struct edit *edit, const char *identity, const char *fingerprint,
		       struct error *error)
{
	char comment[IDENTITY_BYTES + 64];
	const struct key *key;
	size_t done = 0;

	for (unsigned i = 0;
	     (key = keyring_find(edit->keyring, identity, strlen(identity), i)) != NULL; i++) {
		if (fingerprint != NULL && strcasecmp(fingerprint, key->fingerprint) != 0)
			continue;
		text_format(comment, sizeof(comment), REVOKED_FORMAT, identity, key->fingerprint);
		contents_put(edit->new, edit->old->bytes + done, key->line_start - done);
		contents_put(edit->new, comment, strlen(comment));
		done = key->line_end;
	}
	contents_put(edit->new, edit->old->bytes + done, edit->old->size - done);
	if (done > 0)
		return edit_save(edit, error);
	text_format(comment, sizeof(comment), REVOKED_FORMAT, identity, fingerprint ?: "");
	if (strstr(edit->old->bytes, comment) != NULL)
		return 0;
	return error_set(error, -ENOENT,
			 "key file %.250s has no such key of '%.128s'; 'rdma-nbd-server keys' "
			 "lists its keys",
			 edit->path.text, identity);
}

int key_file_revoke(const char *path, const char *identity, const char *fingerprint,
		    struct error *error)
{
	struct edit edit;
	int code = edit_begin(&edit, path, error);

	if (code == 0)
		code = revoke_keys(&edit, identity, fingerprint, error);
	edit_end(&edit);
	return code;
}
