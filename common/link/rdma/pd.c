#include "common/link/rdma/pd.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/host.h"
#include "common/base/quantity.h"
#include "common/link/rdma/strerror.h"
#include "common/link/rdma/interfaces.h"
#include "common/link/rdma/zero_based.h"

#define REGION_LIMIT_ADVICE "use --data-path staged, or smaller exports"

/* What our regions are charged against the memlock limit. */
static _Atomic uint64_t pinned_bytes;

unsigned region_access_flags(unsigned uses, enum ibv_transport_type transport)
{
	unsigned flags = 0;

	if (uses & (LINK_USE_DESTINATION | LINK_USE_PEER_WRITES | RDMA_USE_MESSAGES))
		flags |= IBV_ACCESS_LOCAL_WRITE;
	if (uses & LINK_USE_PEER_WRITES)
		flags |= IBV_ACCESS_REMOTE_WRITE;
	if (uses & LINK_USE_PEER_READS)
		flags |= IBV_ACCESS_REMOTE_READ;
	/* On iWARP the answer to a READ arrives as a write. */
	if ((uses & LINK_USE_DESTINATION) && transport == IBV_TRANSPORT_IWARP)
		flags |= IBV_ACCESS_REMOTE_WRITE;
	return flags;
}

static int explain_registration(int err, const char *device, uint64_t size, struct error *error)
{
	uint64_t limit = host_memlock_limit();

	if ((err == -ENOMEM || err == -EPERM) && limit != UINT64_MAX)
		return error_set(error, -ENOMEM,
				 "cannot pin %s for %s: that needs %s of locked memory in all, and "
				 "the memlock limit is %s; " MEMLOCK_ADVICE,
				 size_text(size).text, device, size_text(pinned_bytes + size).text,
				 size_text(limit).text);
	if (err == -EFAULT || err == -EOPNOTSUPP)
		return error_set(error, err,
				 "the kernel will not pin this kind of memory for %s (%s); use "
				 "--data-path staged, or keep the file on tmpfs",
				 device, strerror(-err));
	/* Chelsio's T4 and T5 refuse 8 GiB or more like this, and report no limit. */
	if (err == -EINVAL && size > HUGE_PAGE_BYTES)
		return error_set(error, -E2BIG,
				 "%s refuses a region of %s, which is likely past its limit for "
				 "one; " REGION_LIMIT_ADVICE,
				 device, size_text(size).text);
	return error_set(error, err == -EACCES ? -EIO : err,
			 "cannot register %s with %s: %s; check the free memory, and see 'dmesg'",
			 size_text(size).text, device, strerror(-err));
}

int region_add(struct rdma_domain *domain, void *base, uint64_t size, unsigned uses,
	       struct link_region **added, struct error *error)
{
	unsigned flags = region_access_flags(uses, domain->pd->context->device->transport_type);
	uint64_t address = link_region_address(base, uses);
	uint64_t limit = domain->limits.max_mr_size;

	if (limit > 0 && size > limit)
		return error_set(error, -E2BIG,
				 "%s limits one region to %s, and this is %s; " REGION_LIMIT_ADVICE,
				 domain_device(domain), size_text(limit).text,
				 size_text(size).text);
	host_memlock_limit(); /* raises the soft limit */
	errno = 0;
	struct ibv_mr *mr = ibv_reg_mr_iova(domain->pd, base, size, address, flags);

	if (mr == NULL)
		return explain_registration(verbs_errno(), domain_device(domain), size, error);

	struct rdma_region *region = allocate(sizeof(*region));

	*region = (struct rdma_region){.base = {base, size, mr->rkey, address}, .mr = mr};
	pinned_bytes += size;
	*added = &region->base;
	return 0;
}

void region_remove(struct link_region *removed)
{
	if (removed == NULL)
		return;

	struct rdma_region *region = container_of(removed, struct rdma_region, base);

	report_release(ibv_dereg_mr(region->mr), "registered memory");
	pinned_bytes -= removed->size;
	free(region);
}

static int add_region(struct link_domain *base_domain, void *base, uint64_t size, unsigned uses,
		      struct link_region **added, struct error *error)
{
	struct rdma_domain *domain = container_of(base_domain, struct rdma_domain, base);

	if (uses & LINK_USE_ZERO_BASED) {
		assert((uintptr_t)base % LINK_ZERO_BASED_ALIGNMENT == 0);
		if (!zero_based_works(domain->pd->context, &domain->address))
			return error_set(error, -EACCES, "%s cannot address memory from 0",
					 domain_device(domain));
	}
	return region_add(domain, base, size, uses, added, error);
}

static void remove_region(struct link_domain *domain, struct link_region *removed)
{
	region_remove(removed);
}

int domain_create(struct ibv_context *verbs, const struct sockaddr *address,
		  struct rdma_domain **domain, struct error *error)
{
	struct ibv_device_attr limits;
	int result = ibv_query_device(verbs, &limits);

	if (result != 0)
		return explain_call(-abs(result), "query the RDMA device", error);
	errno = 0;
	struct ibv_pd *pd = ibv_alloc_pd(verbs);

	if (pd == NULL)
		return explain_call(verbs_errno(), "create a protection domain", error);
	*domain = allocate(sizeof(**domain));
	**domain = (struct rdma_domain){.base = {add_region, remove_region},
					.pd = pd,
					.limits = limits,
					.address = socket_copy(address),
					.holder_count = 1};
	return 0;
}

struct rdma_domain *domain_hold(struct link_domain *domain)
{
	if (domain == NULL)
		return NULL;

	struct rdma_domain *held = container_of(domain, struct rdma_domain, base);

	held->holder_count++;
	return held;
}

void domain_release(struct rdma_domain *domain)
{
	if (domain == NULL || atomic_fetch_sub(&domain->holder_count, 1) > 1)
		return;
	report_release(ibv_dealloc_pd(domain->pd), "a protection domain");
	free(domain);
}

static int region_try_on(struct ibv_device *device, void *base, uint64_t size, unsigned uses,
			 struct error *error)
{
	struct ibv_context *verbs = ibv_open_device(device);
	struct rdma_domain *domain = NULL;
	struct link_region *region = NULL;

	if (verbs == NULL)
		return explain_unusable_host(verbs_errno(), error);

	int err = domain_create(verbs, NULL, &domain, error);

	if (domain != NULL)
		err = region_add(domain, base, size, uses, &region, error);
	region_remove(region);
	domain_release(domain);
	ibv_close_device(verbs);
	return err;
}

int region_try(void *base, uint64_t size, unsigned uses, struct error *error)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	int err = devices == NULL || devices[0] == NULL
			  ? explain_unusable_host(verbs_errno(), error)
			  : -ENODEV;

	if (devices == NULL)
		return err;
	for (size_t i = 0; devices[i] != NULL && err < 0; i++) {
		struct error refusal;
		int result = region_try_on(devices[i], base, size, uses, &refusal);

		/* It is too large only if it is so for every device. */
		if (result == -E2BIG && i > 0)
			continue;
		err = result;
		if (err < 0)
			*error = refusal;
	}
	ibv_free_device_list(devices);
	return err;
}
