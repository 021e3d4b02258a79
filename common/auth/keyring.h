/* Key files: lines of identity:hexkey. A server accepts every line; a client uses the first. */
#pragma once

#include "common/base/error.h"

enum {
	IDENTITY_BYTES = 129 /* with the terminator */
};

struct keyring;

/* A NULL path means the default file, which `may_create` creates if missing, with a notice. */
int keyring_load(const char *path, bool may_create, struct keyring **keyring, struct error *error);
/* Handshakes that are under way keep what they need. Takes NULL. */
void keyring_destroy(struct keyring *keyring);

/* Absolute. */
const char *keyring_path(const struct keyring *keyring);
bool keyring_has_identity(const struct keyring *keyring, const char *identity);
