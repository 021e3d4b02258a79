/* AES-256-GCM for an ordered stream. Each nonce is the message's number, so a replay fails. */
#pragma once

#include "common/base/error.h"

enum {
	CIPHER_BLOCK_BYTES = 16,
	CIPHER_TAG_BYTES = 16,
};

struct cipher_key {
	uint8_t key[32];
	uint8_t salt[12];
};

struct cipher_keys {
	struct cipher_key send, receive;
};

struct cipher;

int cipher_create(const struct cipher_keys *keys, struct cipher **cipher, struct error *error);
void cipher_destroy(struct cipher *cipher);

/*
 * Writes size + CIPHER_TAG_BYTES at `encrypted`, which may be `plain`. Fails with -EKEYEXPIRED at
 * the key's limit: reconnect.
 */
int cipher_encrypt(struct cipher *cipher, const void *plain, size_t size, void *encrypted,
		   struct error *error);

/*
 * The same for a message gathered from pieces. Each piece is encrypted to `encrypted` at once, and
 * a failure is reported at the end. Pieces are fastest in multiples of CIPHER_BLOCK_BYTES.
 */
void cipher_encrypt_begin(struct cipher *cipher);
void cipher_encrypt_update(struct cipher *cipher, const void *plain, size_t size, void *encrypted);
int cipher_encrypt_end(struct cipher *cipher, uint8_t tag[CIPHER_TAG_BYTES], struct error *error);

/* In place, and subtracts the tag from *size. After an -EBADMSG, every later call fails too. */
int cipher_decrypt(struct cipher *cipher, void *message, size_t *size, struct error *error);
