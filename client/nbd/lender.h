/*
 * Sends read data without a copy: the socket gets the pool's own pages, by vmsplice() and splice().
 * The peer then reads them from the pool, so a lent buffer goes back only when the socket has let
 * go of it, which may be after its connection has ended.
 *
 * Only for the kernel's NBD driver, which copies all that it reads. Another peer could splice the
 * pages on, and they would change while it still held them.
 */
#pragma once

#include <sys/uio.h>

#include "client/nbd/pool.h"

struct nbd_lender;

/* NULL if there are no descriptors for it. All calls are made on the pool's loop. */
struct nbd_lender *nbd_lender_create(struct nbd_pool *pool, int fd);
/* It frees itself once its buffers are back. */
void nbd_lender_release(struct nbd_lender *lender);
/* Just before the pool is destroyed: frees the released lenders that still wait for buffers. */
void nbd_lenders_abandon(struct nbd_pool *pool);

/* Whether to lend `size` bytes of this buffer, rather than copy them. */
bool nbd_lender_wants(const struct nbd_lender *lender, const struct nbd_buf *buf, size_t size);
/*
 * Returns how much of `part` the socket has taken. After any failure the lender wants nothing more,
 * so the caller copies the rest, and finds out that way if the socket has ended.
 */
size_t nbd_lender_send(struct nbd_lender *lender, const struct iovec *part, bool *is_full);
/* Counts bytes that the socket has taken, lent or not. */
void nbd_lender_note_sent(struct nbd_lender *lender, size_t size);
/* Takes over a buffer of which any part has been lent, in place of nbd_pool_give_back(). */
void nbd_lender_keep(struct nbd_lender *lender, struct nbd_buf *buf);
/* Gives the pool the buffers that the peer has read. A timer does that too, but later. */
void nbd_lender_collect(struct nbd_lender *lender);
