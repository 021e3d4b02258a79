/* Start-up: opens the exports and the listeners, waiting for them where that may help. */
#pragma once

#include "server/daemon.h"

/* From outside the main loop, which it turns while it waits. -ECANCELED if told to stop. */
int daemon_start(struct daemon *daemon, const struct export_settings *exports, unsigned count,
		 struct error *error);
