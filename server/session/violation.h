#pragma once

#include "common/wire/wire.h"

/* As wire_violation(). A client that broke the protocol is denied, since it would do so again. */
static inline int client_violation(struct error *error, const char *what)
{
	int err = wire_violation(error, what);

	error->verdict = VERDICT_DENIED;
	return err;
}
