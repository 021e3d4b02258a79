/* A link that encrypts: it wraps another, and sends messages and writes as encrypted messages. */
#pragma once

#include "common/auth/cipher.h"
#include "common/link/link.h"

/*
 * Replaces *link, which is connected or accepted but not started, with a wrapper that owns it. On
 * failure *link is unchanged.
 *
 * No memory need be registered: keys and regions are ignored. Once verified, the peer's writes
 * land in `inbound`, whose address is 0, or if that is NULL where the user's locate() says. Each
 * of our own takes one of link_room() until its data has been read. The peer has no memory to
 * read, so a read breaks the link, and a write takes no `notify`.
 */
int link_encrypt(struct link **link, const struct cipher_keys *keys, void *inbound,
		 size_t inbound_size, struct error *error);
