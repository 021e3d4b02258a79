#include "common/link/rdma/pd.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/host.h"
#include "common/base/quantity.h"
#include "common/link/rdma/strerror.h"

#define MR_LIMIT_ADVICE "use a smaller export or buffer"

/* What our regions are charged against the memlock limit. */
static _Atomic uint64_t pinned_bytes;

unsigned mr_access_flags(unsigned uses, enum ibv_transport_type transport, uint32_t vendor)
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
	/*
	 * Relaxed writes reach memory in any order, but before a later completion. We read or reuse
	 * a buffer only after one. An export sees none: there a READ must prove that earlier
	 * writes are in place. Only these vendors are known to gain by the flag, and PVRDMA
	 * would hand it to the hypervisor unchecked.
	 */
	if (!(uses & LINK_USE_PEER_READS) &&
	    (vendor == VENDOR_MELLANOX || vendor == VENDOR_BROADCOM))
		flags |= IBV_ACCESS_RELAXED_ORDERING;
	return flags;
}

static int explain_registration(int err, const char *device, uint64_t size, unsigned flags,
				struct error *error)
{
	uint64_t limit = host_memlock_limit();

	if ((err == -ENOMEM || err == -EPERM) && limit != UINT64_MAX)
		return error_set(error, -ENOMEM,
				 "cannot pin %s for %s: that needs %s of locked memory in all, and "
				 "the memlock limit is %s; " MEMLOCK_ADVICE,
				 size_text(size).text, device, size_text(pinned_bytes + size).text,
				 size_text(limit).text);
	if (err == -EFAULT && !(flags & IBV_ACCESS_LOCAL_WRITE))
		return error_set(
			error, err,
			"the kernel will not pin read-only memory for %s, as Linux 6.1 and "
			"older never do; upgrade the kernel",
			device);
	if (err == -EFAULT || err == -EOPNOTSUPP)
		return error_set(error, err,
				 "the kernel will not pin this kind of memory for %s (%s); keep "
				 "the data on tmpfs",
				 device, strerror(-err));
	/* Chelsio's T4 and T5 refuse 8 GiB or more like this, and report no limit. */
	if (err == -EINVAL && size > HUGE_PAGE_BYTES)
		return error_set(error, -E2BIG,
				 "%s refuses a region of %s, which is likely past its limit for "
				 "one; " MR_LIMIT_ADVICE,
				 device, size_text(size).text);
	return error_set(error, err == -EACCES ? -EIO : err,
			 "cannot register %s with %s: %s; check the free memory, and see 'dmesg'",
			 size_text(size).text, device, strerror(-err));
}

int mr_add(struct rdma_pd *pd, void *base, uint64_t size, unsigned uses, struct link_mr **added,
	   struct error *error)
{
	unsigned flags = mr_access_flags(uses, pd->pd->context->device->transport_type,
					 pd->limits.vendor_id);
	uint64_t address = (uintptr_t)base;
	uint64_t limit = pd->limits.max_mr_size;

	if (limit > 0 && size > limit)
		return error_set(error, -E2BIG,
				 "%s limits one region to %s, and this is %s; " MR_LIMIT_ADVICE,
				 pd_device(pd), size_text(limit).text, size_text(size).text);
	errno = 0;
	struct ibv_mr *verbs_mr = ibv_reg_mr_iova(pd->pd, base, size, address, flags);

	if (verbs_mr == NULL)
		return explain_registration(verbs_errno(), pd_device(pd), size, flags, error);

	struct rdma_mr *mr = allocate(sizeof(*mr));

	*mr = (struct rdma_mr){.base = {base, size, verbs_mr->rkey, address}, .mr = verbs_mr};
	pinned_bytes += size;
	*added = &mr->base;
	return 0;
}

void mr_remove(struct link_mr *removed)
{
	if (removed == NULL)
		return;

	struct rdma_mr *mr = container_of(removed, struct rdma_mr, base);

	report_release(ibv_dereg_mr(mr->mr), "registered memory");
	pinned_bytes -= removed->size;
	free(mr);
}

static int reg_mr(struct link_pd *base_pd, void *base, uint64_t size, unsigned uses,
		  struct link_mr **added, struct error *error)
{
	return mr_add(container_of(base_pd, struct rdma_pd, base), base, size, uses, added, error);
}

static void dereg_mr(struct link_pd *pd, struct link_mr *removed)
{
	mr_remove(removed);
}

int pd_create(struct ibv_context *verbs, struct rdma_pd **pd, struct error *error)
{
	struct ibv_device_attr limits;
	int result = ibv_query_device(verbs, &limits);

	if (result != 0)
		return strerror_call(-abs(result), "query the RDMA device", error);
	errno = 0;
	struct ibv_pd *verbs_pd = ibv_alloc_pd(verbs);

	if (verbs_pd == NULL)
		return strerror_call(verbs_errno(), "create a protection domain", error);
	*pd = allocate(sizeof(**pd));
	**pd = (struct rdma_pd){
		.base = {reg_mr, dereg_mr}, .pd = verbs_pd, .limits = limits, .holder_count = 1};
	return 0;
}

struct rdma_pd *pd_hold(struct link_pd *pd)
{
	if (pd == NULL)
		return NULL;

	struct rdma_pd *held = container_of(pd, struct rdma_pd, base);

	held->holder_count++;
	return held;
}

void pd_release(struct rdma_pd *pd)
{
	if (pd == NULL || atomic_fetch_sub(&pd->holder_count, 1) > 1)
		return;
	report_release(ibv_dealloc_pd(pd->pd), "a protection domain");
	free(pd);
}

static int mr_try_on(struct ibv_device *device, void *base, uint64_t size, unsigned uses,
		     struct error *error)
{
	struct ibv_context *verbs = ibv_open_device(device);
	struct rdma_pd *pd = NULL;
	struct link_mr *mr = NULL;

	if (verbs == NULL)
		return strerror_unusable_host(verbs_errno(), error);

	int err = pd_create(verbs, &pd, error);

	if (pd != NULL)
		err = mr_add(pd, base, size, uses, &mr, error);
	mr_remove(mr);
	pd_release(pd);
	ibv_close_device(verbs);
	return err;
}

int mr_try(void *base, uint64_t size, unsigned uses, struct error *error)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	int err = devices == NULL || devices[0] == NULL
			  ? strerror_unusable_host(verbs_errno(), error)
			  : -ENODEV;

	if (devices == NULL)
		return err;
	for (size_t i = 0; devices[i] != NULL && err < 0; i++) {
		struct error refusal;
		int result = mr_try_on(devices[i], base, size, uses, &refusal);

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
