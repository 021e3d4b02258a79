#include "server/session/worker_table.h"

enum {
	/*
	 * The busiest worker counts as having this many more queues. Load alone would send all of
	 * a crowd of new clients to one worker, since they have had no time to add to it.
	 */
	BUSIEST_IN_QUEUES = 16,
	/* A worker with less recent load than this is not called the busiest. */
	BUSY_BYTES_MIN = 4 * 1024 * 1024,
};

/* The workers that serve one export. */
struct team {
	struct worker *members[WORKER_TABLE_SIZE];
	unsigned count;
	uint64_t top_load;
};

static void find_team(struct worker_table *table, const struct backend *backend, uint64_t now,
		      struct team *team)
{
	team->count = 0;
	team->top_load = BUSY_BYTES_MIN;
	for (struct worker *each = table->workers; each < table->workers + table->count; each++) {
		if (each->queue_count == 0 || each->backend != backend)
			continue;
		team->members[team->count++] = each;
		team->top_load = max_u64(team->top_load, loop_recent_load(each->loop, now));
	}
}

static struct worker *least_loaded(const struct team *team, struct worker *const *siblings,
				   unsigned sibling_count, uint64_t now)
{
	struct worker *best = NULL;
	uint64_t best_cost = UINT64_MAX;

	for (unsigned i = 0; i < team->count; i++) {
		struct worker *each = team->members[i];
		uint64_t load = loop_recent_load(each->loop, now);
		uint64_t cost = each->queue_count + BUSIEST_IN_QUEUES * load / team->top_load;

		for (unsigned j = 0; j < sibling_count; j++)
			cost += siblings[j] == each ? UINT32_MAX : 0;
		if (cost < best_cost) {
			best = each;
			best_cost = cost;
		}
	}
	return best;
}

static int find_free(struct worker_table *table, struct worker **worker, struct error *error)
{
	unsigned index = 0;

	while (index < table->count && table->workers[index].queue_count > 0)
		index++;
	if (index == WORKER_TABLE_SIZE)
		return error_set(error, -EAGAIN, "too many exports are in use; try again later");
	if (index == table->count) {
		int err = table->starter->start(table->starter, &table->workers[index].loop, error);

		if (err < 0)
			return err;
		table->count++;
	}
	*worker = &table->workers[index];
	return 0;
}

int worker_table_take(struct worker_table *table, const struct backend *backend,
		      struct worker *const *siblings, unsigned sibling_count, uint64_t now,
		      struct worker **worker, struct error *error)
{
	const struct backend *awaited = backend->can_stall ? backend : NULL;
	struct team team;
	int err = 0;

	find_team(table, awaited, now, &team);
	*worker = least_loaded(&team, siblings, sibling_count, now);
	if (team.count < table->export_limit &&
	    team.count * (table->used_count - team.count) < WORKER_PRODUCT_MAX)
		err = find_free(table, worker, error);
	if (*worker == NULL)
		return error_prefix(error, err, "the server has no worker for this export");
	(*worker)->backend = awaited;
	table->used_count += (*worker)->queue_count++ == 0;
	return 0;
}

void worker_table_give_back(struct worker_table *table, struct worker *worker)
{
	assert(worker->queue_count > 0);
	table->used_count -= --worker->queue_count == 0;
}

void worker_table_init(struct worker_table *table, struct loop *const *loops, unsigned count,
		       struct worker_starter *starter)
{
	table->starter = starter;
	table->export_limit = table->count = count;
	for (unsigned i = 0; i < count; i++)
		table->workers[i].loop = loops[i];
}

void worker_table_follow(struct worker_table *table, const struct backend *old,
			 const struct backend *backend)
{
	for (unsigned i = 0; i < table->count; i++)
		if (table->workers[i].backend == old)
			table->workers[i].backend = backend;
}
