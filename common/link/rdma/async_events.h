/*
 * Hands a device's asynchronous events to the links on it. Reading an event never blocks.
 *
 * librdmacm opens each device once for the whole process, so there is one stream of events for all
 * its users. A program reads it on its main loop. The library leaves it to the application, whose
 * own queue pairs' events are in it too, and learns of failures from completions and heartbeats.
 */
#pragma once

#include <infiniband/verbs.h>

#include "common/loop/loop.h"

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
