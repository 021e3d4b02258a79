/* Listening, and listening again; and the transport's table. */
#include <netinet/in.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/link/rdma/connection.h"
#include "common/link/rdma/explain.h"
#include "common/link/rdma/interfaces.h"

#define CHECK_INTERVAL (2 * SECOND)
#define RETRY_INTERVAL (500 * MILLISECOND)

enum {
	BACKLOG = 1024
};

struct listener {
	struct link_listener base;
	struct loop *home;
	link_request_fn *requested;
	void *context;
	struct cm_handler cm_handler;
	/* For the IPv6 wildcard, one for each family: iWARP cards do not mix them. */
	struct rdma_cm_id *ids[2];
	unsigned interface_index; /* where the address was when we bound it */
	struct timer check;
};

static struct address_text listener_text(const struct listener *listener)
{
	struct address address = address_of_socket(LINK_RDMA, &listener->base.bound);

	return address_text(&address);
}

static unsigned current_interface_index(const struct listener *listener)
{
	struct interface interface;

	return interface_with_address(&listener->base.bound, &interface) ? interface.index : 0;
}

/* Puts the real port into *address. */
static int listen_on(struct listener *listener, struct sockaddr_storage *address,
		     struct rdma_cm_id **id, struct error *error)
{
	int one_family = 1;
	int err = hub_create_id(listener->home, &listener->cm_handler, id, error);

	if (err < 0)
		return err;
	if (rdma_set_option(*id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &one_family,
			    sizeof(one_family)) != 0 ||
	    rdma_bind_addr(*id, (struct sockaddr *)address) != 0 ||
	    rdma_listen(*id, BACKLOG) != 0) {
		err = explain_bind(verbs_errno(), address, error);
		hub_destroy_id(id);
		return err;
	}
	/* Both families keep the port in the same place. */
	((struct sockaddr_in *)address)->sin_port = rdma_get_src_port(*id);
	return 0;
}

static int listen_on_both_families(struct listener *listener, struct error *error)
{
	struct sockaddr_in6 *ipv6 = (struct sockaddr_in6 *)&listener->base.bound;
	struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = ipv6->sin6_port};
	struct sockaddr_storage ipv4 = socket_copy((struct sockaddr *)&any);
	int err = listen_on(listener, &ipv4, &listener->ids[0], error);

	if (err < 0)
		return err;
	ipv6->sin6_port = ((struct sockaddr_in *)&ipv4)->sin_port;
	err = listen_on(listener, &listener->base.bound, &listener->ids[1], error);
	return err == -EAFNOSUPPORT ? 0 : err; /* a host without IPv6 */
}

static void close_ids(struct listener *listener)
{
	for (size_t i = 0; i < ARRAY_LENGTH(listener->ids); i++)
		hub_destroy_id(&listener->ids[i]);
}

static int open_ids(struct listener *listener, struct error *error)
{
	struct sockaddr_storage *address = &listener->base.bound;
	bool is_wildcard = socket_is_wildcard(address);
	int err = is_wildcard && address->ss_family == AF_INET6
			  ? listen_on_both_families(listener, error)
			  : listen_on(listener, address, &listener->ids[0], error);

	if (err < 0) {
		close_ids(listener);
		return err;
	}
	/* The kernel moves a wildcard to new devices, but says nothing when an address leaves. */
	if (!is_wildcard) {
		listener->interface_index = current_interface_index(listener);
		timer_start(&listener->check, listener->home, CHECK_INTERVAL);
	}
	return 0;
}

static void start_over(struct listener *listener, const char *cause)
{
	log_warning("not listening on %s, since %s; waiting for it to return",
		    listener_text(listener).text, cause);
	close_ids(listener);
	timer_start(&listener->check, listener->home, 0);
}

static void on_check(struct timer *timer)
{
	struct listener *listener = container_of(timer, struct listener, check);
	struct error error;

	if (listener->ids[0] == NULL) {
		if (open_ids(listener, &error) == 0)
			log_info("listening on %s again", listener_text(listener).text);
		else
			timer_start(timer, listener->home, RETRY_INTERVAL);
	} else if (current_interface_index(listener) != listener->interface_index) {
		start_over(listener, "the address has left its interface");
	} else {
		timer_start(timer, listener->home, CHECK_INTERVAL);
	}
}

static void on_cm_event(struct cm_handler *handler, const struct cm_event *event)
{
	struct listener *listener = container_of(handler, struct listener, cm_handler);

	if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST)
		connection_offer(listener->home, event, listener->requested, listener->context);
	else if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL)
		start_over(listener, "its RDMA device was removed");
	else if (event->type == RDMA_CM_EVENT_ADDR_CHANGE)
		start_over(listener, "the address has moved to another device");
}

static void listener_destroy(struct link_listener *base)
{
	struct listener *listener = container_of(base, struct listener, base);

	timer_stop(&listener->check);
	close_ids(listener);
	free(listener);
}

static int listener_create(struct loop *home, const struct sockaddr_storage *socket,
			   link_request_fn *requested, void *context,
			   struct link_listener **created, struct error *error)
{
	if (socket_is_loopback(socket))
		return error_set(error, -EINVAL,
				 "RDMA takes the loopback address to mean every address; listen on "
				 "one that 'doctor' lists, or on tcp://127.0.0.1");

	struct listener *listener = allocate(sizeof(*listener));

	*listener = (struct listener){
		.base = {.destroy = listener_destroy, .bound = *socket},
		.home = home,
		.requested = requested,
		.context = context,
		.cm_handler.handle = on_cm_event,
		.check.expired = on_check,
	};

	int err = open_ids(listener, error);

	if (err < 0) {
		free(listener);
		return err;
	}
	*created = &listener->base;
	return 0;
}

static int resolve(const struct address *address, struct sockaddr_storage *socket,
		   struct error *error)
{
	struct sockaddr_in6 any = {.sin6_family = AF_INET6, .sin6_port = htons(address->port)};

	if (address->host[0] != '\0')
		return address_resolve(address, socket, error);
	*socket = socket_copy((struct sockaddr *)&any);
	return 0;
}

const struct transport rdma_transport = {
	.pins_memory = true,
	.resolve = resolve,
	.connect = connection_connect,
	.listen = listener_create,
	.try_region = region_try,
};
