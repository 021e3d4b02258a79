/* Connecting and listening over TCP, on the main loop. */
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/link/tcp/tcp.h"
#include "common/loop/loop.h"

/*
 * A server that waits for its disk takes no bytes meanwhile. The kernel would end the link for that
 * as it does for silence, so its limit is lifted while the peer's window is closed.
 */

#define CHECK_INTERVAL (TCP_SILENCE_LIMIT_MS * MILLISECOND / 3)

static bool is_window_closed(int fd)
{
	struct tcp_info info = {0};

	if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof(info)}) != 0)
		return false;
	return info.tcpi_snd_wnd == 0 || (info.tcpi_notsent_bytes > 0 && info.tcpi_unacked == 0);
}

static void check(struct timer *timer)
{
	struct tcp_link *tcp = container_of(timer, struct tcp_link, patience);

	tcp_socket_set(tcp->fd, IPPROTO_TCP, TCP_USER_TIMEOUT,
		       is_window_closed(tcp->fd) ? 0 : TCP_SILENCE_LIMIT_MS);
	timer_start(timer, tcp->main_loop, CHECK_INTERVAL);
}

/* Until the link is destroyed, it outlasts a peer that answers but takes no bytes. */
static void tcp_patience_start(struct tcp_link *tcp, struct loop *main_loop)
{
	tcp->main_loop = main_loop;
	tcp->patience.expired = check;
	timer_start(&tcp->patience, main_loop, CHECK_INTERVAL);
}

/* With nobody listening on a local port, the kernel may pick that very port as our source. */
static bool is_connected_to_itself(const struct tcp_link *tcp)
{
	struct sockaddr_storage local = {0};
	socklen_t size = sizeof(local);

	return getsockname(tcp->fd, (struct sockaddr *)&local, &size) == 0 &&
	       memcmp(&local, &tcp->link.info.peer, size) == 0;
}

/* Until the connection is made, send() gives EAGAIN or the reason why it never will be. */
static int send_request(struct tcp_link *tcp)
{
	ssize_t count = send(tcp->fd, &tcp->request, sizeof(tcp->request), MSG_NOSIGNAL);

	if (count < 0)
		return -errno;
	if (is_connected_to_itself(tcp))
		return -ECONNREFUSED;
	tcp->has_requested = true;
	return count == sizeof(tcp->request) ? 0 : -ENOBUFS;
}

static int explain_other_protocol(const struct tcp_link *tcp, struct error *error)
{
	if (memcmp(tcp->answer.magic, "NBDMAGIC", sizeof(tcp->answer.magic)) == 0)
		return error_set(error, -EPROTO,
				 "the peer is a plain NBD server, not rdma-nbd-server; check the "
				 "port, or use an NBD client");
	return error_set(error, -EPROTO,
			 "the peer is not rdma-nbd-server; check the address and the port");
}

static int judge_answer(const struct tcp_answer *answer, struct error *error)
{
	if (be32toh(answer->version) != TCP_FRAMING_VERSION)
		return error_set(error, -EPROTONOSUPPORT,
				 "the server uses TCP framing version %u and this client %d; "
				 "upgrade the older one",
				 be32toh(answer->version), TCP_FRAMING_VERSION);
	if (be32toh(answer->class) != TCP_ACCEPTED)
		return error_set(error, -ECONNABORTED, "%.*s", (int)sizeof(answer->reason),
				 answer->reason);
	return 0;
}

/* -EAGAIN means not yet. */
static int advance(struct tcp_link *tcp, unsigned events, struct error *error)
{
	int err = tcp->has_requested ? 0 : send_request(tcp);

	if (err == 0 && (events & ~(unsigned)POLLOUT) == 0)
		return -EAGAIN;
	if (err == 0)
		err = tcp_socket_fill(tcp->fd, &tcp->answer, sizeof(tcp->answer),
				      &tcp->answer_bytes);
	if (!tcp_magic_matches(tcp->answer.magic, tcp->answer_bytes))
		return explain_other_protocol(tcp, error);
	if (err == -ECONNRESET)
		return error_set(error, err,
				 "the peer hung up without an answer; check that it is "
				 "rdma-nbd-server, and see its log");
	if (err == -EAGAIN)
		return err;
	return err < 0 ? tcp_socket_explain(err, error) : judge_answer(&tcp->answer, error);
}

static void on_ready(struct watch *watch, unsigned events)
{
	struct tcp_link *tcp = container_of(watch, struct tcp_link, watch);
	struct error error;
	int err = advance(tcp, events, &error);

	if (err == -EAGAIN)
		return;
	watch_stop(watch);
	if (err < 0)
		tcp->owner->failed(tcp->owner_context, err, &error);
	else
		tcp->owner->connected(tcp->owner_context);
}

static int bind_source(int fd, const struct link_route *route, struct error *error)
{
	const struct sockaddr_storage *source = &route->source;

	if (source->ss_family == AF_UNSPEC)
		return 0;
	if (source->ss_family != route->peer.ss_family)
		return error_set(error, -EAFNOSUPPORT,
				 "one of the source and the server is IPv4 and the other IPv6; "
				 "give a source address of the server's kind");
	tcp_socket_set(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
	if (bind(fd, (const struct sockaddr *)source, socket_address_size(source)) == 0)
		return 0;

	int err = -errno;

	return error_set(error, err,
			 "cannot send from %s: %s; choose a source address of this host",
			 address_of_socket(LINK_TCP, source).host, strerror(-err));
}

static int start_connecting(int fd, const struct link_route *route, struct error *error)
{
	const struct sockaddr_storage *peer = &route->peer;
	int err = bind_source(fd, route, error);

	if (err < 0)
		return err;
	if (route->tos >= 0) {
		tcp_socket_set(fd, IPPROTO_IP, IP_TOS, route->tos);
		if (peer->ss_family == AF_INET6)
			tcp_socket_set(fd, IPPROTO_IPV6, IPV6_TCLASS, route->tos);
	}
	if (connect(fd, (const struct sockaddr *)peer, socket_address_size(peer)) != 0 &&
	    errno != EINPROGRESS)
		return tcp_socket_explain(-errno, error);
	return 0;
}

static int tcp_connect(struct loop *main_loop, const struct link_route *route,
		       const uint8_t private_data[LINK_PRIVATE_DATA_BYTES],
		       const struct link_setup *setup, struct link **link, struct error *error)
{
	int fd = tcp_socket_open(route->peer.ss_family, error);

	if (fd < 0)
		return fd;

	struct tcp_link *tcp = tcp_link_create(fd, &route->peer);
	int err = tcp_link_equip(tcp, setup, error);

	if (err == 0)
		err = start_connecting(fd, route, error);
	if (err < 0) {
		link_destroy(&tcp->link, NULL);
		return err;
	}
	memcpy(tcp->request.magic, TCP_MAGIC, sizeof(tcp->request.magic));
	tcp->request.version = htobe32(TCP_FRAMING_VERSION);
	memcpy(tcp->request.private_data, private_data, sizeof(tcp->request.private_data));
	tcp->owner = setup->owner;
	tcp->owner_context = setup->context;
	tcp->watch.ready = on_ready;
	watch_start(&tcp->watch, main_loop, fd, POLLIN | POLLOUT);
	tcp_patience_start(tcp, main_loop);
	*link = &tcp->link;
	return 0;
}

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
	struct list pending_conns; /* oldest first */
	unsigned pending_count;
};

/* A connection that has not yet sent its whole request. */
struct pending_conn {
	struct tcp_listener *listener;
	struct list node;
	int fd;
	struct sockaddr_storage peer;
	struct watch watch;
	struct timer timer;
	struct tcp_request request;
	size_t request_bytes;
};

static void pending_destroy(struct pending_conn *pending)
{
	watch_stop(&pending->watch);
	timer_stop(&pending->timer);
	fd_close(&pending->fd);
	list_remove(&pending->node);
	pending->listener->pending_count--;
	free(pending);
}

static void pending_dismiss(struct pending_conn *pending, const char *why)
{
	log_limited(LOG_LEVEL_WARNING, "closed a TCP connection from %s: %s",
		    address_of_socket(LINK_TCP, &pending->peer).host, why);
	pending_destroy(pending);
}

static void pending_hand_over(struct pending_conn *pending)
{
	struct tcp_listener *listener = pending->listener;
	struct tcp_link *tcp = tcp_link_create(pending->fd, &pending->peer);
	struct tcp_request request = pending->request;

	pending->fd = -1;
	pending_destroy(pending);
	listener->requested(listener->context, &tcp->link, request.private_data);
}

static void on_pending_ready(struct watch *watch, unsigned events)
{
	struct pending_conn *pending = container_of(watch, struct pending_conn, watch);
	struct tcp_request *request = &pending->request;
	int err = tcp_socket_fill(pending->fd, request, sizeof(*request), &pending->request_bytes);
	bool has_version = pending->request_bytes >= offsetof(struct tcp_request, private_data);

	if (!tcp_magic_matches(request->magic, pending->request_bytes)) {
		pending_dismiss(pending, "it is not rdma-nbd-client; check what uses this port");
	} else if (has_version && be32toh(request->version) != TCP_FRAMING_VERSION) {
		tcp_socket_answer(pending->fd, "the TCP framing differs; upgrade the older side");
		pending_dismiss(pending, "its TCP framing differs; upgrade the older side");
	} else if (err == 0) {
		pending_hand_over(pending);
	} else if (err != -EAGAIN) {
		pending_destroy(pending); /* a health check, or a client that gave up */
	}
}

static void on_pending_late(struct timer *timer)
{
	pending_dismiss(container_of(timer, struct pending_conn, timer),
			"it sent no request in time; if it is an NBD client, connect it to the "
			"socket of rdma-nbd-client instead");
}

static void on_accepted(struct accept_watch *watch, int fd, const struct sockaddr_storage *peer)
{
	struct tcp_listener *listener = container_of(watch, struct tcp_listener, watch);

	/* Dropping the newest would let idle connections lock everybody out. */
	if (listener->pending_count == CALLERS_MAX)
		pending_dismiss(list_first(&listener->pending_conns, struct pending_conn, node),
				"too many have sent no request; check what uses this port");

	struct pending_conn *pending = allocate(sizeof(*pending));

	*pending = (struct pending_conn){
		.listener = listener,
		.fd = fd,
		.peer = *peer,
		.watch.ready = on_pending_ready,
		.timer.expired = on_pending_late,
	};
	list_append(&listener->pending_conns, &pending->node);
	listener->pending_count++;
	watch_start(&pending->watch, listener->main_loop, fd, POLLIN);
	timer_start(&pending->timer, listener->main_loop, PRIVATE_DATA_TIME_LIMIT);
}

static void listener_destroy(struct link_listener *base, struct wait_group *group)
{
	struct tcp_listener *listener = container_of(base, struct tcp_listener, listener);

	list_for_each(pending, &listener->pending_conns, struct pending_conn, node)
		pending_destroy(pending);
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

static int tcp_listen(struct loop *main_loop, const struct sockaddr_storage *socket,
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
	list_init(&tcp->pending_conns);
	accept_watch_start(&tcp->watch, main_loop, fd);
	*listener = &tcp->listener;
	return 0;
}

/* Nothing is pinned, so any memory will do. */
static int tcp_try_mr(void *base, uint64_t size, unsigned uses, struct error *error)
{
	return 0;
}

const struct transport tcp_transport = {
	.resolve = address_resolve_all,
	.connect = tcp_connect,
	.listen = tcp_listen,
	.try_mr = tcp_try_mr,
};
