/* A queue pair with its completion queue, as large as the card allows, and its events. */
#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#include "common/link/rdma/pd.h"
#include "common/loop/loop.h"

/*
 * A thread domain for one queue pair. On ConnectX that gives it a doorbell of its own, where most
 * would share one with other workers, under a lock. In return, only one thread at a time may post
 * to it. Both calls block.
 */

/* All NULL if there is none. */
struct thread_domain {
	struct ibv_td *td;
	struct ibv_pd *pd; /* to create the queue pair in: the protection domain, with `td` */
};

/*
 * Hands a device's asynchronous events to the links on it. Reading an event never blocks.
 *
 * librdmacm opens each device once for the whole process, so there is one stream of events for all
 * its users. A program reads it on its main loop. The library leaves it to the application, whose
 * own queue pairs' events are in it too, and learns of failures from completions and heartbeats.
 */

struct rdma_device;

/* The context of every QP and CQ. It must outlive them. */
struct device_user {
	/* Hears of its own queues, and of every port and the device. Must not leave the device. */
	void (*handle)(struct device_user *user, const struct ibv_async_event *event);
	struct rdma_device *device; /* NULL unless joined */
	struct list node;
};

/* The user needs an id on that device for as long as it stays. */
void device_join(struct device_user *user, struct loop *main_loop, struct ibv_context *verbs);
/* Harmless if it has not joined. */
void device_leave(struct device_user *user);

/* A queue pair with its completion queue, as large as the card allows. All calls block. */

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
