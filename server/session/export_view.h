/* What sessions and connections know of their export. Only the export changes it. */
#pragma once

#include "common/wire/wire.h"
#include "server/filter/disk_stack.h"

struct export_view {
	const char *name;
	struct id instance;           /* new each time that the export is opened */
	struct id cache;              /* new when unflushed writes may have been lost */
	struct checkpoint checkpoint; /* the latest that is durable */
	struct disk_stack disks;
	bool demands_window;   /* --data-path one-sided: refuse a client that cannot have it */
	const char *needs_cpu; /* why one-sided access is withdrawn, as a clause; or NULL */
};

static inline bool export_view_offers_window(const struct export_view *view)
{
	return view->disks.backend->window.base != NULL && view->needs_cpu == NULL;
}
