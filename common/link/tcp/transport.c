#include "common/link/tcp/tcp.h"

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
