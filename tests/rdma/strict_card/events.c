/* The connection manager's events, real and made up. */
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "tests/rdma/strict_card/card.h"

enum {
	PANEL_INTERVAL_US = 5000,
	REJECTED_BY_PROGRAM = 28,
};

static bool is_order_running;

/* An id of our own on the same channel, whose one real event wakes the program to fetch ours. */
static void ring_bell(struct object *object)
{
	struct rdma_cm_id *id = object->real;

	require(REAL(rdma_create_id)(id->channel, &object->id.bell, NULL, RDMA_PS_TCP) == 0 &&
			REAL(rdma_resolve_addr)(object->id.bell, NULL, rdma_get_local_addr(id),
						1000) == 0,
		"the shim cannot wake the program");
}

void drop_bell(struct object *id)
{
	if (id->id.bell != NULL)
		REAL(rdma_destroy_id)(id->id.bell);
	id->id.bell = NULL;
}

static void tell_all_ids(enum rdma_cm_event_type type)
{
	list_for_each(object, &objects, struct object, node) {
		struct rdma_cm_id *id = object->real;

		if (object->kind != OBJECT_ID || id->verbs == NULL || object->id.bell != NULL)
			continue;
		object->id.has_event = true;
		object->id.event = (struct rdma_cm_event){.id = id, .event = type};
		ring_bell(object);
	}
}

/* As in a bond's failover, nobody is told. */
static void move_address(void)
{
	has_address_moved = true;
	list_for_each(object, &objects, struct object, node)
		if (object->kind == OBJECT_ID)
			object->id.is_left_behind = true;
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

/* NULL stands for any channel. */
static struct object *id_with_event(const struct rdma_event_channel *channel)
{
	list_for_each(object, &objects, struct object, node)
		if (object->kind == OBJECT_ID && object->id.has_event &&
		    (channel == NULL || object->parents[0] == channel))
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
	else if (panel->order == ORDER_MOVE_ADDRESS)
		move_address();
	is_order_running = id_with_event(NULL) != NULL;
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
	return REAL(rdma_create_event_channel)();
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	LOCKED();
	list_for_each(object, &objects, struct object, node)
		require(object->parents[0] != channel,
			"an event channel is destroyed before its ids");
	REAL(rdma_destroy_event_channel)(channel);
}

/* Disposes of an event that the program is not to see. */
static bool swallow(struct rdma_cm_event *event)
{
	struct rdma_cm_id *id = event->id;
	bool is_request = event->event == RDMA_CM_EVENT_CONNECT_REQUEST;
	const struct object *object = object_of(is_request ? event->listen_id : id);

	if (!object->is_dead && !(is_request && (is_device_removed || object->id.is_left_behind)))
		return false;
	REAL(rdma_ack_cm_event)(event);
	if (is_request)
		REAL(rdma_destroy_id)(id);
	return true;
}

static void speak_like_iwarp(struct rdma_cm_event *event)
{
	if (event->event == RDMA_CM_EVENT_REJECTED) /* as irdma does */
		event->status = event->status == REJECTED_BY_PROGRAM ? -ECONNREFUSED : -ECONNRESET;
	if (event->event == RDMA_CM_EVENT_ESTABLISHED) {
		event->param.conn.private_data = NULL;
		event->param.conn.private_data_len = 0;
	}
}

static void inspect(struct rdma_cm_event *event)
{
	uint8_t reads = event->param.conn.initiator_depth;

	if (event->event == RDMA_CM_EVENT_ESTABLISHED || event->event == RDMA_CM_EVENT_REJECTED)
		object_of(event->id)->id.awaits_answer = false;
	/* The connector's queue pair has just been given the depth that the acceptor allows. */
	if (event->event == RDMA_CM_EVENT_ESTABLISHED && has_profile(PROFILE_ROUNDS_READS_UP))
		require((reads & (reads - 1)) == 0,
			"the card rounds %u READs up to a power of two, and overruns its peer",
			reads);
	if (event->event == RDMA_CM_EVENT_ADDR_RESOLVED && has_profile(PROFILE_UNOPENABLE)) {
		event->event = RDMA_CM_EVENT_ADDR_ERROR;
		event->status = -1;
	}
	if (has_profile(PROFILE_IWARP))
		speak_like_iwarp(event);
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	SLOW_CALL();
	struct object *object = id_with_event(channel);

	if (should_fail(__func__))
		return -1;
	if (object != NULL) {
		object->id.has_event = false;
		drop_bell(object);
		*event = &object->id.event;
		return 0;
	}
	do {
		if (REAL(rdma_get_cm_event)(channel, event) != 0)
			return -1;
	} while (swallow(*event));
	if ((*event)->event == RDMA_CM_EVENT_CONNECT_REQUEST)
		object_add(OBJECT_ID, (*event)->id, channel, NULL);
	inspect(*event);
	return 0;
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	LOCKED();
	if (!is_nested() && event == &object_of(event->id)->id.event)
		return 0;
	return REAL(rdma_ack_cm_event)(event);
}
