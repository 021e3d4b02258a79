/* Accounts for the memory of all connections, so that a shortage refuses only the newest client. */
#pragma once

#include "common/wire/wire.h"

struct mem_quota_limits {
	uint64_t memlock_bytes; /* all that RDMA pins */
	uint64_t buffer_bytes;  /* messages and staging areas, on any link */
	uint64_t grant_bytes;   /* parts of exports, each counted once for every connection */
};

struct mem_charge {
	uint64_t pinned_bytes, buffer_bytes, grant_bytes;
};

struct mem_quota {
	struct mem_quota_limits limits;
	struct mem_charge total;
	unsigned waiting_count; /* of accounts */
};

struct mem_account {
	struct mem_quota *mem_quota;
	bool pins_memory;
	struct mem_charge charge;
	bool is_waiting; /* for grants to be given back */
};

struct io_queue_plan {
	unsigned count;
	struct queue_params queue_params;
	uint32_t staging_bytes; /* of each; the quota chooses it */
	bool is_reduced;        /* for lack of memory */
};

/* How many control links may be open before they have authenticated: a quarter of the quota. */
unsigned mem_quota_unauthenticated_limit(const struct mem_quota *mem_quota, bool pins_memory);

/* These fail with -EAGAIN, naming the need, the limit and the fix. */
int mem_quota_take_control_link(struct mem_account *account, struct error *error);
/* For a self-test, which must leave at least as much for clients. */
int mem_quota_take_scratch(struct mem_account *account, uint64_t bytes, struct error *error);
/* It leaves room for the buffers of clients that are yet to come. */
int mem_quota_take_grant(struct mem_account *account, uint64_t bytes, struct error *error);
/*
 * Gives the plan its staging areas, larger ones while memory is plentiful. Shrinks it until it
 * needs at most half of the free memory, or can shrink no more; takes it.
 */
int mem_quota_take_io_queues(struct mem_account *account, struct io_queue_plan *plan,
			     unsigned least_count, struct error *error);

/* Clients' buffers come before grants. True if those are in the plan's way: ask again later. */
bool mem_quota_wait_for_grants(struct mem_account *account, struct io_queue_plan plan);
/* Whether new clients need the memory that grants hold. */
bool mem_quota_is_tight(const struct mem_account *account);

void mem_quota_return_grant(struct mem_account *account, uint64_t bytes);
void mem_quota_return_all(struct mem_account *account);
