#include <netinet/in.h>
#include <string.h>

#include "common/link/tcp/tcp.h"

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

static int explain_stranger(const struct tcp_link *tcp, struct error *error)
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
	if (be32toh(answer->verdict) != TCP_ACCEPTED)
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
		return explain_stranger(tcp, error);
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

int tcp_connect(struct loop *main_loop, const struct link_route *route,
		const uint8_t private_data[LINK_PRIVATE_DATA_BYTES], const struct link_setup *setup,
		struct link **link, struct error *error)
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
