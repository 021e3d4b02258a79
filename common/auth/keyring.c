/* The text of a key file, and the keys in it. */
#include "common/auth/keyring.h"

#include <ctype.h>
#include <limits.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <openssl/ssl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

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
