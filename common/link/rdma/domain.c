#include "common/link/rdma/domain.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/host.h"
#include "common/base/quantity.h"
#include "common/link/rdma/explain.h"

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
	return error_set(error, err,
			 "cannot register %s with %s: %s; check the free memory, and see 'dmesg'",
			 size_text(size).text, device, strerror(-err));
}

static int add_region(struct link_domain *domain, void *base, uint64_t size, unsigned uses,
		      struct link_region **added, struct error *error)
{
	struct ibv_pd *pd = container_of(domain, struct rdma_domain, base)->pd;
	struct ibv_device *device = pd->context->device;
	unsigned flags = region_access_flags(uses, device->transport_type);
	uint64_t address = link_region_address(base, uses);

	host_memlock_limit(); /* raises the soft limit */
	errno = 0;
	struct ibv_mr *mr = ibv_reg_mr_iova(pd, base, size, address, flags);

	if (mr == NULL)
		return explain_registration(verbs_errno(), device->name, size, error);

	struct rdma_region *region = allocate(sizeof(*region));

	*region = (struct rdma_region){.base = {base, size, mr->rkey, address}, .mr = mr};
	pinned_bytes += size;
	*added = &region->base;
	return 0;
}

static void remove_region(struct link_domain *domain, struct link_region *removed)
{
	if (removed == NULL)
		return;

	struct rdma_region *region = container_of(removed, struct rdma_region, base);

	report_release(ibv_dereg_mr(region->mr), "registered memory");
	pinned_bytes -= removed->size;
	free(region);
}

int domain_create(struct ibv_context *verbs, struct rdma_domain **domain, struct error *error)
{
	errno = 0;
	struct ibv_pd *pd = ibv_alloc_pd(verbs);

	if (pd == NULL)
		return explain_call(verbs_errno(), "create a protection domain", error);
	*domain = allocate(sizeof(**domain));
	**domain = (struct rdma_domain){
		.base = {add_region, remove_region}, .pd = pd, .holder_count = 1};
	return 0;
}

void domain_release(struct rdma_domain *domain)
{
	if (domain == NULL || atomic_fetch_sub(&domain->holder_count, 1) > 1)
		return;
	report_release(ibv_dealloc_pd(domain->pd), "a protection domain");
	free(domain);
}

static int region_try_on(struct ibv_context *verbs, void *base, uint64_t size, unsigned uses,
			 struct error *error)
{
	struct rdma_domain *domain = NULL;
	struct link_region *region = NULL;
	int err = domain_create(verbs, &domain, error);

	if (domain == NULL)
		return err;
	err = add_region(&domain->base, base, size, uses, &region, error);
	remove_region(&domain->base, region);
	domain_release(domain);
	return err;
}

int region_try(void *base, uint64_t size, unsigned uses, struct error *error)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *verbs = NULL;
	int err;

	for (size_t i = 0; devices != NULL && devices[i] != NULL && verbs == NULL; i++)
		verbs = ibv_open_device(devices[i]);
	if (verbs == NULL) {
		err = explain_unusable_host(verbs_errno(), error);
	} else {
		err = region_try_on(verbs, base, size, uses, error);
		ibv_close_device(verbs);
	}
	if (devices != NULL)
		ibv_free_device_list(devices);
	return err;
}
