#include "common/link/rdma/async_events.h"

#include <fcntl.h>
#include <stdlib.h>

#define RETRY_DELAY (100 * MILLISECOND)

struct rdma_device {
	struct ibv_context *verbs;
	struct loop *main_loop;
	struct list users;
	struct watch watch;
	struct timer retry;
	struct list node;
};

static struct list devices = {&devices, &devices};

static void tell_all_users(struct rdma_device *device, const struct ibv_async_event *event)
{
	list_for_each(user, &device->users, struct device_user, node)
		user->handle(user, event);
}

static void dispatch_async_event(struct rdma_device *device, const struct ibv_async_event *event)
{
	struct device_user *user = NULL;

	switch (event->event_type) {
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
	case IBV_EVENT_COMM_EST:
		user = event->element.qp->qp_context;
		break;
	case IBV_EVENT_CQ_ERR:
		user = event->element.cq->cq_context;
		break;
	case IBV_EVENT_PORT_ERR:
	case IBV_EVENT_DEVICE_FATAL:
		tell_all_users(device, event);
		break;
	default:
		break;
	}
	if (user != NULL && user->device != NULL)
		user->handle(user, event);
}

static void read_async_events(struct rdma_device *device)
{
	struct ibv_async_event event;

	while (ibv_get_async_event(device->verbs, &event) == 0) {
		dispatch_async_event(device, &event);
		ibv_ack_async_event(&event);
	}
	if (errno == EIO) /* the device has been taken from us */
		tell_all_users(device,
			       &(struct ibv_async_event){.event_type = IBV_EVENT_DEVICE_FATAL});
	else if (errno != EAGAIN)
		timer_start(&device->retry, device->main_loop, RETRY_DELAY);
}

static void on_async_ready(struct watch *watch, unsigned events)
{
	read_async_events(container_of(watch, struct rdma_device, watch));
}

static void on_async_retry(struct timer *timer)
{
	read_async_events(container_of(timer, struct rdma_device, retry));
}

static struct rdma_device *open_device(struct loop *main_loop, struct ibv_context *verbs)
{
	struct rdma_device *device = allocate(sizeof(*device));

	device->verbs = verbs;
	device->main_loop = main_loop;
	device->watch.ready = on_async_ready;
	device->retry.expired = on_async_retry;
	list_init(&device->users);
	list_append(&devices, &device->node);
	fcntl(verbs->async_fd, F_SETFL, O_NONBLOCK);
	/* What happened while nobody used the device, such as a port going down, is stale. */
	read_async_events(device);
	watch_start(&device->watch, main_loop, verbs->async_fd, POLLIN);
	return device;
}

void device_join(struct device_user *user, struct loop *main_loop, struct ibv_context *verbs)
{
	if (loop_is_embedded(main_loop))
		return;
	list_for_each(device, &devices, struct rdma_device, node)
		if (device->verbs == verbs)
			user->device = device;
	if (user->device == NULL)
		user->device = open_device(main_loop, verbs);
	assert(user->device->main_loop == main_loop);
	list_append(&user->device->users, &user->node);
}

void device_leave(struct device_user *user)
{
	struct rdma_device *device = user->device;

	list_remove(&user->node);
	user->device = NULL;
	if (device == NULL || !list_is_empty(&device->users))
		return;
	timer_stop(&device->retry);
	watch_stop(&device->watch);
	list_remove(&device->node);
	free(device);
}
