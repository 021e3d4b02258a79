/* A queue pair with its completion queue, as large as the card allows. */
#pragma once

#include "common/link/link.h"
#include "common/link/rdma/hub.h"

/* The send queue is split, so that transfers cannot crowd out messages. */
struct queue_sizes {
	uint32_t message_slots;
	uint32_t transfer_slots;
	uint32_t inline_bytes;
};

struct queues {
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct queue_sizes granted;
};

/* Call queues_destroy() after a failure too. Asynchronous events go to `user`. */
int queues_create(struct queues *queues, struct device_user *user, struct rdma_cm_id *id,
		  struct ibv_pd *pd, const struct link_shape *shape, struct error *error);
/* Moves the queue pair to the error state, in which all its requests complete. False if not. */
bool queues_halt(struct queues *queues);
/*
 * On return the card has let go of all memory that these queues could reach. If the driver is slow,
 * they are freed later, and keep `domain` until then.
 */
void queues_destroy(struct queues *queues, struct rdma_cm_id *id, struct link_domain *domain);
