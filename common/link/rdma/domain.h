/* Protection domains and registered memory. */
#pragma once

#include <infiniband/verbs.h>
#include <stdatomic.h>

#include "common/link/link.h"

/* A use beside those of enum link_use. */
enum {
	RDMA_USE_MESSAGES = BIT(8)
};

struct rdma_domain {
	struct link_domain base;
	struct ibv_pd *pd;
	atomic_uint holder_count; /* its owner, and queues that are being destroyed */
};

struct rdma_region {
	struct link_region base;
	struct ibv_mr *mr;
};

int domain_create(struct ibv_context *verbs, struct rdma_domain **domain, struct error *error);
/* From any thread. The last holder frees it. */
void domain_release(struct rdma_domain *domain);

unsigned region_access_flags(unsigned uses, enum ibv_transport_type transport);

/* Registers the memory on the first device that opens, and lets it go. */
int region_try(void *base, uint64_t size, unsigned uses, struct error *error);

/* The one scatter/gather entry of a work request. */
static inline struct ibv_sge region_span(const struct link_region *region, const void *data,
					 uint32_t length)
{
	const struct rdma_region *registered = container_of(region, struct rdma_region, base);
	uint64_t offset = (uintptr_t)data - (uintptr_t)region->base;

	assert(length > 0 && range_fits(offset, length, region->size));
	return (struct ibv_sge){region->address + offset, length, registered->mr->lkey};
}
