#include "client/nbd/pool.h"

#include <stdlib.h>

#define RECLAIM_INTERVAL (250 * MILLISECOND)
#define LINE_TIME (500 * MILLISECOND)
#define PIECE_BYTES_MIN (64 * KIB)
#define PIECE_BYTES_MAX (2 * MIB)
#define KERNEL_REQUEST_BYTES (4 * MIB) /* by default; older kernels stop at 1280 KiB */

/* Each in the line may be a stalled peer that takes its turn and sits on it, so a long line
 * hurries. */
static uint64_t reclaim_interval(const struct nbd_pool *pool)
{
	return min_u64(RECLAIM_INTERVAL, LINE_TIME / pool->longest_line);
}

static void on_reclaim_timer(struct timer *timer)
{
	struct nbd_pool *pool = container_of(timer, struct nbd_pool, reclaim_timer);

	if (list_is_empty(&pool->claims))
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
	pool->pieces = allocate(pool->arena.page_count * sizeof(*pool->pieces));
	list_init(&pool->claims);
}

void nbd_pool_destroy(struct nbd_pool *pool)
{
	timer_stop(&pool->reclaim_timer);
	arena_destroy(&pool->arena);
	free(pool->pieces);
}

static void wake_first(struct nbd_pool *pool)
{
	struct nbd_claim *first = list_first(&pool->claims, struct nbd_claim, node);

	if (first != NULL)
		loop_defer(pool->queue->loop, first->retry);
}

void nbd_pool_withdraw(struct nbd_pool *pool, struct nbd_claim *claim)
{
	if (!list_is_linked(&claim->node))
		return;
	list_remove(&claim->node);
	if (--pool->claim_count == 0)
		pool->longest_line = 0;
	wake_first(pool);
}

static void join_line(struct nbd_pool *pool, struct nbd_claim *claim)
{
	struct timer *timer = &pool->reclaim_timer;
	struct loop *loop = pool->queue->loop;

	list_append(&pool->claims, &claim->node);
	if (++pool->claim_count > pool->longest_line)
		pool->longest_line = pool->claim_count;
	if (!timer_is_running(timer) || timer->deadline > loop_now(loop) + reclaim_interval(pool))
		timer_start(timer, loop, reclaim_interval(pool));
}

struct nbd_piece *nbd_pool_take(struct nbd_pool *pool, struct nbd_claim *claim, uint32_t size)
{
	struct nbd_claim *first = list_first(&pool->claims, struct nbd_claim, node);
	size_t offset;

	if ((first != NULL && first != claim) || !arena_take(&pool->arena, size, &offset)) {
		if (!list_is_linked(&claim->node))
			join_line(pool, claim);
		return NULL;
	}
	nbd_pool_withdraw(pool, claim);

	struct nbd_piece *piece = &pool->pieces[offset / ARENA_PAGE_BYTES];

	piece->op.data = pool->queue->pool + offset;
	piece->size = (uint32_t)round_up(size, ARENA_PAGE_BYTES);
	return piece;
}

void nbd_pool_give_back(struct nbd_pool *pool, struct nbd_piece *piece)
{
	arena_give_back(&pool->arena, (size_t)(piece - pool->pieces) * ARENA_PAGE_BYTES,
			piece->size);
	wake_first(pool);
}

uint32_t nbd_pool_piece_bytes(const struct nbd_pool *pool)
{
	uint64_t part = min_u64(pool->queue->pool_bytes / 4, nbd_pool_read_share(pool));

	return (uint32_t)max_u64(round_down(min_u64(part, PIECE_BYTES_MAX), PIECE_BYTES_MIN),
				 PIECE_BYTES_MIN);
}

uint32_t nbd_pool_gather_bytes(const struct nbd_pool *pool)
{
	return (uint32_t)min_u64(pool->arena.page_count * ARENA_PAGE_BYTES, KERNEL_REQUEST_BYTES);
}

size_t nbd_pool_read_share(const struct nbd_pool *pool)
{
	return pool->queue->pool_bytes / 4 * 3 / pool->user_count;
}
