/*
 * Listening, and listening again; and the transport's table. As in a link, a thread of the blocking
 * pool makes the calls, one job at a time, and review() picks the next.
 */
#include <netinet/in.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/link/rdma/connection.h"
#include "common/link/rdma/host.h"
#include "common/link/rdma/strerror.h"

#define CHECK_INTERVAL (2 * SECOND)
#define RETRY_INTERVAL (500 * MILLISECOND)

enum {
	BACKLOG = 1024,
	/* For the IPv6 wildcard, one for each family: iWARP cards do not mix them. */
	IDS_MAX = 2,
};

enum listener_state {
	LISTENER_OPEN,
	LISTENER_PAUSED, /* it could not read an event, and waits to try again */
	LISTENER_CLOSED, /* waits to listen again */
};

struct id_watch {
	struct watch watch;
	struct listener *listener;
};

struct listener {
	struct link_listener base;
	struct loop *main_loop;
	link_request_fn *requested;
	void *context;
	enum listener_state state;
	struct id_watch watches[IDS_MAX];
	struct timer timer; /* once it has run out, the state's job is due */
	struct wait_group *destroying;
	struct job job;
	bool is_job_running;

	/* The job's, while that runs. */
	struct link_listener found; /* what is to go into `base` */
	struct rdma_cm_id *ids[IDS_MAX];
	size_t next_id;
	unsigned interface_index; /* where the address was when we bound it */
	struct failure outcome;
	struct connection *offered;
	const char *loss; /* why the ids no longer listen, as a clause */
};

/* In the blocking pool. */

static unsigned interface_index_of(const struct sockaddr_storage *address)
{
	struct interface interface;

	return interface_with_address(address, &interface) ? interface.index : 0;
}

/* Puts the real port into *address. */
static int listen_on(struct sockaddr_storage *address, struct rdma_cm_id **id, struct error *error)
{
	int one_family = 1;
	int err = cm_create(id, error);

	if (err < 0)
		return err;
	if (rdma_set_option(*id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &one_family,
			    sizeof(one_family)) != 0 ||
	    rdma_bind_addr(*id, (struct sockaddr *)address) != 0 || rdma_listen(*id, BACKLOG) != 0)
		err = strerror_bind(verbs_errno(), address, error);
	else if ((*id)->verbs == NULL && !socket_is_wildcard(address))
		err = strerror_zero_guid(error);
	if (err < 0)
		cm_destroy(id);
	else
		*address = socket_with_port(address, ntohs(rdma_get_src_port(*id)));
	return err;
}

static int listen_on_both_families(struct listener *listener, struct error *error)
{
	struct sockaddr_in6 *ipv6 = (struct sockaddr_in6 *)&listener->found.bound;
	struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = ipv6->sin6_port};
	struct sockaddr_storage ipv4 = socket_copy((struct sockaddr *)&any);
	int err = listen_on(&ipv4, &listener->ids[0], error);

	if (err < 0)
		return err;
	ipv6->sin6_port = ((struct sockaddr_in *)&ipv4)->sin_port;
	err = listen_on(&listener->found.bound, &listener->ids[1], error);
	return err == -EAFNOSUPPORT ? 0 : err; /* a host without IPv6 */
}

static void close_work(struct job *job)
{
	struct listener *listener = container_of(job, struct listener, job);

	for (size_t i = 0; i < IDS_MAX; i++)
		cm_destroy(&listener->ids[i]);
}

static void open_work(struct job *job)
{
	struct listener *listener = container_of(job, struct listener, job);
	struct link_listener *found = &listener->found;
	struct failure *outcome = &listener->outcome;
	bool is_wildcard = socket_is_wildcard(&found->bound);

	close_work(job);
	outcome->code = is_wildcard && found->bound.ss_family == AF_INET6
				? listen_on_both_families(listener, &outcome->error)
				: listen_on(&found->bound, &listener->ids[0], &outcome->error);
	if (outcome->code < 0) {
		close_work(job);
	} else if (is_wildcard) {
		found->reachable = cm_find_any_address();
		found->takes_tcp_port = host_has_iwarp();
	} else {
		listener->interface_index = interface_index_of(&found->bound);
		found->takes_tcp_port =
			listener->ids[0]->verbs->device->transport_type == IBV_TRANSPORT_IWARP;
	}
}

/* A bond's failover between two devices brings an event only if the bond's MAC changes. */
static bool has_moved(const struct listener *listener)
{
	struct device_port bound = cm_port_of(listener->ids[0]), now;

	return cm_find_port(&listener->found.bound, &now) == 0 && !cm_is_same_port(&now, &bound);
}

/* The kernel moves a wildcard to new devices, but says nothing when an address leaves. */
static void check_work(struct job *job)
{
	struct listener *listener = container_of(job, struct listener, job);
	struct link_listener *found = &listener->found;

	if (socket_is_wildcard(&found->bound)) {
		if (found->reachable.ss_family == AF_UNSPEC)
			found->reachable = cm_find_any_address();
	} else if (interface_index_of(&found->bound) != listener->interface_index) {
		listener->loss = "the address has left its interface";
	} else if (has_moved(listener)) {
		listener->loss = "the address has moved to another device";
	}
}

static void fetch_work(struct job *job)
{
	struct listener *listener = container_of(job, struct listener, job);
	struct cm_event event;

	listener->outcome.code = cm_fetch_event(listener->ids[listener->next_id], 0, &event);
	if (listener->outcome.code < 0)
		return;
	if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST)
		listener->offered = setup_take_request(listener->main_loop, &event);
	else if (event.type == RDMA_CM_EVENT_DEVICE_REMOVAL)
		listener->loss = "its RDMA device was removed";
	else if (event.type == RDMA_CM_EVENT_ADDR_CHANGE)
		listener->loss = "the address has moved to another device";
}

/* On the main loop. */

static void review(struct listener *listener);

static struct address_text listener_text(const struct listener *listener)
{
	struct address address = address_of_socket(LINK_RDMA, &listener->base.bound);

	return address_text(&address);
}

static void stop_watching(struct listener *listener)
{
	timer_stop(&listener->timer);
	for (size_t i = 0; i < IDS_MAX; i++)
		watch_stop(&listener->watches[i].watch);
}

static void on_id_ready(struct watch *watch, unsigned events)
{
	review(container_of(watch, struct id_watch, watch)->listener);
}

static void on_timer(struct timer *timer)
{
	review(container_of(timer, struct listener, timer));
}

static void enter(struct listener *listener, enum listener_state state, uint64_t wait)
{
	listener->state = state;
	timer_start(&listener->timer, listener->main_loop, wait);
}

static void start_watching(struct listener *listener)
{
	listener->base = listener->found;
	for (size_t i = 0; i < IDS_MAX && listener->ids[i] != NULL; i++) {
		listener->watches[i] = (struct id_watch){{.ready = on_id_ready}, listener};
		watch_start(&listener->watches[i].watch, listener->main_loop,
			    listener->ids[i]->channel->fd, POLLIN);
	}
	enter(listener, LISTENER_OPEN, CHECK_INTERVAL);
}

static void end_job(struct listener *listener)
{
	if (listener->loss != NULL) {
		log_warning("not listening on %s, since %s; waiting for it to return",
			    listener_text(listener).text, listener->loss);
		listener->loss = NULL;
		stop_watching(listener);
		listener->state = LISTENER_CLOSED;
	}
	listener->is_job_running = false;
	review(listener);
}

static void reopen_done(struct job *job)
{
	struct listener *listener = container_of(job, struct listener, job);

	if (listener->outcome.code == 0) {
		log_info("listening on %s again", listener_text(listener).text);
		start_watching(listener);
	} else {
		enter(listener, LISTENER_CLOSED, RETRY_INTERVAL);
	}
	end_job(listener);
}

static void check_done(struct job *job)
{
	struct listener *listener = container_of(job, struct listener, job);

	listener->base = listener->found;
	enter(listener, LISTENER_OPEN, CHECK_INTERVAL);
	end_job(listener);
}

static void fetch_done(struct job *job)
{
	struct listener *listener = container_of(job, struct listener, job);
	struct connection *offered = listener->offered;
	int err = listener->outcome.code;

	listener->offered = NULL;
	if (offered != NULL) {
		listener->requested(listener->context, &offered->link,
				    offered->request.private_data);
	} else if (err < 0 && err != -EAGAIN) {
		log_limited(LOG_LEVEL_WARNING,
			    "cannot read RDMA connection events: %s; trying again", strerror(-err));
		enter(listener, LISTENER_PAUSED, RETRY_INTERVAL);
	}
	end_job(listener);
}

static void close_done(struct job *job)
{
	struct listener *listener = container_of(job, struct listener, job);

	wait_group_done(listener->destroying, listener->main_loop);
	free(listener);
}

static void run_job(struct listener *listener, void (*work)(struct job *job),
		    void (*done)(struct job *job))
{
	listener->is_job_running = true;
	listener->job = (struct job){.work = work, .done = done};
	loop_offload_urgent(listener->main_loop, &listener->job);
}

/* The ids take turns, so that a flood on one does not shut out the other. */
static bool pick_id_with_event(struct listener *listener)
{
	for (size_t i = 0; i < IDS_MAX; i++) {
		listener->next_id = (listener->next_id + 1) % IDS_MAX;
		if (cm_has_event(listener->ids[listener->next_id]))
			return true;
	}
	return false;
}

static void review(struct listener *listener)
{
	bool is_due = !timer_is_running(&listener->timer);

	if (listener->is_job_running)
		return;
	if (listener->destroying != NULL) {
		stop_watching(listener);
		run_job(listener, close_work, close_done);
	} else if (is_due && listener->state == LISTENER_CLOSED) {
		run_job(listener, open_work, reopen_done);
	} else if (is_due) {
		run_job(listener, check_work, check_done);
	} else if (listener->state == LISTENER_OPEN && pick_id_with_event(listener)) {
		run_job(listener, fetch_work, fetch_done);
	}
}

static void listener_destroy(struct link_listener *base, struct wait_group *group)
{
	struct listener *listener = container_of(base, struct listener, base);

	listener->destroying = group;
	wait_group_add(group);
	review(listener);
}

static int listener_create(struct loop *main_loop, const struct sockaddr_storage *socket,
			   link_request_fn *requested, void *context,
			   struct link_listener **created, struct error *error)
{
	if (socket_is_loopback(socket))
		return error_set(error, -EINVAL,
				 "RDMA takes the loopback address to mean every address; listen on "
				 "one that 'doctor' lists, or on tcp://127.0.0.1");

	struct listener *listener = allocate(sizeof(*listener));

	*listener = (struct listener){
		.found = {.destroy = listener_destroy, .bound = *socket},
		.main_loop = main_loop,
		.requested = requested,
		.context = context,
		.timer.expired = on_timer,
		.job.work = open_work,
	};
	loop_await(main_loop, &listener->job);

	int err = listener->outcome.code;

	if (err < 0) {
		*error = listener->outcome.error;
		free(listener);
		return err;
	}
	start_watching(listener);
	*created = &listener->base;
	return 0;
}

/* On a cold host this takes a while, which must not count against a connect's deadline. */
static void load_providers(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	if (devices != NULL)
		ibv_free_device_list(devices);
}

static int resolve(const struct address *address, struct resolved *resolved, struct error *error)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct sockaddr_in6 any = {.sin6_family = AF_INET6, .sin6_port = htons(address->port)};

	pthread_once(&once, load_providers);
	if (address->host[0] != '\0')
		return address_resolve_all(address, resolved, error);
	*resolved = (struct resolved){1, {socket_copy((struct sockaddr *)&any)}};
	return 0;
}

const struct transport rdma_transport = {
	.pins_memory = true,
	.resolve = resolve,
	.connect = connection_connect,
	.listen = listener_create,
	.try_mr = mr_try,
};
