/*
 * A server that waits for its disk takes no bytes meanwhile. The kernel would end the link for that
 * as it does for silence, so its limit is lifted while the peer's window is closed.
 */
#include <linux/tcp.h>
#include <netinet/in.h>

#include "common/link/tcp/tcp.h"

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

void tcp_patience_start(struct tcp_link *tcp, struct loop *main_loop)
{
	tcp->main_loop = main_loop;
	tcp->patience.expired = check;
	timer_start(&tcp->patience, main_loop, CHECK_INTERVAL);
}
