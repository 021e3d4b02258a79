/* Thread domains, which Soft-RoCE lacks. A parent domain is a copy of its protection domain. */
#include <stdlib.h>

#include "tests/rdma/strict_card/card.h"

static struct ibv_td *alloc_td(struct ibv_context *verbs, struct ibv_td_init_attr *attributes)
{
	SLOW_CALL();
	if (should_fail("ibv_alloc_td"))
		return NULL;

	struct ibv_td *td = malloc(sizeof(*td));

	assert(td != NULL);
	td->context = verbs;
	object_add(OBJECT_TD, td, NULL, NULL);
	return td;
}

static int dealloc_td(struct ibv_td *td)
{
	SLOW_CALL();
	int fault = object_remove(td, "ibv_dealloc_td");

	free(td);
	return fault;
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *verbs,
					  struct ibv_parent_domain_init_attr *attributes)
{
	SLOW_CALL();
	if (should_fail("ibv_alloc_parent_domain"))
		return NULL;

	struct ibv_pd *pd = malloc(sizeof(*pd));

	assert(pd != NULL);
	*pd = *attributes->pd;
	object_add(OBJECT_PARENT_DOMAIN, pd, attributes->pd, attributes->td);
	return pd;
}

void thread_domains_offer(struct ibv_context *verbs)
{
	struct verbs_context *extended = verbs_get_ctx(verbs);

	extended->alloc_td = alloc_td;
	extended->dealloc_td = dealloc_td;
	extended->alloc_parent_domain = alloc_parent_domain;
}

void thread_domains_check(const struct ibv_pd *pd)
{
	const void *td = object_of(pd)->parents[1];

	if (td == NULL)
		return;
	list_for_each(object, &objects, struct object, node)
		require(object->kind != OBJECT_QP ||
				object_of(object->parents[0])->parents[1] != td,
			"two QPs, which any two workers may get, share a doorbell with no lock");
	tally_wish("QP in a thread domain");
}
