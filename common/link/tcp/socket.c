#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>

#include "common/link/tcp/tcp.h"

/* Heartbeats find a dead peer sooner. These find one dead connection among live ones. */
enum {
	PROBE_AFTER_SECONDS = 5,
	PROBE_EVERY_SECONDS = 1,
};

int tcp_socket_open(sa_family_t family, struct error *error)
{
	int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return error_set(error, -errno, "cannot open a TCP socket: %s; %s", strerror(errno),
				 errno == EAFNOSUPPORT ? "enable IPv6, or use an IPv4 address"
						       : "check 'ulimit -n' and free memory");
	return fd;
}

void tcp_socket_set(int fd, int level, int option, int value)
{
	setsockopt(fd, level, option, &value, sizeof(value));
}

void tcp_socket_tune(int fd)
{
	tcp_socket_set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
	tcp_socket_set(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, TCP_SILENCE_LIMIT_MS);
	tcp_socket_set(fd, IPPROTO_TCP, TCP_KEEPIDLE, PROBE_AFTER_SECONDS);
	tcp_socket_set(fd, IPPROTO_TCP, TCP_KEEPINTVL, PROBE_EVERY_SECONDS);
	tcp_socket_set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
}

int tcp_socket_explain(int code, struct error *error)
{
	switch (-code) {
	case ECONNREFUSED:
		return error_set(error, code,
				 "nothing listens on that TCP port; check the address, and that "
				 "the server runs with --listen tcp://");
	case EPIPE:
	case ECONNRESET:
		return error_set(error, -ECONNRESET,
				 "the peer closed the connection; its log may say why");
	case ETIMEDOUT:
		return error_set(error, code,
				 "the peer does not answer; check its host, the network and any "
				 "firewall");
	case EFAULT:
		return error_set(error, code,
				 "part of a mapped file is gone; check whether the export has "
				 "shrunk or its file system is full");
	default:
		return error_set(error, code,
				 "the connection failed: %s; check the address and the network",
				 strerror(-code));
	}
}

int tcp_socket_fill(int fd, void *bytes, size_t size, size_t *filled)
{
	while (*filled < size) {
		ssize_t count = recv(fd, (char *)bytes + *filled, size - *filled, 0);

		if (count <= 0)
			return count == 0 ? -ECONNRESET : -errno;
		*filled += (size_t)count;
	}
	return 0;
}

bool tcp_magic_matches(const char *bytes, size_t size)
{
	return memcmp(bytes, TCP_MAGIC, min_u64(size, TCP_MAGIC_BYTES)) == 0;
}

int tcp_socket_answer(int fd, const char *reason)
{
	struct tcp_answer answer = {
		.version = htobe32(TCP_FRAMING_VERSION),
		.verdict = htobe32(reason == NULL ? TCP_ACCEPTED : TCP_REJECTED),
	};

	memcpy(answer.magic, TCP_MAGIC, sizeof(answer.magic));
	if (reason != NULL)
		memcpy(answer.reason, reason, strnlen(reason, sizeof(answer.reason)));

	/* A new socket has room for it. */
	ssize_t count = send(fd, &answer, sizeof(answer), MSG_NOSIGNAL);

	if (count < 0)
		return -errno;
	return count == sizeof(answer) ? 0 : -ENOBUFS;
}
