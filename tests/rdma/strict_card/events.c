/* The connection manager's events, real and made up. Expects one channel at a time. */
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "tests/rdma/strict_card/card.h"

enum {
	PANEL_INTERVAL_US = 5000
};

static struct rdma_event_channel *open_channel;
/* An id of our own, whose one real event wakes the program to fetch the made-up ones. */
static struct rdma_cm_id *bell;
static bool is_order_running;

static void ring_bell(struct rdma_cm_id *neighbour)
{
	struct sockaddr *address = rdma_get_local_addr(neighbour);

	require(REAL(rdma_create_id)(open_channel, &bell, NULL, RDMA_PS_TCP) == 0 &&
			REAL(rdma_resolve_addr)(bell, NULL, address, 1000) == 0,
		"the shim cannot wake the program");
}

static void drop_bell(void)
{
	if (bell != NULL)
		REAL(rdma_destroy_id)(bell);
	bell = NULL;
}

static void tell_all_ids(enum rdma_cm_event_type type)
{
	list_for_each(object, &objects, struct object, node) {
		struct rdma_cm_id *id = object->real;

		if (object->kind != OBJECT_ID || id->verbs == NULL)
			continue;
		object->id.has_event = true;
		object->id.event = (struct rdma_cm_event){.id = id, .event = type};
		if (bell == NULL)
			ring_bell(id);
	}
}

static void remove_device(void)
{
	struct ibv_qp_attr halt = {.qp_state = IBV_QPS_ERR};

	is_device_removed = true;
	list_for_each(object, &objects, struct object, node) {
		if (object->kind == OBJECT_QP)
			REAL(ibv_modify_qp)(object->real, &halt, IBV_QP_STATE);
		/* A listener on the wildcard belongs to no device. */
		object->is_dead = object->kind != OBJECT_ID ||
				  ((struct rdma_cm_id *)object->real)->verbs != NULL;
	}
	tell_all_ids(RDMA_CM_EVENT_DEVICE_REMOVAL);
}

static struct object *id_with_event(void)
{
	list_for_each(object, &objects, struct object, node)
		if (object->kind == OBJECT_ID && object->id.has_event)
			return object;
	return NULL;
}

static void follow_order(void)
{
	LOCKED();
	if (panel->order == ORDER_NONE)
		return;
	if (!is_order_running && panel->order == ORDER_CHANGE_ADDRESS)
		tell_all_ids(RDMA_CM_EVENT_ADDR_CHANGE);
	else if (!is_order_running && panel->order == ORDER_REMOVE_DEVICE)
		remove_device();
	else if (panel->order == ORDER_RESTORE_DEVICE)
		is_device_removed = false;
	is_order_running = bell != NULL || id_with_event() != NULL;
	if (!is_order_running)
		panel->order = ORDER_NONE;
}

static void *watch_panel(void *unused)
{
	for (;;) {
		follow_order();
		usleep(PANEL_INTERVAL_US);
	}
	return NULL;
}

static void start_watching_panel(void)
{
	sigset_t all, before;
	pthread_t thread;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	pthread_create(&thread, NULL, watch_panel, NULL);
	pthread_detach(thread);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	LOCKED();
	if (should_fail(__func__))
		return NULL;
	pthread_once(&once, start_watching_panel);
	open_channel = REAL(rdma_create_event_channel)();
	return open_channel;
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	LOCKED();
	list_for_each(object, &objects, struct object, node)
		require(object->parents[0] != channel,
			"an event channel is destroyed before its ids");
	drop_bell();
	REAL(rdma_destroy_event_channel)(channel);
}

/* Disposes of an event that the program is not to see. */
static bool swallow(struct rdma_cm_event *event)
{
	struct rdma_cm_id *id = event->id;
	bool is_request = event->event == RDMA_CM_EVENT_CONNECT_REQUEST;

	if (is_request ? !is_device_removed && !object_of(event->listen_id)->is_dead
		       : id != bell && !object_of(id)->is_dead)
		return false;
	REAL(rdma_ack_cm_event)(event);
	if (is_request)
		REAL(rdma_destroy_id)(id);
	else if (id == bell)
		drop_bell();
	return true;
}

static void speak_like_iwarp(struct rdma_cm_event *event)
{
	if (event->event == RDMA_CM_EVENT_REJECTED)
		event->status = -ECONNREFUSED;
	if (event->event == RDMA_CM_EVENT_ESTABLISHED) {
		event->param.conn.private_data = NULL;
		event->param.conn.private_data_len = 0;
	}
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	LOCKED();
	struct object *object = id_with_event();

	if (should_fail(__func__))
		return -1;
	if (object != NULL) {
		object->id.has_event = false;
		*event = &object->id.event;
		return 0;
	}
	do {
		if (REAL(rdma_get_cm_event)(channel, event) != 0)
			return -1;
	} while (swallow(*event));
	if ((*event)->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		object_add(OBJECT_ID, (*event)->id, channel, NULL);
	if (has_profile(PROFILE_IWARP))
		speak_like_iwarp(*event);
	return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	LOCKED();
	if (!is_nested() && event == &object_of(event->id)->id.event)
		return 0;
	return REAL(rdma_ack_cm_event)(event);
}
