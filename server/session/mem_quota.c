#include "server/session/mem_quota.h"

#include "common/base/quantity.h"

enum {
	/* A connection's staging areas: what each queue usually gets, and all of them together. */
	STAGING_BYTES_LEAST = 1 << 20,
	STAGING_BYTES_USUAL = 4 << 20,
	STAGING_TOTAL_USUAL = 16 << 20,
	/* They grow by up to this factor, while the connection takes only this part of what is
	 * free. */
	STAGING_GROWTH_MAX = 4,
	STAGING_GROWTH_PARTS = 64,

	GRANT_COUNT_MAX = 32768,
	CLIENT_ROOM_BYTES_MAX = 64 << 20,
};

static uint64_t pinnable_left(const struct mem_account *account)
{
	const struct mem_quota *mem_quota = account->mem_quota;

	return account->pins_memory
		       ? mem_quota->limits.memlock_bytes - mem_quota->total.pinned_bytes
		       : UINT64_MAX;
}

static uint64_t buffers_left(const struct mem_quota *mem_quota)
{
	return mem_quota->limits.buffer_bytes - mem_quota->total.buffer_bytes;
}

static int take_pinned(struct mem_account *account, uint64_t bytes, struct error *error)
{
	struct mem_quota *mem_quota = account->mem_quota;

	if (bytes > pinnable_left(account))
		return error_set_reason(
			error, REASON_NO_SERVER_MEMORY,
			"the server needs %s more, past its memlock limit of %s; " MEMLOCK_ADVICE,
			size_text(bytes).text, size_text(mem_quota->limits.memlock_bytes).text);
	if (account->pins_memory) {
		account->charge.pinned_bytes += bytes;
		mem_quota->total.pinned_bytes += bytes;
	}
	return 0;
}

/* `queue_bytes` are the driver's own queues, which count against memlock but not --max-buffers. */
static int take(struct mem_account *account, uint64_t bytes, uint64_t queue_bytes,
		struct error *error)
{
	struct mem_quota *mem_quota = account->mem_quota;

	if (bytes > buffers_left(mem_quota))
		return error_set_reason(
			error, REASON_NO_SERVER_MEMORY,
			"the server needs %s more for buffers, past its limit of %s; raise "
			"its --max-buffers",
			size_text(bytes).text, size_text(mem_quota->limits.buffer_bytes).text);

	int err = take_pinned(account, bytes + queue_bytes, error);

	if (err == 0) {
		account->charge.buffer_bytes += bytes;
		mem_quota->total.buffer_bytes += bytes;
	}
	return err;
}

int mem_quota_take_scratch(struct mem_account *account, uint64_t bytes, struct error *error)
{
	if (bytes > min_u64(buffers_left(account->mem_quota), pinnable_left(account)) / 2)
		return error_set_reason(
			error, REASON_NO_SERVER_MEMORY,
			"the server cannot spare %s for a self-test; raise its memlock limit "
			"or --max-buffers",
			size_text(bytes).text);
	return take(account, bytes, 0, error);
}

int mem_quota_take_control_link(struct mem_account *account, struct error *error)
{
	return take(account, queue_params_buffer_bytes(&wire_control_params),
		    queue_params_driver_bytes(&wire_control_params), error);
}

unsigned mem_quota_unauthenticated_limit(const struct mem_quota *mem_quota, bool pins_memory)
{
	uint64_t count =
		mem_quota->limits.buffer_bytes / queue_params_buffer_bytes(&wire_control_params);

	if (pins_memory)
		count = min_u64(count, mem_quota->limits.memlock_bytes /
					       queue_params_pinned_bytes(&wire_control_params));
	return (unsigned)max_u64(2, min_u64(count / 4, UINT16_MAX));
}

static uint64_t room_for_clients(const struct mem_quota *mem_quota)
{
	return min_u64(mem_quota->limits.memlock_bytes / 4, CLIENT_ROOM_BYTES_MAX);
}

bool mem_quota_is_tight(const struct mem_account *account)
{
	return (account->pins_memory && account->mem_quota->waiting_count > 0) ||
	       pinnable_left(account) < room_for_clients(account->mem_quota);
}

/* A card has only so many regions, so a small one counts as more than its size. */
static uint64_t grant_charge(const struct mem_quota *mem_quota, uint64_t bytes)
{
	return max_u64(bytes, mem_quota->limits.grant_bytes / GRANT_COUNT_MAX);
}

int mem_quota_take_grant(struct mem_account *account, uint64_t bytes, struct error *error)
{
	struct mem_quota *mem_quota = account->mem_quota;
	uint64_t charge = grant_charge(mem_quota, bytes);

	if (!account->pins_memory)
		return 0;
	bytes = round_up(bytes, 4096);
	if (charge > mem_quota->limits.grant_bytes - mem_quota->total.grant_bytes)
		return error_set(error, -EAGAIN,
				 "other connections have all the pins that the server allows, %s; "
				 "serve fewer clients from one server",
				 size_text(mem_quota->limits.grant_bytes).text);
	if (mem_quota->waiting_count > 0 ||
	    bytes + room_for_clients(mem_quota) > pinnable_left(account))
		return error_set(error, -EAGAIN,
				 "the server's memlock limit of %s has no room for %s more beside "
				 "its clients' buffers; " MEMLOCK_ADVICE,
				 size_text(mem_quota->limits.memlock_bytes).text,
				 size_text(bytes).text);
	account->charge.grant_bytes += charge;
	mem_quota->total.grant_bytes += charge;
	return take_pinned(account, bytes, error);
}

static uint64_t plan_bytes(const struct io_queue_plan *plan)
{
	return plan->count * (plan->staging_bytes + queue_params_buffer_bytes(&plan->queue_params));
}

static uint64_t plan_queue_bytes(const struct io_queue_plan *plan)
{
	return plan->count * queue_params_driver_bytes(&plan->queue_params);
}

static bool fits_in_part(const struct mem_account *account, const struct io_queue_plan *plan,
			 unsigned part_count)
{
	return plan_bytes(plan) <= buffers_left(account->mem_quota) / part_count &&
	       plan_bytes(plan) + plan_queue_bytes(plan) <= pinnable_left(account) / part_count;
}

static void choose_staging(const struct mem_account *account, struct io_queue_plan *plan)
{
	uint32_t usual = STAGING_BYTES_USUAL;

	while (usual > STAGING_BYTES_LEAST && (uint64_t)usual * plan->count > STAGING_TOTAL_USUAL)
		usual /= 2;
	plan->staging_bytes = usual * STAGING_GROWTH_MAX;
	while (plan->staging_bytes > usual &&
	       ((uint64_t)plan->staging_bytes * plan->count >
			(uint64_t)STAGING_TOTAL_USUAL * STAGING_GROWTH_MAX ||
		!fits_in_part(account, plan, STAGING_GROWTH_PARTS)))
		plan->staging_bytes /= 2;
}

/* Takes one step, the one that costs the least speed. Returns false if none is left. */
static bool shrink_plan(struct io_queue_plan *plan, unsigned least_count)
{
	bool may_lose_io_queue = plan->count > least_count;

	if (plan->staging_bytes <= MIB && may_lose_io_queue)
		plan->count--;
	else if (plan->staging_bytes <= MIB &&
		 queue_params_buffer_bytes(&plan->queue_params) >
			 queue_params_buffer_bytes(&wire_io_queue_params_min))
		plan->queue_params = wire_io_queue_params_min;
	else if (plan->staging_bytes > WIRE_IO_BYTES_MAX)
		plan->staging_bytes /= 2;
	else
		return false;
	return true;
}

static void set_waiting(struct mem_account *account, bool is_waiting)
{
	account->mem_quota->waiting_count += is_waiting;
	account->mem_quota->waiting_count -= account->is_waiting;
	account->is_waiting = is_waiting;
}

bool mem_quota_wait_for_grants(struct mem_account *account, struct io_queue_plan plan)
{
	choose_staging(account, &plan);
	set_waiting(account, account->mem_quota->total.grant_bytes > 0 &&
				     plan_bytes(&plan) + plan_queue_bytes(&plan) >
					     pinnable_left(account) / 2);
	return account->is_waiting;
}

int mem_quota_take_io_queues(struct mem_account *account, struct io_queue_plan *plan,
			     unsigned least_count, struct error *error)
{
	set_waiting(account, false);
	choose_staging(account, plan);
	while (!fits_in_part(account, plan, 2) && shrink_plan(plan, least_count))
		plan->is_reduced = true;
	return take(account, plan_bytes(plan), plan_queue_bytes(plan), error);
}

void mem_quota_return_grant(struct mem_account *account, uint64_t bytes)
{
	uint64_t charge = grant_charge(account->mem_quota, bytes);

	if (!account->pins_memory)
		return;
	account->mem_quota->total.grant_bytes -= charge;
	account->charge.grant_bytes -= charge;
	account->mem_quota->total.pinned_bytes -= round_up(bytes, 4096);
	account->charge.pinned_bytes -= round_up(bytes, 4096);
}

void mem_quota_return_all(struct mem_account *account)
{
	assert(account->charge.grant_bytes == 0);
	set_waiting(account, false);
	account->mem_quota->total.pinned_bytes -= account->charge.pinned_bytes;
	account->mem_quota->total.buffer_bytes -= account->charge.buffer_bytes;
	account->charge = (struct mem_charge){0};
}
