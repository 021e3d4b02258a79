/* From an export's settings to an open export: its backend, its image note and its state. */
#pragma once

#include "server/daemon.h"

/*
 * Blocks, and may run on any thread. Check the access rules before it, and follow it with
 * export_start() or export_retire(). Fails as backend_open() does.
 */
int daemon_open_export(struct daemon *daemon, const struct export_settings *settings,
		       struct export **export, struct error *error);

/* What the smallest client pins, apart from any grant. */
uint64_t least_client_bytes(void);
