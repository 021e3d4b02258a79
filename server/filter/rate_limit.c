/*
 * Each limit is a token bucket, kept as the time until which its allowance is spent. A request may
 * start when that time has come in all its buckets, and is charged afterwards. So one that is
 * larger than the burst still starts, and later ones wait for it.
 *
 * Each session is a flow with a queue of waiting requests, and a virtual time: how much of the
 * export's allowance it has used. The flow with the least goes next. A request that has waited for
 * the export's buckets begins a round, which ends at its flow's new virtual time. Within the round
 * the other flows may catch up without waiting for those buckets, which go into debt. So a client
 * with one small request at a time is not stuck behind each large request of another.
 *
 * Whichever thread holds the lock releases requests: a worker as it submits one, and the main loop
 * from a timer.
 */
#include "server/filter/rate_limit.h"

#include <pthread.h>
#include <stdlib.h>

/* The timer's shortest period. At a higher rate it releases several requests at once. */
#define TICK (200 * MICROSECOND)

struct bucket {
	uint64_t spent_until;
	uint64_t remainder; /* of the division in the last charge, so that no rounding adds up */
};

struct buckets {
	struct bucket ops, bytes;
};

struct flow {
	struct list node;
	struct id session;
	unsigned disk_count;
	struct buckets buckets;
	uint64_t virtual_time;
	struct list waiting;      /* of disk_op, oldest first */
	struct list backlog_node; /* linked while any is waiting */
};

struct rate_limiter {
	struct filter filter;
	struct loop *main_loop;
	struct timer timer;
	struct task wake;

	pthread_mutex_t lock; /* guards the rest, all flows, and each disk's `released` */
	struct rate_limits limits;
	struct buckets buckets;
	struct list flows, backlog;
	uint64_t now;                    /* the latest of the loops' clocks */
	uint64_t round_start, round_end; /* virtual times */
	uint64_t wake_time; /* when the main loop will next release requests; or FOREVER */
	uint64_t delayed_count;
};

struct limited_disk {
	struct disk disk;
	struct rate_limiter *limiter;
	struct flow *flow;
	struct disk *below;
	struct loop *loop;
	struct list released; /* `deliver` is posted exactly when this becomes non-empty */
	struct task deliver;
	bool is_cancelled;
};

/* A waiting op keeps its disk in its scratch space. */
static struct limited_disk **disk_slot(struct disk_op *op)
{
	return (struct limited_disk **)op->scratch;
}

/* Buckets. */

static uint64_t payload_bytes(const struct disk_op *op)
{
	return disk_op_has_payload(op) ? op->length : 0;
}

/* Returns the cost, as a duration. Allowance from before `oldest` is lost. */
static uint64_t charge_bucket(struct bucket *bucket, uint64_t rate, uint64_t amount,
			      uint64_t oldest)
{
	if (rate == 0)
		return 0;

	uint64_t scaled = amount * SECOND + bucket->remainder;

	bucket->remainder = scaled % rate;
	bucket->spent_until = max_u64(bucket->spent_until, oldest) + scaled / rate;
	return scaled / rate;
}

static uint64_t charge(const struct rate_limiter *limiter, struct buckets *buckets,
		       const struct rate *rate, const struct disk_op *op)
{
	uint64_t oldest = limiter->now - min_u64(limiter->now, limiter->limits.burst);

	return max_u64(charge_bucket(&buckets->ops, rate->iops, 1, oldest),
		       charge_bucket(&buckets->bytes, rate->bytes, payload_bytes(op), oldest));
}

static uint64_t ready_time(const struct buckets *buckets)
{
	return max_u64(buckets->ops.spent_until, buckets->bytes.spent_until);
}

/* A debt that was run up under an old limit must not hold up requests under the new one. */
static void forgive_debt(struct buckets *buckets, uint64_t now)
{
	buckets->ops = (struct bucket){min_u64(buckets->ops.spent_until, now), 0};
	buckets->bytes = (struct bucket){min_u64(buckets->bytes.spent_until, now), 0};
}

/* Scheduling. These need the lock. */

static void lock_at(struct rate_limiter *limiter, const struct loop *loop)
{
	pthread_mutex_lock(&limiter->lock);
	limiter->now = max_u64(limiter->now, loop_now(loop));
}

static void release(struct disk_op *op)
{
	struct limited_disk *disk = *disk_slot(op);

	list_remove(&op->node);
	if (list_is_empty(&disk->flow->waiting))
		list_remove(&disk->flow->backlog_node);
	if (list_is_empty(&disk->released))
		loop_post(disk->loop, &disk->deliver);
	list_append(&disk->released, &op->node);
}

static bool is_catching_up(const struct rate_limiter *limiter, const struct flow *flow)
{
	return flow->virtual_time < limiter->round_end;
}

static uint64_t flow_ready_time(const struct rate_limiter *limiter, const struct flow *flow)
{
	return max_u64(ready_time(&flow->buckets),
		       is_catching_up(limiter, flow) ? 0 : ready_time(&limiter->buckets));
}

static void charge_all(struct rate_limiter *limiter, struct flow *flow, const struct disk_op *op)
{
	bool begins_round = !is_catching_up(limiter, flow);
	uint64_t cost = charge(limiter, &limiter->buckets, &limiter->limits.export, op);

	charge(limiter, &flow->buckets, &limiter->limits.client, op);
	/* A flow has no claim on earlier rounds, in which it was idle or at its own limit. */
	flow->virtual_time = max_u64(flow->virtual_time, limiter->round_start) + cost;
	if (begins_round) {
		limiter->round_start = limiter->round_end;
		limiter->round_end = flow->virtual_time;
	}
}

/* Returns NULL if no flow may go now, and then sets `next_time` to when one may. */
static struct flow *choose_flow(const struct rate_limiter *limiter, uint64_t *next_time)
{
	struct flow *best = NULL;

	*next_time = FOREVER;
	list_for_each(flow, &limiter->backlog, struct flow, backlog_node) {
		uint64_t ready = flow_ready_time(limiter, flow);

		if (ready > limiter->now)
			*next_time = min_u64(*next_time, ready);
		else if (best == NULL || flow->virtual_time < best->virtual_time)
			best = flow;
	}
	return best;
}

/* Releases all that the limits allow. Returns when the next request is due, or FOREVER. */
static uint64_t release_due(struct rate_limiter *limiter)
{
	uint64_t next_time;

	for (struct flow *flow; (flow = choose_flow(limiter, &next_time)) != NULL;) {
		struct disk_op *op = list_first(&flow->waiting, struct disk_op, node);

		charge_all(limiter, flow, op);
		release(op);
	}
	return next_time;
}

/* On the main loop. */

static void run_on_main_loop(struct rate_limiter *limiter)
{
	lock_at(limiter, limiter->main_loop);

	uint64_t wake_time = limiter->wake_time = release_due(limiter);

	pthread_mutex_unlock(&limiter->lock);
	timer_stop(&limiter->timer);
	if (wake_time != FOREVER)
		timer_start(&limiter->timer, limiter->main_loop,
			    max_u64(wake_time - loop_now(limiter->main_loop), TICK));
}

static void on_timer(struct timer *timer)
{
	run_on_main_loop(container_of(timer, struct rate_limiter, timer));
}

static void on_wake(struct task *task)
{
	run_on_main_loop(container_of(task, struct rate_limiter, wake));
}

void rate_limiter_set(struct rate_limiter *limiter, const struct rate_limits *limits)
{
	lock_at(limiter, limiter->main_loop);
	limiter->limits = *limits;
	forgive_debt(&limiter->buckets, limiter->now);
	list_for_each(flow, &limiter->flows, struct flow, node) {
		forgive_debt(&flow->buckets, limiter->now);
		flow->virtual_time = limiter->round_end;
	}
	pthread_mutex_unlock(&limiter->lock);
	run_on_main_loop(limiter);
}

uint64_t rate_limiter_delayed_count(struct rate_limiter *limiter)
{
	pthread_mutex_lock(&limiter->lock);
	uint64_t count = limiter->delayed_count;

	pthread_mutex_unlock(&limiter->lock);
	return count;
}

/* On a worker. */

static void deliver(struct task *task)
{
	struct limited_disk *disk = container_of(task, struct limited_disk, deliver);
	struct list ops;

	list_init(&ops);
	pthread_mutex_lock(&disk->limiter->lock);
	list_splice(&ops, &disk->released);
	pthread_mutex_unlock(&disk->limiter->lock);
	for (struct disk_op *op; (op = list_pop(&ops, struct disk_op, node)) != NULL;) {
		if (disk->is_cancelled)
			op->done(op, -ECANCELED);
		else
			disk_submit(disk->below, op);
	}
}

/* Whether the scheduler would choose this flow's new request now. */
static bool may_start_at_once(const struct rate_limiter *limiter, const struct flow *flow)
{
	uint64_t next_time;

	if (!list_is_empty(&flow->waiting) || flow_ready_time(limiter, flow) > limiter->now)
		return false;

	const struct flow *rival = choose_flow(limiter, &next_time);

	return rival == NULL || flow->virtual_time <= rival->virtual_time;
}

static void enqueue(struct limited_disk *disk, struct disk_op *op)
{
	struct flow *flow = disk->flow;

	*disk_slot(op) = disk;
	op->node = (struct list){0};
	if (list_is_empty(&flow->waiting))
		list_append(&disk->limiter->backlog, &flow->backlog_node);
	list_append(&flow->waiting, &op->node);
	disk->limiter->delayed_count++;
}

static void submit(struct disk *interface, struct disk_op *op)
{
	struct limited_disk *disk = container_of(interface, struct limited_disk, disk);
	struct rate_limiter *limiter = disk->limiter;

	lock_at(limiter, disk->loop);

	bool starts = may_start_at_once(limiter, disk->flow);

	if (starts)
		charge_all(limiter, disk->flow, op);
	else
		enqueue(disk, op);

	uint64_t next_time = release_due(limiter);

	if (next_time < limiter->wake_time) {
		limiter->wake_time = next_time;
		loop_post(limiter->main_loop, &limiter->wake);
	}
	pthread_mutex_unlock(&limiter->lock);
	if (starts)
		disk_submit(disk->below, op);
}

static void cancel_disk(struct disk *interface)
{
	struct limited_disk *disk = container_of(interface, struct limited_disk, disk);

	disk->is_cancelled = true;
	pthread_mutex_lock(&disk->limiter->lock);
	list_for_each(op, &disk->flow->waiting, struct disk_op, node)
		if (*disk_slot(op) == disk)
			release(op);
	pthread_mutex_unlock(&disk->limiter->lock);
}

static struct flow *find_or_add_flow(struct rate_limiter *limiter, const struct id *session)
{
	list_for_each(flow, &limiter->flows, struct flow, node)
		if (id_equal(&flow->session, session))
			return flow;

	struct flow *flow = allocate(sizeof(*flow));

	flow->session = *session;
	flow->virtual_time = limiter->round_end;
	list_init(&flow->waiting);
	list_append(&limiter->flows, &flow->node);
	return flow;
}

static struct disk *open_disk(struct filter *filter, struct disk *below,
			      const struct filter_user *user)
{
	struct rate_limiter *limiter = container_of(filter, struct rate_limiter, filter);
	struct limited_disk *disk = allocate(sizeof(*disk));

	*disk = (struct limited_disk){
		.disk.submit = submit,
		.limiter = limiter,
		.below = below,
		.loop = user->loop,
		.deliver.run = deliver,
	};
	list_init(&disk->released);
	pthread_mutex_lock(&limiter->lock);
	disk->flow = find_or_add_flow(limiter, &user->session);
	disk->flow->disk_count++;
	pthread_mutex_unlock(&limiter->lock);
	return &disk->disk;
}

static void close_disk(struct disk *interface)
{
	struct limited_disk *disk = container_of(interface, struct limited_disk, disk);

	pthread_mutex_lock(&disk->limiter->lock);
	assert(list_is_empty(&disk->released));
	if (--disk->flow->disk_count == 0) {
		list_remove(&disk->flow->node);
		free(disk->flow);
	}
	pthread_mutex_unlock(&disk->limiter->lock);
	free(disk);
}

/* Its life. */

bool rate_limits_equal(const struct rate_limits *a, const struct rate_limits *b)
{
	return a->export.iops == b->export.iops && a->export.bytes == b->export.bytes &&
	       a->client.iops == b->client.iops && a->client.bytes == b->client.bytes &&
	       a->burst == b->burst;
}

struct filter *rate_limiter_filter(struct rate_limiter *limiter)
{
	return &limiter->filter;
}

struct rate_limiter *rate_limiter_create(struct loop *main_loop)
{
	static const struct filter_ops ops = {open_disk, cancel_disk, close_disk, NULL};
	struct rate_limiter *limiter = allocate(sizeof(*limiter));

	limiter->filter.ops = &ops;
	limiter->main_loop = main_loop;
	limiter->timer.expired = on_timer;
	limiter->wake.run = on_wake;
	limiter->wake_time = FOREVER;
	pthread_mutex_init(&limiter->lock, NULL);
	list_init(&limiter->flows);
	list_init(&limiter->backlog);
	return limiter;
}

void rate_limiter_destroy(struct rate_limiter *limiter)
{
	assert(list_is_empty(&limiter->flows));
	timer_stop(&limiter->timer);
	pthread_mutex_destroy(&limiter->lock);
	free(limiter);
}
