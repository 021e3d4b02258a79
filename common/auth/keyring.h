/* Key files: lines of identity:hexkey. A server accepts every line; a client uses the first. */
#pragma once

#include <openssl/types.h>

#include "common/base/error.h"

/* For a client. A server's own file may hold other clients' keys, so it is never to be copied. */
#define KEY_ADVICE "get a key file of your own from 'rdma-nbd-server add-key' on the server"

enum {
	IDENTITY_BYTES = 129, /* with the terminator */
	KEY_BYTES_MIN = 16,
	KEY_BYTES_MAX = 256,
	KEYRING_KEYS_MAX = 1024,
	IDENTITY_KEYS_MAX = 4, /* a handshake may have to try each */
	KEY_FILE_BYTES_MAX = 256 * 1024,
};

struct key {
	char identity[IDENTITY_BYTES];
	char fingerprint[17]; /* a hash of the secret, safe to show */
	uint8_t secret[KEY_BYTES_MAX];
	size_t secret_size;
	size_t line_start, line_end; /* in the file */
};

struct keyring;

/* For a client, so a file with no key is refused. A NULL path means the default file. */
int keyring_load(const char *path, struct keyring **keyring, struct error *error);
/* A server's last key may have been revoked. `may_create` creates a missing default file. */
int keyring_load_for_server(const char *path, bool may_create, struct keyring **keyring,
			    struct error *error);
/* Reads the contents of the file at `path`. An error never quotes them. */
int keyring_parse(const char *path, const char *text, size_t size, struct keyring **keyring,
		  struct error *error);
/* Takes another reference, from any thread. */
struct keyring *keyring_share(const struct keyring *keyring);
/* Drops one reference; each handshake holds its own. Accepts NULL. */
void keyring_destroy(struct keyring *keyring);

/*
 * The TLS context that this keyring's handshakes share, since one is slow to make. The first use
 * calls `create`. NULL if that fails. From any thread.
 */
SSL_CTX *keyring_tls_context(const struct keyring *keyring, SSL_CTX *(*create)(void));

/* The key file's absolute path. */
const char *keyring_path(const struct keyring *keyring);
bool keyring_has_identity(const struct keyring *keyring, const char *identity);
bool keyring_has_key(const struct keyring *keyring, const struct key *key);
/* In the file's order; NULL past the last. */
const struct key *keyring_key(const struct keyring *keyring, unsigned index);
/* The same, among the keys of one identity. */
const struct key *keyring_find(const struct keyring *keyring, const char *identity, size_t size,
			       unsigned index);
/* The most keys that any one identity has. */
unsigned keyring_most_keys(const struct keyring *keyring);

/* Whether a key file can hold this identity. */
int identity_check(const char *identity, size_t size, struct error *error);

/* Makes a private file with one new key, whole or not at all. Fails with -EEXIST if it is there. */
int key_file_create(const char *path, const char *identity, struct error *error);
/* Adds the key to a server's file, unless it is there. Like the next, it is all or nothing. */
int key_file_add(const char *path, const struct key *key, struct error *error);
/* Turns the lines of the identity's keys into comments; with a fingerprint, only that key's. */
int key_file_revoke(const char *path, const char *identity, const char *fingerprint,
		    struct error *error);
