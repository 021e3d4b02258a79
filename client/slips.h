/* Parses targets and addresses, and suggests the right form for common mistakes. */
#pragma once

#include "common/link/address.h"

/* Like target_parse(). `server` is the first target's address, or NULL if this is the first. */
int slips_parse_target(const char *text, const struct address *server, struct target *target,
		       struct error *error);
/* Like address_parse(), for a command that is about a whole server. */
int slips_parse_address(const char *command, const char *text, struct address *address,
			struct error *error);
