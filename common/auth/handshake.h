/* Mutual authentication: TLS 1.3 with an external pre-shared key, carried by the caller. */
#pragma once

#include "common/auth/cipher.h"
#include "common/auth/keyring.h"

enum {
	HANDSHAKE_FLIGHT_BYTES = 2048
};

enum handshake_role {
	HANDSHAKE_CLIENT,
	HANDSHAKE_SERVER,
};

struct handshake_flight {
	uint8_t bytes[HANDSHAKE_FLIGHT_BYTES];
	size_t size;
};

struct handshake;

int handshake_create(const struct keyring *keyring, enum handshake_role role,
		     struct handshake **handshake, struct error *error);
/* Accepts NULL. */
void handshake_destroy(struct handshake *handshake);

/*
 * Reads the peer's TLS messages (none in the client's first step) and writes ours to `output`. Send
 * the output unless it is empty, even after a failure. Fails with -EACCES, naming our key file.
 */
int handshake_step(struct handshake *handshake, const void *input, size_t input_size,
		   struct handshake_flight *output, struct error *error);
bool handshake_is_done(const struct handshake *handshake);

/* The rest is for a handshake that is done. */

const struct key *handshake_key(const struct handshake *handshake);
/* Derives a stream's keys with the TLS exporter. Our `send` key is the peer's `receive` key. */
int handshake_derive(struct handshake *handshake, uint32_t stream, struct cipher_keys *keys,
		     struct error *error);
