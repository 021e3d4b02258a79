/*
 * A host name may have several addresses, and a connection takes the first that answers. Before a
 * session chooses its export, this asks the rest, so that no race chooses between two servers.
 */
#pragma once

#include "client/lib/ctrl_conn.h"
#include "client/lib/opening.h"

struct address_probe;

/* Zeroed, it is one that has ended well. */
struct address_check {
	struct address_probe *probes;
	unsigned probe_count;
	struct found_export found;
	const struct destination *destination;
	struct wait_group asking;
	int result; /* a failure, if another address leads elsewhere */
	struct error error;
};

/* For a connection that has found that export. Defers `ended` if it has had to ask. */
void address_check_start(struct address_check *check, const struct ctrl_conn *ctrl,
			 const struct found_export *found, struct task *ended);
void address_check_cancel(struct address_check *check);
/* Once it has ended. */
void address_check_destroy(struct address_check *check);

static inline bool address_check_has_ended(const struct address_check *check)
{
	return check->asking.count == 0;
}
