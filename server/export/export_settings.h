/* What an operator asks of one export. The texts are borrowed. */
#pragma once

#include "server/access.h"
#include "server/backend/backend.h"

enum export_origin {
	EXPORT_FROM_COMMAND_LINE,
	EXPORT_FROM_CONFIG,
	EXPORT_ADDED, /* a restart forgets it */
};

struct export_settings {
	const char *name;
	struct backend_settings backend;
	unsigned writers;
	struct access_rules access;
	enum export_origin origin;
};
