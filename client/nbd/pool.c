#include "client/nbd/pool.h"

#include <stdlib.h>

#define RECLAIM_INTERVAL (250 * MILLISECOND)
#define WAIT_TIME_GOAL (500 * MILLISECOND)
#define BUF_BYTES_MIN (64 * KIB)
#define BUF_BYTES_MAX (2 * MIB)
#define KERNEL_REQUEST_BYTES (4 * MIB) /* by default; older kernels stop at 1280 KiB */

/*
 * Each waiter may be a stalled peer, which holds its space for an interval or two. The more there
 * are, the shorter the interval, so that the last one's wait stays near WAIT_TIME_GOAL.
 */
static uint64_t reclaim_interval(const struct nbd_pool *pool)
{
	return min_u64(RECLAIM_INTERVAL, WAIT_TIME_GOAL / pool->peak_waiter_count);
}

static void on_reclaim_timer(struct timer *timer)
{
	struct nbd_pool *pool = container_of(timer, struct nbd_pool, reclaim_timer);

	if (list_is_empty(&pool->waiters))
		return;
	timer_start(timer, pool->queue->loop, reclaim_interval(pool));
	pool->reclaim(pool);
}

void nbd_pool_init(struct nbd_pool *pool, const struct volume_queue *queue,
		   void (*reclaim)(struct nbd_pool *pool))
{
	assert(queue->pool_bytes >= VOLUME_POOL_BYTES_MIN);
	*pool = (struct nbd_pool){
		.queue = queue,
		.reclaim = reclaim,
		.reclaim_timer.expired = on_reclaim_timer,
	};
	arena_init(&pool->arena, queue->pool_bytes);
	pool->bufs = allocate(pool->arena.page_count * sizeof(*pool->bufs));
	list_init(&pool->waiters);
	list_init(&pool->lenders);
}

void nbd_pool_destroy(struct nbd_pool *pool)
{
	timer_stop(&pool->reclaim_timer);
	arena_destroy(&pool->arena);
	free(pool->bufs);
}

static void wake_first(struct nbd_pool *pool)
{
	struct nbd_waiter *first = list_first(&pool->waiters, struct nbd_waiter, node);

	if (first != NULL)
		loop_defer(pool->queue->loop, first->retry);
}

void nbd_pool_cancel_wait(struct nbd_pool *pool, struct nbd_waiter *waiter)
{
	if (!list_is_linked(&waiter->node))
		return;
	list_remove(&waiter->node);
	if (--pool->waiter_count == 0)
		pool->peak_waiter_count = 0;
	wake_first(pool);
}

static void add_waiter(struct nbd_pool *pool, struct nbd_waiter *waiter)
{
	struct timer *timer = &pool->reclaim_timer;
	struct loop *loop = pool->queue->loop;

	list_append(&pool->waiters, &waiter->node);
	if (++pool->waiter_count > pool->peak_waiter_count)
		pool->peak_waiter_count = pool->waiter_count;
	if (!timer_is_running(timer) || timer->deadline > loop_now(loop) + reclaim_interval(pool))
		timer_start(timer, loop, reclaim_interval(pool));
}

struct nbd_buf *nbd_pool_take(struct nbd_pool *pool, struct nbd_waiter *waiter, uint32_t size)
{
	struct nbd_waiter *first = list_first(&pool->waiters, struct nbd_waiter, node);
	size_t offset;

	if ((first != NULL && first != waiter) || !arena_take(&pool->arena, size, &offset)) {
		if (!list_is_linked(&waiter->node))
			add_waiter(pool, waiter);
		return NULL;
	}
	nbd_pool_cancel_wait(pool, waiter);

	struct nbd_buf *buf = &pool->bufs[offset / ARENA_PAGE_BYTES];

	buf->op.data = pool->queue->pool + offset;
	buf->is_lent = false;
	buf->size = (uint32_t)round_up(size, ARENA_PAGE_BYTES);
	return buf;
}

void nbd_pool_give_back(struct nbd_pool *pool, struct nbd_buf *buf)
{
	arena_give_back(&pool->arena, (size_t)(buf - pool->bufs) * ARENA_PAGE_BYTES, buf->size);
	wake_first(pool);
}

uint32_t nbd_pool_buf_bytes(const struct nbd_pool *pool)
{
	uint64_t part = min_u64(pool->queue->pool_bytes / 4, nbd_pool_read_share(pool));

	return (uint32_t)max_u64(round_down(min_u64(part, BUF_BYTES_MAX), BUF_BYTES_MIN),
				 BUF_BYTES_MIN);
}

uint32_t nbd_pool_whole_read_bytes(const struct nbd_pool *pool)
{
	return (uint32_t)min_u64(pool->arena.page_count * ARENA_PAGE_BYTES, KERNEL_REQUEST_BYTES);
}

bool nbd_pool_can_spare(const struct nbd_pool *pool, const struct nbd_buf *buf)
{
	size_t end = (size_t)(buf - pool->bufs) * ARENA_PAGE_BYTES + buf->size;

	return end + nbd_pool_whole_read_bytes(pool) <= pool->arena.page_count * ARENA_PAGE_BYTES;
}

size_t nbd_pool_read_share(const struct nbd_pool *pool)
{
	return pool->queue->pool_bytes / 4 * 3 / pool->conn_count;
}
