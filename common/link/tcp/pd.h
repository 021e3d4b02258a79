/* The regions that the peers of some TCP links may reach. */
#pragma once

#include <pthread.h>

#include "common/link/link.h"

enum {
	TCP_REGIONS_MAX = 256
};

struct tcp_region {
	struct link_region region;
	unsigned uses;  /* 0 while the slot is free */
	bool may_fault; /* perhaps a mapped file, so only system calls may touch it */
};

struct tcp_domain {
	struct link_domain domain;
	/*
	 * A peer can name any region on any link of the domain. Links share this lock while they
	 * touch memory for it, so that once a region is removed nothing reaches it, as with a card.
	 */
	pthread_rwlock_t lock;
	struct tcp_region regions[TCP_REGIONS_MAX];
};

struct link_domain *tcp_domain_create(void);
void tcp_domain_destroy(struct link_domain *domain);

/* Never held across a user's callback. */
void tcp_domain_hold(struct link_domain *domain);
void tcp_domain_release(struct link_domain *domain);

/* While held. NULL if no region has that key, or has it no longer. */
const struct tcp_region *tcp_domain_find(struct link_domain *domain, uint32_t key);
