#include "common/base/random.h"

#include <openssl/rand.h>
#include <stdlib.h>

#include "common/base/log.h"

void random_fill(void *bytes, size_t size)
{
	while (RAND_bytes(bytes, (int)size) != 1)
		log_fatal_or_pause(
			"OpenSSL has no random numbers; check its configuration and getrandom(2)");
}
