/* The text of a key file. */
#include <string.h>

#include "common/auth/keyring.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct keyring *keyring;
	struct error error;

	if (keyring_parse("/key", (const char *)data, size, &keyring, &error) < 0) {
		assert(strstr(error.text, "/key") != NULL);
		return 0;
	}

	const struct key *key;

	for (unsigned i = 0; (key = keyring_key(keyring, i)) != NULL; i++) {
		assert(key->secret_size >= KEY_BYTES_MIN && key->secret_size <= KEY_BYTES_MAX);
		assert(key->line_start < key->line_end && key->line_end <= size);
		assert(keyring_has_identity(keyring, key->identity));
	}
	keyring_destroy(keyring);
	return 0;
}
