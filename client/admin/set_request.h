/* The request "set", which `bench` answers too. */
#pragma once

#include "common/cli/control/control.h"

/* `failure` is why the session has failed for good, or NULL. Logs the time-out that it accepts. */
int set_request_read(json_object *request, const char *failure, uint64_t *timeout,
		     struct error *error);
