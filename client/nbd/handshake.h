/* The fixed newstyle handshake, on plain bytes: it does no I/O. */
#pragma once

#include "client/nbd/protocol.h"
#include "client/session/volume.h"

enum nbd_handshake_state {
	NBD_HANDSHAKE_AWAITS_FLAGS,
	NBD_HANDSHAKE_AWAITS_OPTION,
	NBD_HANDSHAKE_AWAITS_OPTION_DATA,
	NBD_HANDSHAKE_AGREED, /* requests follow the reply */
	NBD_HANDSHAKE_ENDED,  /* close after the reply */
};

struct nbd_handshake {
	enum nbd_handshake_state state;
	const struct volume *volume;
	bool is_full; /* set by the caller: there is no room for another connection */
	struct nbd_negotiated negotiated;
	const char *failure; /* why it ended, unless the peer asked for that */

	/* The caller sends this, and sets reply_bytes to 0, before it feeds more input. */
	uint8_t reply[1024];
	size_t reply_bytes;

	bool omits_zeroes;
	uint32_t option;
	size_t message_bytes, received_bytes;
	uint8_t message[4 * NBD_MAX_STRING]; /* a longer message is truncated */
};

/* Leaves the greeting in `reply`. */
void nbd_handshake_start(struct nbd_handshake *handshake, const struct volume *volume);

/* How many bytes complete the next message; 0 once the handshake is over. */
size_t nbd_handshake_wanted(const struct nbd_handshake *handshake);

/* Takes at least 1 byte, and at most nbd_handshake_wanted(). */
void nbd_handshake_feed(struct nbd_handshake *handshake, const void *bytes, size_t size);

/* The transmission flags that describe the volume. */
uint16_t nbd_transmission_flags(const struct volume *volume,
				const struct nbd_negotiated *negotiated);
