/* What an operator asks of one export. The texts are borrowed. */
#pragma once

#include "server/access.h"
#include "server/backend/backend.h"
#include "server/filter/rate_limit.h"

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
	struct rate_limits limits;
	enum export_origin origin;
};

static inline int export_check_limits(enum data_path data_path, const struct rate_limits *limits,
				      struct error *error)
{
	if (data_path != DATA_PATH_ONE_SIDED || !rate_limits_are_set(limits))
		return 0;
	return error_set(error, -EINVAL,
			 "rate limits need the staged path, since the server never sees one-sided "
			 "I/O; drop them, or --data-path one-sided");
}
