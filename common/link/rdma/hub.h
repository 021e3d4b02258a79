/*
 * What all links and listeners of the process share: the connection manager's channel, and each
 * device's asynchronous events. It lives on the home loop, of which there is one at a time.
 */
#pragma once

#include <rdma/rdma_cma.h>

#include "common/loop/loop.h"

/* A copy of an event that has been acknowledged, so that its handler may destroy the id. */
struct cm_event {
	enum rdma_cm_event_type type;
	int status;
	struct rdma_cm_id *id; /* a new one, for a connection request */
	uint8_t initiator_depth, responder_resources;
	size_t data_size;
	uint8_t data[UINT8_MAX]; /* zeroes follow data_size */
};

/* The context of every id. */
struct cm_handler {
	void (*handle)(struct cm_handler *handler, const struct cm_event *event);
};

struct rdma_device {
	struct ibv_context *verbs;
	struct ibv_device_attr limits;
	unsigned next_vector;
	bool has_noted_step_down;
	struct list users;
	struct watch watch;
	struct timer retry;
	struct list node;
};

/* The context of every QP and CQ. */
struct device_user {
	/* Hears of its own queues, and of every port and the device. Must not leave the device. */
	void (*handle)(struct device_user *user, const struct ibv_async_event *event);
	struct rdma_device *device; /* NULL until joined */
	struct list node;
};

int hub_create_id(struct loop *home, struct cm_handler *handler, struct rdma_cm_id **id,
		  struct error *error);
/* Takes over the id of a connection request. */
void hub_adopt_id(struct rdma_cm_id *id, struct cm_handler *handler);
/* Harmless on NULL. Sets *id to NULL. */
void hub_destroy_id(struct rdma_cm_id **id);

/* The user needs an id on that device for as long as it stays. */
int hub_join_device(struct device_user *user, struct ibv_context *verbs, struct error *error);
void hub_leave_device(struct device_user *user);
