/* Reaches the client of an attached device over its control socket. These calls block. */
#pragma once

#include <sys/types.h>

#include "client/device/device.h"

/*
 * Whether the process `client` answers on the device's control socket, and takes the requests
 * "restart" and "force-detach" there. If not, only signals reach it: it may have no control
 * socket, or hang.
 */
bool device_client_takes_requests(struct device device, pid_t client, uint64_t timeout);

/* Fails as caller_ask_at() does. */
int device_client_ask(struct device device, const char *request, uint64_t timeout,
		      struct error *error);
