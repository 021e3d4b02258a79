/* A link that encrypts: it wraps another, and sends messages and writes as encrypted messages. */
#pragma once

#include "common/auth/cipher.h"
#include "common/link/link.h"

/*
 * Replaces *link, which is connected or accepted but not started, with a wrapper that owns it. On
 * failure *link is unchanged. The peer's writes land in `inbound`, whose address is 0, whatever
 * their key, and only once verified. No memory need be registered: a transfer's region is ignored.
 * There is no link_read(), and no `notify`.
 */
int link_encrypt(struct link **link, const struct cipher_keys *keys, void *inbound,
		 size_t inbound_size, struct error *error);
