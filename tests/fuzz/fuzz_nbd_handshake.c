/* The NBD handshake. Input: a byte of settings, then what the NBD client sends. */
#include <stdlib.h>

#include "client/nbd/handshake.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct input input = {data, size};
	uint8_t settings = input_byte(&input);
	struct volume volume = {.name = "disk", .size = GIB, .block_bytes = 4096};
	struct nbd_handshake *handshake = allocate(sizeof(*handshake));
	size_t piece_bytes = 1 + (settings >> 2);

	/* The longest name makes the longest replies. */
	if (settings & BIT(0))
		text_format(volume.name, sizeof(volume.name), "%0*d", EXPORT_NAME_BYTES - 1, 0);
	nbd_handshake_start(handshake, &volume);
	handshake->is_full = settings & BIT(1);
	while (input.size > 0 && nbd_handshake_wanted(handshake) > 0) {
		struct input piece =
			input_take(&input, min_u64(piece_bytes, nbd_handshake_wanted(handshake)));

		handshake->reply_bytes = 0;
		nbd_handshake_feed(handshake, piece.data, piece.size);
		assert(handshake->reply_bytes <= sizeof(handshake->reply));
	}
	assert(!handshake->is_full || handshake->state != NBD_HANDSHAKE_AGREED);
	free(handshake);
	return 0;
}
