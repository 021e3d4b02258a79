/*
 * Divides a queue's registered memory among its connections, first come, first served. While any
 * of them waits for space, reclaim() is called periodically to take back what stalled peers hold.
 */
#pragma once

#include "client/session/volume.h"
#include "common/base/arena.h"

/* Whole pages of the pool, and the disk operation that uses them. Even a flush takes one page. */
struct nbd_buf {
	struct disk_op op;
	uint32_t size;
	void *owner; /* the input or output that submitted `op` */
	struct nbd_request *request;
	/* See lender.h. */
	bool is_lent;
	struct list loan_node;
	uint64_t loan_end; /* the place in the socket's stream that the peer must reach */
};

/* A place in the queue of those that wait for space. */
struct nbd_waiter {
	struct list node;
	struct task *retry; /* deferred when there may be space for this waiter */
};

struct nbd_pool {
	const struct volume_queue *queue;
	void (*reclaim)(struct nbd_pool *pool);
	unsigned conn_count; /* that share the pool; the owner keeps it up to date */
	struct arena arena;
	struct nbd_buf *bufs; /* indexed by their first page */
	struct list waiters;
	unsigned waiter_count;
	unsigned peak_waiter_count; /* since there last were none */
	struct timer reclaim_timer;
	struct list lenders;
};

void nbd_pool_init(struct nbd_pool *pool, const struct volume_queue *queue,
		   void (*reclaim)(struct nbd_pool *pool));
void nbd_pool_destroy(struct nbd_pool *pool);

/* NULL means that the waiter is queued: try again when it is woken, or cancel the wait. */
struct nbd_buf *nbd_pool_take(struct nbd_pool *pool, struct nbd_waiter *waiter, uint32_t size);
void nbd_pool_cancel_wait(struct nbd_pool *pool, struct nbd_waiter *waiter);
void nbd_pool_give_back(struct nbd_pool *pool, struct nbd_buf *buf);

/* The size of the buffers in which a large payload moves. */
uint32_t nbd_pool_buf_bytes(const struct nbd_pool *pool);
/* The largest read that may be given a single buffer. */
uint32_t nbd_pool_whole_read_bytes(const struct nbd_pool *pool);
/* Whether every request would still find space if this buffer never came back. */
bool nbd_pool_can_spare(const struct nbd_pool *pool, const struct nbd_buf *buf);
/* How much one connection's reads may hold. All shares together leave room for writes. */
size_t nbd_pool_read_share(const struct nbd_pool *pool);
