/* The server's first lines: what it exports, and the client command to paste. */
#pragma once

#include "server/daemon/daemon.h"

/* A target by which a client reaches the export. With NULL, the address alone. */
void banner_target(const struct daemon *daemon, const struct export *export, char *target,
		   size_t size);
void banner_log(const struct daemon *daemon, const struct export *export);
void banner_log_listeners(const struct daemon *daemon);
