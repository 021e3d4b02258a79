/*
 * Divides a queue's registered memory among its connections, first come, first served. While
 * somebody waits, reclaim() is called now and then, to take back what stalled peers hold.
 */
#pragma once

#include "client/lib/volume.h"
#include "common/base/arena.h"

/* A run of the pool, with the disk operation that uses it. One with no data takes a page. */
struct nbd_buf {
	struct disk_op op;
	uint32_t size;
	struct nbd_conn *conn;
	struct nbd_request *request;
};

/* A place in the line for space. */
struct nbd_waiter {
	struct list node;
	struct task *retry; /* deferred when the claim's turn may have come */
};

struct nbd_pool {
	const struct volume_queue *queue;
	void (*reclaim)(struct nbd_pool *pool);
	unsigned user_count; /* kept by the owner */
	struct arena arena;
	struct nbd_buf *bufs; /* one for each page on which a run may start */
	struct list waiters;
	unsigned waiter_count, peak_waiter_count; /* the latter since the line was last empty */
	struct timer reclaim_timer;
};

void nbd_pool_init(struct nbd_pool *pool, const struct volume_queue *queue,
		   void (*reclaim)(struct nbd_pool *pool));
void nbd_pool_destroy(struct nbd_pool *pool);

/* NULL means that the claim is in line: try again when woken, or withdraw it. */
struct nbd_buf *nbd_pool_take(struct nbd_pool *pool, struct nbd_waiter *waiter, uint32_t size);
void nbd_pool_cancel_wait(struct nbd_pool *pool, struct nbd_waiter *waiter);
void nbd_pool_give_back(struct nbd_pool *pool, struct nbd_buf *buf);

/* The size of the pieces in which a large payload moves. */
uint32_t nbd_pool_buf_bytes(const struct nbd_pool *pool);
/* The largest read that is gathered whole. */
uint32_t nbd_pool_gather_bytes(const struct nbd_pool *pool);
/* How much one connection's reads may hold. All shares together leave room for writes. */
size_t nbd_pool_read_share(const struct nbd_pool *pool);
