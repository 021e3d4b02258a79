/* Protection domains and registered memory. The calls that reach the card block. */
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
	struct ibv_device_attr limits;
	struct sockaddr_storage address; /* of the device, if known */
	atomic_uint holder_count;        /* its links */
};

struct rdma_region {
	struct link_region base;
	struct ibv_mr *mr;
};

/* The caller holds it. `address` may be NULL, if no region is to be zero-based. */
int domain_create(struct ibv_context *verbs, const struct sockaddr *address,
		  struct rdma_domain **domain, struct error *error);
/* Both are harmless on NULL. The last holder frees it. */
struct rdma_domain *domain_hold(struct link_domain *domain);
void domain_release(struct rdma_domain *domain);

static inline const char *domain_device(const struct rdma_domain *domain)
{
	return domain->pd->context->device->name;
}

unsigned region_access_flags(unsigned uses, enum ibv_transport_type transport);

/* Unlike the domain's add_region(), it takes a zero-based region on trust. */
int region_add(struct rdma_domain *domain, void *base, uint64_t size, unsigned uses,
	       struct link_region **added, struct error *error);
/* Harmless on NULL. */
void region_remove(struct link_region *removed);

/* Registers the memory on one device after another until one takes it, and lets it go. */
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
