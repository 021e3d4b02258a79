#include "common/link/rdma/thread_domain.h"

#include "common/link/rdma/strerror.h"

enum {
	/* A card has only so many doorbells for all programs, and ours go back only at exit. */
	DOMAINS_MAX = 64,
};

static atomic_uint domain_count;

void thread_domain_try_create(struct thread_domain *domain, const struct rdma_pd *pd)
{
	struct ibv_context *verbs = pd->pd->context;

	/*
	 * The blocking pool halts a queue pair while its user may be posting. For that, mlx5 takes
	 * none of the locks that a thread domain drops, but hns and ionic do.
	 */
	if (pd->limits.vendor_id != VENDOR_MELLANOX)
		return;
	if (++domain_count <= DOMAINS_MAX)
		domain->td = ibv_alloc_td(verbs, &(struct ibv_td_init_attr){0});
	if (domain->td == NULL) {
		domain_count--;
		return;
	}
	domain->pd = ibv_alloc_parent_domain(
		verbs, &(struct ibv_parent_domain_init_attr){.pd = pd->pd, .td = domain->td});
	if (domain->pd == NULL)
		thread_domain_destroy(domain);
}

void thread_domain_destroy(struct thread_domain *domain)
{
	if (domain->td == NULL)
		return;
	if (domain->pd != NULL)
		report_release(ibv_dealloc_pd(domain->pd), "a parent domain");
	report_release(ibv_dealloc_td(domain->td), "a thread domain");
	domain_count--;
	*domain = (struct thread_domain){0};
}
