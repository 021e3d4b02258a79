/* What a running server answers on its control socket. Each handler's context is the daemon. */
#pragma once

#include "server/daemon.h"

extern const struct control_handler daemon_handlers[];

json_object *daemon_report(struct daemon *daemon);

/* reload.c: reads the config file and the key file again. `call` is NULL for a signal. */
void daemon_reload(struct daemon *daemon, struct control_call *call);
