/* The names by which an operator may pick a client. */
#pragma once

#include "common/auth/keyring.h"
#include "common/json/json.h"
#include "common/wire/wire.h"

enum {
	/* "HOST (pid N) at ADDRESS as IDENTITY", which is for people only. */
	CLIENT_DESCRIPTION_BYTES = WIRE_HOLDER_BYTES + 192
};

struct client_names {
	char host[WIRE_HOLDER_BYTES]; /* as the client itself gives it */
	char address[64];
	char identity[IDENTITY_BYTES]; /* empty without authentication */
};

/* From the name in an OPEN, which is "HOST (pid N)". */
void client_names_take_host(struct client_names *names, const char *name);

void client_names_put(json_object *fields, const struct client_names *names);
/*
 * Reads those fields. State files that release 0.1.0 wrote lack them, so for those alone
 * the names come from the fixed format of `description`.
 */
struct client_names client_names_get(json_object *fields, const char *description);
