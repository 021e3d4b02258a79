#include "common/link/rdma/hub.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/link/rdma/explain.h"

#define RETRY_DELAY (100 * MILLISECOND)

enum {
	EVENTS_PER_TURN = 16,
};

static void on_cm_ready(struct watch *watch, unsigned events);
static void on_cm_retry(struct timer *timer);

/* librdmacm opens each device once for the whole process, so this cannot be one for each loop. */
static struct {
	unsigned hold_count;
	struct loop *home;
	struct rdma_event_channel *channel;
	struct watch watch;
	struct timer retry;
	struct list devices;
} hub = {
	.watch.ready = on_cm_ready,
	.retry.expired = on_cm_retry,
	.devices = {&hub.devices, &hub.devices},
};

static int hold(struct loop *home, struct error *error)
{
	if (hub.hold_count == 0) {
		errno = 0;
		hub.channel = rdma_create_event_channel();
		if (hub.channel == NULL)
			return explain_unusable_host(verbs_errno(), error);
		fcntl(hub.channel->fd, F_SETFL, O_NONBLOCK);
		hub.home = home;
		watch_start(&hub.watch, home, hub.channel->fd, POLLIN);
	}
	assert(hub.home == home);
	hub.hold_count++;
	return 0;
}

static void release(void)
{
	if (--hub.hold_count > 0)
		return;
	timer_stop(&hub.retry);
	watch_stop(&hub.watch);
	rdma_destroy_event_channel(hub.channel);
	hub.channel = NULL;
}

int hub_create_id(struct loop *home, struct cm_handler *handler, struct rdma_cm_id **id,
		  struct error *error)
{
	int err = hold(home, error);

	if (err < 0)
		return err;
	if (rdma_create_id(hub.channel, id, handler, RDMA_PS_TCP) == 0)
		return 0;
	err = explain_call(verbs_errno(), "create an RDMA endpoint", error);
	*id = NULL;
	release();
	return err;
}

void hub_adopt_id(struct rdma_cm_id *id, struct cm_handler *handler)
{
	id->context = handler;
	hub.hold_count++;
}

void hub_destroy_id(struct rdma_cm_id **id)
{
	if (*id == NULL)
		return;
	rdma_destroy_id(*id);
	*id = NULL;
	release();
}

static int dispatch_cm_event(void)
{
	struct rdma_cm_event *raw;

	if (rdma_get_cm_event(hub.channel, &raw) != 0)
		return verbs_errno();

	const struct rdma_conn_param *offer = &raw->param.conn;
	bool is_request = raw->event == RDMA_CM_EVENT_CONNECT_REQUEST;
	struct cm_handler *handler = (is_request ? raw->listen_id : raw->id)->context;
	struct cm_event event = {
		.type = raw->event,
		.status = raw->status,
		.id = raw->id,
		.initiator_depth = offer->initiator_depth,
		.responder_resources = offer->responder_resources,
	};

	if (offer->private_data != NULL) {
		event.data_size = offer->private_data_len;
		memcpy(event.data, offer->private_data, event.data_size);
	}
	rdma_ack_cm_event(raw);
	handler->handle(handler, &event);
	return 0;
}

static void read_cm_events(void)
{
	int err = 0;

	hub.hold_count++; /* a handler may destroy the last id */
	for (unsigned i = 0; i < EVENTS_PER_TURN && err == 0; i++)
		err = dispatch_cm_event();
	if (err == 0) {
		timer_start(&hub.retry, hub.home, 0);
	} else if (err != -EAGAIN) {
		log_limited(LOG_LEVEL_WARNING,
			    "cannot read RDMA connection events: %s; trying again", strerror(-err));
		timer_start(&hub.retry, hub.home, RETRY_DELAY);
	}
	release();
}

static void on_cm_ready(struct watch *watch, unsigned events)
{
	read_cm_events();
}

static void on_cm_retry(struct timer *timer)
{
	read_cm_events();
}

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
	if (user != NULL)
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
		timer_start(&device->retry, hub.home, RETRY_DELAY);
}

static void on_async_ready(struct watch *watch, unsigned events)
{
	read_async_events(container_of(watch, struct rdma_device, watch));
}

static void on_async_retry(struct timer *timer)
{
	read_async_events(container_of(timer, struct rdma_device, retry));
}

static int query_device(struct ibv_context *verbs, struct ibv_device_attr *limits,
			struct error *error)
{
	int result = ibv_query_device(verbs, limits);

	if (result != 0)
		return explain_call(-abs(result), "query the RDMA device", error);
	return 0;
}

static int open_device(struct ibv_context *verbs, struct rdma_device **opened, struct error *error)
{
	struct rdma_device *device = allocate(sizeof(*device));
	int err = query_device(verbs, &device->limits, error);

	if (err < 0) {
		free(device);
		return err;
	}
	device->verbs = verbs;
	device->watch.ready = on_async_ready;
	device->retry.expired = on_async_retry;
	list_init(&device->users);
	list_append(&hub.devices, &device->node);
	fcntl(verbs->async_fd, F_SETFL, O_NONBLOCK);
	/* What happened while nobody used the device, such as a port going down, is stale. */
	read_async_events(device);
	watch_start(&device->watch, hub.home, verbs->async_fd, POLLIN);
	*opened = device;
	return 0;
}

int hub_join_device(struct device_user *user, struct ibv_context *verbs, struct error *error)
{
	list_for_each(device, &hub.devices, struct rdma_device, node)
		if (device->verbs == verbs)
			user->device = device;

	int err = user->device == NULL ? open_device(verbs, &user->device, error) : 0;

	if (user->device != NULL)
		list_append(&user->device->users, &user->node);
	return err;
}

void hub_leave_device(struct device_user *user)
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
