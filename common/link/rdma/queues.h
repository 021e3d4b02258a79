/* A queue pair with its completion queue, as large as the card allows. All calls block. */
#pragma once

#include <rdma/rdma_cma.h>

#include "common/link/rdma/async_events.h"
#include "common/link/rdma/pd.h"
#include "common/link/rdma/thread_domain.h"

enum {
	SEND_SPANS_MAX = 11
};

/* The send queue is split, so that transfers cannot crowd out messages. */
struct queue_sizes {
	uint32_t message_slots;
	uint32_t transfer_slots;
	uint32_t send_spans; /* in the gather list of one request */
	uint32_t inline_bytes;
};

struct queues {
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct thread_domain thread_domain;
	struct queue_sizes granted;
	bool is_halted;
};

/* Call queues_destroy() after a failure too. Asynchronous events go to `user`. */
int queues_create(struct queues *queues, struct device_user *user, struct rdma_cm_id *id,
		  struct rdma_pd *pd, const struct queue_params *queue_params, struct error *error);
/* Moves the queue pair to the error state, in which all its requests complete. */
void queues_halt(struct queues *queues);
/* For a halted one. False if that fails. */
bool queues_reset(struct queues *queues);
/* On return the card has let go of all memory that these queues could reach. Harmless to repeat. */
void queues_destroy(struct queues *queues, struct rdma_cm_id *id);
