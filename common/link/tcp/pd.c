#include "common/link/tcp/pd.h"

#include <stdlib.h>

/* No buffer pool is as large as this. */
#define MAPPED_FILE_BYTES_MIN GIB

static struct tcp_pd *pd_of(struct link_pd *pd)
{
	return container_of(pd, struct tcp_pd, pd);
}

static struct tcp_mr *find_free_slot(struct tcp_pd *tcp)
{
	for (size_t i = 0; i < TCP_MRS_MAX; i++)
		if (tcp->mrs[i].uses == 0)
			return &tcp->mrs[i];
	return NULL;
}

static int reg_mr(struct link_pd *pd, void *base, uint64_t size, unsigned uses, struct link_mr **mr,
		  struct error *error)
{
	struct tcp_pd *tcp = pd_of(pd);

	assert(uses != 0);
	pthread_rwlock_wrlock(&tcp->lock);
	struct tcp_mr *slot = find_free_slot(tcp);

	if (slot != NULL) {
		slot->mr.base = base;
		slot->mr.size = size;
		slot->mr.address = (uintptr_t)base;
		/* A key holds its slot's number, and above that how often the slot has been used.
		 */
		slot->mr.key = (slot->mr.key | (uint32_t)(slot - tcp->mrs)) + TCP_MRS_MAX;
		slot->uses = uses;
		slot->may_fault = (uses & LINK_USE_PEER_READS) || size >= MAPPED_FILE_BYTES_MIN;
		*mr = &slot->mr;
	}
	pthread_rwlock_unlock(&tcp->lock);
	if (slot == NULL)
		return error_set(error, -ENOSPC,
				 "a connection has all its %d memory regions; use fewer queues",
				 TCP_MRS_MAX);
	return 0;
}

static void dereg_mr(struct link_pd *pd, struct link_mr *mr)
{
	pthread_rwlock_wrlock(&pd_of(pd)->lock);
	container_of(mr, struct tcp_mr, mr)->uses = 0;
	pthread_rwlock_unlock(&pd_of(pd)->lock);
}

struct link_pd *tcp_pd_create(void)
{
	struct tcp_pd *tcp = allocate(sizeof(*tcp));
	pthread_rwlockattr_t attributes;

	/* Or busy links would keep a region from ever being added. */
	pthread_rwlockattr_init(&attributes);
	pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
	pthread_rwlock_init(&tcp->lock, &attributes);
	pthread_rwlockattr_destroy(&attributes);
	tcp->pd = (struct link_pd){reg_mr, dereg_mr};
	return &tcp->pd;
}

void tcp_pd_destroy(struct link_pd *pd)
{
	pthread_rwlock_destroy(&pd_of(pd)->lock);
	free(pd_of(pd));
}

void tcp_pd_hold(struct link_pd *pd)
{
	pthread_rwlock_rdlock(&pd_of(pd)->lock);
}

void tcp_pd_release(struct link_pd *pd)
{
	pthread_rwlock_unlock(&pd_of(pd)->lock);
}

const struct tcp_mr *tcp_pd_find(struct link_pd *pd, uint32_t key)
{
	const struct tcp_mr *slot = &pd_of(pd)->mrs[key % TCP_MRS_MAX];

	return slot->uses != 0 && slot->mr.key == key ? slot : NULL;
}
