/* Counts what the seeds have brought about, so that a run shows that it tested something. */
#pragma once

#include <stdint.h>

enum tally_kind {
	TALLY_OPERATIONS,
	TALLY_FAULTS,
	TALLY_RECONNECTS,
	TALLY_BLOCKS_REWRITTEN,
	TALLY_BLOCKS_LOST,
	TALLY_SYNCS_FAILED,
	TALLY_WRITERS_DISPLACED,
	TALLY_SESSIONS_RESUMED,
	TALLY_CLIENTS_FAILED,
	TALLY_HISTORIES_FORKED,
	TALLY_TAKEOVERS_REFUSED,
	TALLY_STARTS_ON_TWO_DISKS,
	TALLY_WINDOWS_WITHDRAWN,
	TALLY_KIND_COUNT
};

void tally(enum tally_kind kind, uint64_t count);
