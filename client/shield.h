/*
 * Keeps a client going when memory is short: reclaim may wait for write-back to its disk, so its
 * own allocations must not wait for reclaim's I/O, and killing it would free nothing.
 */
#pragma once

#include "common/base/util.h"

struct shield {
	char inherited_score[16]; /* oom_score_adj */
};

/* For this thread and those that it starts. Fails without CAP_SYS_RESOURCE. */
int shield_raise(struct shield *shield);
/* For the moment in which this thread starts another program, which would inherit the shield. */
void shield_lower(const struct shield *shield);
