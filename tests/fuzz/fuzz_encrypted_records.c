/* The records of an encrypted link, from a peer that holds the key. Input: chunks of plaintext. */
#include <stdlib.h>

#include "common/link/encrypted.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/puppet.h"

enum {
	INBOUND_BYTES = 4096
};

static void received(void *context, void *message, size_t size)
{
	assert(size > 0 && (uintptr_t)message % 8 == 0);
	((volatile uint8_t *)message)[size - 1] = 0;
}

static void broken(void *context, int code, const struct error *error)
{
	assert(code == -EPROTO);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const struct link_user user = {.received = received, .broken = broken};
	static const struct cipher_keys keys;
	struct input input = {data, size};
	void *inbound = allocate(INBOUND_BYTES);
	struct puppet puppet;
	struct link *link = &puppet.link;
	struct cipher *cipher;
	struct error error;

	puppet_init(&puppet);
	if (link_accept(link, &(struct link_setup){.queue_params = {4096, 2, 4}}, &error) < 0 ||
	    link_encrypt(&link, &keys, inbound, INBOUND_BYTES, &error) < 0 ||
	    cipher_create(&keys, &cipher, &error) < 0)
		abort();
	link_start(link, fuzz_loop(), &user, NULL);
	while (input.size > 0) {
		struct input plain = input_chunk(&input);
		uint8_t *encrypted = allocate(plain.size + CIPHER_TAG_BYTES);

		cipher_encrypt(cipher, plain.data, plain.size, encrypted, &error);
		puppet_deliver(&puppet, (struct input){encrypted, plain.size + CIPHER_TAG_BYTES});
		free(encrypted);
	}
	link_stop(link);
	link_destroy(link, NULL);
	cipher_destroy(cipher);
	free(inbound);
	return 0;
}
