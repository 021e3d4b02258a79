/* Shares the server's memory out among its peers, so that only the client too many is refused. */
#pragma once

#include "common/wire/wire.h"

struct budget_limits {
	uint64_t memlock_bytes; /* all that RDMA pins */
	uint64_t buffer_bytes;  /* messages and staging areas, on any link */
	uint64_t window_bytes;  /* exports pinned, each counted once for every peer */
};

struct budget_charge {
	uint64_t pinned_bytes, buffer_bytes, window_bytes;
};

struct budget {
	struct budget_limits limits;
	struct budget_charge total;
};

struct budget_account {
	struct budget *budget;
	bool pins_memory;
	struct budget_charge charge;
};

struct io_queue_plan {
	unsigned count;
	struct queue_params queue_params;
	uint32_t staging_bytes;
};

enum {
	STAGING_BYTES_DEFAULT = 4 << 20
};

/* How many control links may be open before they have authenticated: a quarter of the budget. */
unsigned budget_stranger_limit(const struct budget *budget, bool pins_memory);

/* These fail with -EAGAIN, naming the need, the limit and the fix. */
int budget_take_control_link(struct budget_account *account, struct error *error);
/* For a self-test, which must leave at least as much for clients. */
int budget_take_scratch(struct budget_account *account, uint64_t bytes, struct error *error);
int budget_take_window(struct budget_account *account, uint64_t bytes, struct error *error);
/* Shrinks the plan to half of what is left, or as near to that as it can, and takes it. */
int budget_take_io_queues(struct budget_account *account, struct io_queue_plan *plan,
			  unsigned least_count, struct error *error);

void budget_return_window(struct budget_account *account);
void budget_return_all(struct budget_account *account);
