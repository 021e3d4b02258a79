/*
 * A thread domain for one queue pair. On ConnectX that gives it a doorbell of its own, where most
 * would share one with other workers, under a lock. In return, only one thread at a time may post
 * to it. Both calls block.
 */
#pragma once

#include "common/link/rdma/pd.h"

/* All NULL if there is none. */
struct thread_domain {
	struct ibv_td *td;
	struct ibv_pd *pd; /* to create the queue pair in: the protection domain, with `td` */
};

/* A queue pair works without one, so getting none is no failure. */
void thread_domain_try_create(struct thread_domain *domain, const struct rdma_pd *pd);
/* After its queue pair. Harmless if there is none. */
void thread_domain_destroy(struct thread_domain *domain);
