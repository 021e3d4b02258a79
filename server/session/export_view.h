/* What sessions and connections know of their export. Only the export changes it. */
#pragma once

#include "common/wire/wire.h"
#include "server/filter/disk_stack.h"
#include "server/pins/pins.h"

struct export_view {
	const char *name;
	struct id instance;           /* new each time that the export is opened */
	struct id cache;              /* new when unflushed writes may have been lost */
	struct checkpoint checkpoint; /* the latest that is durable */
	struct disk_stack disks;
	struct pins *pins;
	bool demands_one_sided; /* --data-path one-sided: refuse a client that encrypts */
};
