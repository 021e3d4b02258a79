#include "common/link/tcp/pd.h"

#include <stdlib.h>

/* No buffer pool is as large as this. */
#define MAPPED_FILE_BYTES_MIN GIB

static struct tcp_domain *domain_of(struct link_domain *domain)
{
	return container_of(domain, struct tcp_domain, domain);
}

static struct tcp_region *find_free_slot(struct tcp_domain *tcp)
{
	for (size_t i = 0; i < TCP_REGIONS_MAX; i++)
		if (tcp->regions[i].uses == 0)
			return &tcp->regions[i];
	return NULL;
}

static int add_region(struct link_domain *domain, void *base, uint64_t size, unsigned uses,
		      struct link_region **region, struct error *error)
{
	struct tcp_domain *tcp = domain_of(domain);

	assert(uses != 0);
	pthread_rwlock_wrlock(&tcp->lock);
	struct tcp_region *slot = find_free_slot(tcp);

	if (slot != NULL) {
		slot->region.base = base;
		slot->region.size = size;
		slot->region.address = link_region_address(base, uses);
		slot->region.key += TCP_REGIONS_MAX;
		slot->uses = uses;
		slot->may_fault = (uses & LINK_USE_PEER_READS) || size >= MAPPED_FILE_BYTES_MIN;
		*region = &slot->region;
	}
	pthread_rwlock_unlock(&tcp->lock);
	if (slot == NULL)
		return error_set(error, -ENOSPC,
				 "a connection has all its %d memory regions; use fewer queues",
				 TCP_REGIONS_MAX);
	return 0;
}

static void remove_region(struct link_domain *domain, struct link_region *region)
{
	pthread_rwlock_wrlock(&domain_of(domain)->lock);
	container_of(region, struct tcp_region, region)->uses = 0;
	pthread_rwlock_unlock(&domain_of(domain)->lock);
}

struct link_domain *tcp_domain_create(void)
{
	struct tcp_domain *tcp = allocate(sizeof(*tcp));
	pthread_rwlockattr_t attributes;

	/* Or busy links would keep a region from ever being added. */
	pthread_rwlockattr_init(&attributes);
	pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
	pthread_rwlock_init(&tcp->lock, &attributes);
	pthread_rwlockattr_destroy(&attributes);

	/* A key holds its slot's number, and above that how often the slot has been used. */
	for (uint32_t i = 0; i < TCP_REGIONS_MAX; i++)
		tcp->regions[i].region.key = i;
	tcp->domain = (struct link_domain){add_region, remove_region};
	return &tcp->domain;
}

void tcp_domain_destroy(struct link_domain *domain)
{
	pthread_rwlock_destroy(&domain_of(domain)->lock);
	free(domain_of(domain));
}

void tcp_domain_hold(struct link_domain *domain)
{
	pthread_rwlock_rdlock(&domain_of(domain)->lock);
}

void tcp_domain_release(struct link_domain *domain)
{
	pthread_rwlock_unlock(&domain_of(domain)->lock);
}

const struct tcp_region *tcp_domain_find(struct link_domain *domain, uint32_t key)
{
	const struct tcp_region *slot = &domain_of(domain)->regions[key % TCP_REGIONS_MAX];

	return slot->uses != 0 && slot->region.key == key ? slot : NULL;
}
