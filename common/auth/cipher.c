#include "common/auth/cipher.h"

#include <limits.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

/* 16 TiB for one key. Below that, the chance of telling GCM's output from noise is under 2^-48. */
#define KEY_BLOCKS_MAX ((uint64_t)1 << 40)

enum {
	NONCE_BYTES = 12
};

/* The context keeps the expanded key, so that a message costs only a new nonce. */
struct direction {
	EVP_CIPHER_CTX *context;
	uint8_t salt[NONCE_BYTES];
	uint64_t message_count;
	uint64_t block_count;
	bool has_failed; /* never cleared */
};

struct cipher {
	struct direction send, receive;
};

static bool direction_init(struct direction *direction, const struct cipher_key *key,
			   bool is_sending)
{
	static_assert(sizeof(key->salt) == NONCE_BYTES, "the salt covers the nonce");
	memcpy(direction->salt, key->salt, NONCE_BYTES);
	direction->context = EVP_CIPHER_CTX_new();
	return direction->context != NULL &&
	       EVP_CipherInit_ex(direction->context, EVP_aes_256_gcm(), NULL, key->key, NULL,
				 is_sending) == 1;
}

static void direction_expect(struct direction *direction, bool has_worked)
{
	if (!has_worked)
		direction->has_failed = true;
}

static void direction_begin(struct direction *direction)
{
	uint64_t count = direction->message_count++;
	uint8_t nonce[NONCE_BYTES];

	memcpy(nonce, direction->salt, NONCE_BYTES);
	for (size_t i = 0; i < sizeof(count); i++)
		nonce[NONCE_BYTES - 1 - i] ^= (uint8_t)(count >> (8 * i));
	direction->block_count++; /* the tag uses one block */
	direction_expect(direction,
			 EVP_CipherInit_ex(direction->context, NULL, NULL, NULL, nonce, -1) == 1);
}

static void direction_apply(struct direction *direction, const void *from, size_t size, void *to)
{
	int done;

	assert(size <= INT_MAX);
	if (size == 0 || direction->has_failed)
		return;
	direction->block_count += round_up(size, CIPHER_BLOCK_BYTES) / CIPHER_BLOCK_BYTES;
	direction_expect(direction,
			 EVP_CipherUpdate(direction->context, to, &done, from, (int)size) == 1);
}

static void direction_finish(struct direction *direction)
{
	uint8_t nothing[CIPHER_BLOCK_BYTES];
	int done;

	direction_expect(direction, EVP_CipherFinal_ex(direction->context, nothing, &done) == 1);
}

static void direction_pass_tag(struct direction *direction, int command, uint8_t *tag)
{
	direction_expect(direction, EVP_CIPHER_CTX_ctrl(direction->context, command,
							CIPHER_TAG_BYTES, tag) == 1);
}

static int library_failed(struct error *error)
{
	ERR_clear_error();
	return error_set(error, -EIO,
			 "OpenSSL cannot run AES-256-GCM; check the providers in openssl.cnf");
}

int cipher_create(const struct cipher_keys *keys, struct cipher **cipher, struct error *error)
{
	struct cipher *created = allocate(sizeof(*created));

	if (!direction_init(&created->send, &keys->send, true) ||
	    !direction_init(&created->receive, &keys->receive, false)) {
		cipher_destroy(created);
		return library_failed(error);
	}
	*cipher = created;
	return 0;
}

void cipher_destroy(struct cipher *cipher)
{
	if (cipher == NULL)
		return;
	EVP_CIPHER_CTX_free(cipher->send.context);
	EVP_CIPHER_CTX_free(cipher->receive.context);
	explicit_bzero(cipher, sizeof(*cipher));
	free(cipher);
}

void cipher_encrypt_begin(struct cipher *cipher)
{
	direction_begin(&cipher->send);
}

void cipher_encrypt_update(struct cipher *cipher, const void *plain, size_t size, void *encrypted)
{
	direction_apply(&cipher->send, plain, size, encrypted);
}

int cipher_encrypt_end(struct cipher *cipher, uint8_t tag[CIPHER_TAG_BYTES], struct error *error)
{
	struct direction *send = &cipher->send;

	if (send->block_count > KEY_BLOCKS_MAX)
		return error_set(error, -EKEYEXPIRED,
				 "the connection's key has encrypted as much as one key safely "
				 "can; reconnecting gives a new one");
	direction_finish(send);
	direction_pass_tag(send, EVP_CTRL_AEAD_GET_TAG, tag);
	return send->has_failed ? library_failed(error) : 0;
}

int cipher_encrypt(struct cipher *cipher, const void *plain, size_t size, void *encrypted,
		   struct error *error)
{
	cipher_encrypt_begin(cipher);
	cipher_encrypt_update(cipher, plain, size, encrypted);
	return cipher_encrypt_end(cipher, (uint8_t *)encrypted + size, error);
}

int cipher_decrypt(struct cipher *cipher, void *message, size_t *size, struct error *error)
{
	struct direction *receive = &cipher->receive;

	direction_expect(receive, *size >= CIPHER_TAG_BYTES);
	if (!receive->has_failed) {
		*size -= CIPHER_TAG_BYTES;
		direction_begin(receive);
		direction_apply(receive, message, *size, message);
		direction_pass_tag(receive, EVP_CTRL_AEAD_SET_TAG, (uint8_t *)message + *size);
		direction_finish(receive);
	}
	if (!receive->has_failed)
		return 0;
	ERR_clear_error();
	return error_set(error, -EBADMSG,
			 "a message was damaged, forged or replayed on its way, and was not used; "
			 "if this recurs, check the network between the hosts");
}
