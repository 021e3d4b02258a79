#include "client/device/nbd/netlink.h"

#include <linux/nbd-netlink.h>
#include <netlink/genl/ctrl.h>
#include <netlink/genl/genl.h>

struct call {
	struct nl_sock *socket;
	struct nl_msg *message;
	int err;
};

/* Keeps the kernel's errno, which libnl would map to a coarser code of its own. */
static int on_kernel_error(struct sockaddr_nl *peer, struct nlmsgerr *reply, void *call)
{
	((struct call *)call)->err = reply->error;
	return NL_STOP;
}

static void call_free(struct call *call)
{
	nlmsg_free(call->message);
	nl_socket_free(call->socket);
}

static int call_begin(struct call *call, uint8_t command, unsigned index)
{
	int family = -1;

	*call = (struct call){nl_socket_alloc(), nlmsg_alloc(), -EIO};
	if (call->socket != NULL && call->message != NULL && genl_connect(call->socket) == 0)
		family = genl_ctrl_resolve(call->socket, NBD_GENL_FAMILY_NAME);
	if (family < 0) {
		call_free(call);
		return -ENODEV;
	}
	/* A message has room for a page, so no attribute here can fail to fit. */
	genlmsg_put(call->message, NL_AUTO_PORT, NL_AUTO_SEQ, family, 0, 0, command,
		    NBD_GENL_VERSION);
	nla_put_u32(call->message, NBD_ATTR_INDEX, index);
	nl_socket_modify_err_cb(call->socket, NL_CB_CUSTOM, on_kernel_error, call);
	return 0;
}

static int call_finish(struct call *call)
{
	if (nl_send_auto(call->socket, call->message) >= 0 && nl_wait_for_ack(call->socket) >= 0)
		call->err = 0;
	call_free(call);
	return call->err;
}

static void put_sockets(struct nl_msg *message, const struct nbd_netlink_device *device,
			const int *fds, unsigned count)
{
	struct nlattr *list = nla_nest_start(message, NBD_ATTR_SOCKETS);

	for (unsigned i = 0; i < count; i++) {
		struct nlattr *item = nla_nest_start(message, NBD_SOCK_ITEM);

		nla_put_u32(message, NBD_SOCK_FD, (uint32_t)fds[i]);
		nla_nest_end(message, item);
	}
	nla_nest_end(message, list);
	nla_put_string(message, NBD_ATTR_BACKEND_IDENTIFIER, device->backend);
	if (device->dead_seconds > 0)
		nla_put_u64(message, NBD_ATTR_DEAD_CONN_TIMEOUT, device->dead_seconds);
}

int nbd_netlink_probe(void)
{
	struct call call;
	int err = call_begin(&call, NBD_CMD_STATUS, 0);

	if (err == 0)
		call_free(&call);
	return err;
}

int nbd_netlink_connect(const struct nbd_netlink_device *device, const int *fds, unsigned count)
{
	struct call call;
	int err = call_begin(&call, NBD_CMD_CONNECT, device->index);

	if (err < 0)
		return err;
	nla_put_u64(call.message, NBD_ATTR_SIZE_BYTES, device->size);
	nla_put_u64(call.message, NBD_ATTR_BLOCK_SIZE_BYTES, device->block_bytes);
	nla_put_u64(call.message, NBD_ATTR_SERVER_FLAGS, device->flags);
	/* With one socket and no time-out, the kernel waits through any outage. */
	nla_put_u64(call.message, NBD_ATTR_TIMEOUT, 0);
	put_sockets(call.message, device, fds, count);
	return call_finish(&call);
}

int nbd_netlink_reconnect(const struct nbd_netlink_device *device, int fd)
{
	struct call call;
	int err = call_begin(&call, NBD_CMD_RECONFIGURE, device->index);

	if (err < 0)
		return err;
	put_sockets(call.message, device, &fd, 1);
	return call_finish(&call);
}

static int reconfigure(const struct nbd_netlink_device *device, int attribute, uint64_t value)
{
	struct call call;
	int err = call_begin(&call, NBD_CMD_RECONFIGURE, device->index);

	if (err < 0)
		return err;
	nla_put_string(call.message, NBD_ATTR_BACKEND_IDENTIFIER, device->backend);
	nla_put_u64(call.message, attribute, value);
	return call_finish(&call);
}

int nbd_netlink_resize(const struct nbd_netlink_device *device)
{
	return reconfigure(device, NBD_ATTR_SIZE_BYTES, device->size);
}

int nbd_netlink_set_dead_timeout(const struct nbd_netlink_device *device)
{
	return reconfigure(device, NBD_ATTR_DEAD_CONN_TIMEOUT, device->dead_seconds);
}

int nbd_netlink_set_timeout(const struct nbd_netlink_device *device, uint64_t seconds)
{
	return reconfigure(device, NBD_ATTR_TIMEOUT, seconds);
}

int nbd_netlink_disconnect(unsigned index)
{
	struct call call;
	int err = call_begin(&call, NBD_CMD_DISCONNECT, index);

	return err < 0 ? err : call_finish(&call);
}
