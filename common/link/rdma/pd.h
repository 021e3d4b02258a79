/* Protection domains and registered memory. The calls that reach the card block. */
#pragma once

#include <infiniband/verbs.h>
#include <stdatomic.h>

#include "common/link/link.h"

/* A use beside those of enum link_use. */
enum {
	RDMA_USE_MESSAGES = BIT(8)
};

/* Of the devices that we treat specially. */
enum vendor {
	VENDOR_MELLANOX = 0x02c9,
	VENDOR_BROADCOM = 0x14e4,
	VENDOR_HUAWEI = 0x19e5,
	VENDOR_SOFT_IWARP = 0x626d74,
	VENDOR_SOFT_ROCE = 0xffffff,
};

struct rdma_pd {
	struct link_pd base;
	struct ibv_pd *pd;
	struct ibv_device_attr limits;
	atomic_uint holder_count; /* its links */
};

struct rdma_mr {
	struct link_mr base;
	struct ibv_mr *mr;
};

/* The caller holds it. */
int pd_create(struct ibv_context *verbs, struct rdma_pd **pd, struct error *error);
/* Both are harmless on NULL. The last holder frees it. */
struct rdma_pd *pd_hold(struct link_pd *pd);
void pd_release(struct rdma_pd *pd);

static inline const char *pd_device(const struct rdma_pd *pd)
{
	return pd->pd->context->device->name;
}

unsigned mr_access_flags(unsigned uses, enum ibv_transport_type transport, uint32_t vendor);

int mr_add(struct rdma_pd *pd, void *base, uint64_t size, unsigned uses, struct link_mr **added,
	   struct error *error);
/* Harmless on NULL. */
void mr_remove(struct link_mr *removed);

/* Registers the memory on one device after another until one takes it, and lets it go. */
int mr_try(void *base, uint64_t size, unsigned uses, struct error *error);

/* A scatter/gather entry of a work request. */
static inline struct ibv_sge mr_span(const struct link_mr *mr, const void *data, uint32_t length)
{
	const struct rdma_mr *registered = container_of(mr, struct rdma_mr, base);
	uint64_t offset = (uintptr_t)data - (uintptr_t)mr->base;

	assert(length > 0 && range_fits(offset, length, mr->size));
	return (struct ibv_sge){mr->address + offset, length, registered->mr->lkey};
}
