/* The regions that the peers of some TCP links may reach. */
#pragma once

#include <pthread.h>

#include "common/link/link.h"

enum {
	TCP_MRS_MAX = 8192
};

struct tcp_mr {
	struct link_mr mr;
	unsigned uses;  /* 0 while the slot is free */
	bool may_fault; /* perhaps a mapped file, so only system calls may touch it */
};

struct tcp_pd {
	struct link_pd pd;
	/*
	 * A peer can name any region on any link of the domain. Links share this lock while they
	 * touch memory for it, so that once a region is removed nothing reaches it, as with a card.
	 */
	pthread_rwlock_t lock;
	struct tcp_mr mrs[TCP_MRS_MAX];
};

struct link_pd *tcp_pd_create(void);
void tcp_pd_destroy(struct link_pd *pd);

/* Never held across a user's callback. */
void tcp_pd_hold(struct link_pd *pd);
void tcp_pd_release(struct link_pd *pd);

/* While held. NULL if no region has that key, or has it no longer. */
const struct tcp_mr *tcp_pd_find(struct link_pd *pd, uint32_t key);
