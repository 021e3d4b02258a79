/*
 * The socket pairs between an NBD device and our listener.
 *
 * With one socket, the kernel waits for a reply without limit. With several, it hangs up a socket
 * on which a request has waited 30 s, and sends the request again on another. So we replace each
 * socket that the kernel hangs up, and an outage stays a pause. The listener's fence keeps the
 * first copy of a write from landing after the second.
 */
#pragma once

#include "client/device/driver.h"
#include "client/device/nbd/netlink.h"

struct nbd_sockets;

/* These block. They fill kdev->socket_fds, and close them again if they fail. */

int nbd_sockets_connect(struct kernel_device *kdev, const struct nbd_netlink_device *device);
/* For a device whose client has died. */
int nbd_sockets_reconnect(struct kernel_device *kdev, const struct nbd_netlink_device *device);
void nbd_sockets_close(struct kernel_device *kdev);

/* Blocks. Prepares to serve kdev->socket_fds. `device` is copied. */
int nbd_sockets_create(struct kernel_device *kdev, const struct nbd_netlink_device *device,
		       struct nbd_sockets **created);

/* The rest is for the main loop. */

/* Posts kdev->ended when the kernel disconnects the device. */
void nbd_sockets_serve(struct nbd_sockets *sockets);
/* Both free `sockets`, and post `done`. A hand-over leaves kdev->socket_fds open. */
void nbd_sockets_stop(struct nbd_sockets *sockets, struct task *done);
void nbd_sockets_hand_over(struct nbd_sockets *sockets, struct task *done);
