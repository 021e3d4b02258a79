#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/link/tcp/tcp.h"
#include "common/loop/accept.h"

#define PRIVATE_DATA_TIME_LIMIT (5 * SECOND)

enum {
	CALLERS_MAX = 128
};

struct tcp_listener {
	struct link_listener listener;
	struct loop *main_loop;
	link_request_fn *requested;
	void *context;
	int fd;
	struct accept_watch watch;
	struct list callers; /* oldest first */
	unsigned caller_count;
};

/* A connection that has not yet sent its whole request. */
struct caller {
	struct tcp_listener *listener;
	struct list node;
	int fd;
	struct sockaddr_storage peer;
	struct watch watch;
	struct timer timer;
	struct tcp_request request;
	size_t request_bytes;
};

static void caller_destroy(struct caller *caller)
{
	watch_stop(&caller->watch);
	timer_stop(&caller->timer);
	fd_close(&caller->fd);
	list_remove(&caller->node);
	caller->listener->caller_count--;
	free(caller);
}

static void caller_dismiss(struct caller *caller, const char *why)
{
	log_limited(LOG_LEVEL_WARNING, "closed a TCP connection from %s: %s",
		    address_of_socket(LINK_TCP, &caller->peer).host, why);
	caller_destroy(caller);
}

static void caller_hand_over(struct caller *caller)
{
	struct tcp_listener *listener = caller->listener;
	struct tcp_link *tcp = tcp_link_create(caller->fd, &caller->peer);
	struct tcp_request request = caller->request;

	caller->fd = -1;
	caller_destroy(caller);
	listener->requested(listener->context, &tcp->link, request.private_data);
}

static void on_caller_ready(struct watch *watch, unsigned events)
{
	struct caller *caller = container_of(watch, struct caller, watch);
	struct tcp_request *request = &caller->request;
	int err = tcp_socket_fill(caller->fd, request, sizeof(*request), &caller->request_bytes);
	bool has_version = caller->request_bytes >= offsetof(struct tcp_request, private_data);

	if (!tcp_magic_matches(request->magic, caller->request_bytes)) {
		caller_dismiss(caller, "it is not rdma-nbd-client; check what uses this port");
	} else if (has_version && be32toh(request->version) != TCP_FRAMING_VERSION) {
		tcp_socket_answer(caller->fd, "the TCP framing differs; upgrade the older side");
		caller_dismiss(caller, "its TCP framing differs; upgrade the older side");
	} else if (err == 0) {
		caller_hand_over(caller);
	} else if (err != -EAGAIN) {
		caller_destroy(caller); /* a health check, or a client that gave up */
	}
}

static void on_caller_late(struct timer *timer)
{
	caller_dismiss(container_of(timer, struct caller, timer),
		       "it sent no request in time; if it is an NBD client, connect it to the "
		       "socket of rdma-nbd-client instead");
}

static void on_accepted(struct accept_watch *watch, int fd, const struct sockaddr_storage *peer)
{
	struct tcp_listener *listener = container_of(watch, struct tcp_listener, watch);

	/* Dropping the newest would let idle connections lock everybody out. */
	if (listener->caller_count == CALLERS_MAX)
		caller_dismiss(list_first(&listener->callers, struct caller, node),
			       "too many have sent no request; check what uses this port");

	struct caller *caller = allocate(sizeof(*caller));

	*caller = (struct caller){
		.listener = listener,
		.fd = fd,
		.peer = *peer,
		.watch.ready = on_caller_ready,
		.timer.expired = on_caller_late,
	};
	list_append(&listener->callers, &caller->node);
	listener->caller_count++;
	watch_start(&caller->watch, listener->main_loop, fd, POLLIN);
	timer_start(&caller->timer, listener->main_loop, PRIVATE_DATA_TIME_LIMIT);
}

static void listener_destroy(struct link_listener *base, struct wait_group *group)
{
	struct tcp_listener *listener = container_of(base, struct tcp_listener, listener);

	list_for_each(caller, &listener->callers, struct caller, node)
		caller_destroy(caller);
	accept_watch_stop(&listener->watch);
	/* Frees the port now: io_uring holds on to the socket until the loop's next turn. */
	shutdown(listener->fd, SHUT_RDWR);
	fd_close(&listener->fd);
	free(listener);
}

static const char *listen_advice(int code)
{
	switch (-code) {
	case EADDRINUSE:
		return "stop what listens there ('ss -ltnp' names it, or for iWARP 'rdma resource "
		       "show cm_id'), or choose another port";
	case EACCES:
		return "choose a port above 1023";
	default:
		return "give an address of this host, as 'ip address' lists them";
	}
}

static int start_listening(int fd, const struct sockaddr_storage *socket,
			   struct sockaddr_storage *bound, struct error *error)
{
	socklen_t size = sizeof(*bound);

	tcp_socket_set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
	if (socket->ss_family == AF_INET6)
		tcp_socket_set(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
	if (bind(fd, (const struct sockaddr *)socket, socket_address_size(socket)) == 0 &&
	    listen(fd, SOMAXCONN) == 0 && getsockname(fd, (struct sockaddr *)bound, &size) == 0)
		return 0;

	int err = -errno;
	struct address address = address_of_socket(LINK_TCP, socket);

	return error_set(error, err, "cannot listen on %s: %s; %s", address_text(&address).text,
			 strerror(-err), listen_advice(err));
}

int tcp_listen(struct loop *main_loop, const struct sockaddr_storage *socket,
	       link_request_fn *requested, void *context, struct link_listener **listener,
	       struct error *error)
{
	struct sockaddr_storage bound = {0};
	int fd = tcp_socket_open(socket->ss_family, error);
	int err = fd < 0 ? fd : start_listening(fd, socket, &bound, error);

	if (err < 0) {
		fd_close(&fd);
		return err;
	}

	struct tcp_listener *tcp = allocate(sizeof(*tcp));

	*tcp = (struct tcp_listener){
		.listener = {.destroy = listener_destroy, .bound = bound},
		.main_loop = main_loop,
		.requested = requested,
		.context = context,
		.fd = fd,
		.watch = {.accepted = on_accepted, .what = "a TCP connection"},
	};
	list_init(&tcp->callers);
	accept_watch_start(&tcp->watch, main_loop, fd);
	*listener = &tcp->listener;
	return 0;
}
