/* iwpmd, which reserves a TCP port for each iWARP listener, and tells peers where that is. */
#pragma once

#include "common/base/util.h"

/* Before each connect, the kernel waits this long for the peer's iwpmd to answer ours. */
#define PORT_MAPPER_WAIT (10 * SECOND)
#define PORT_MAPPER_ADVICE "run iwpmd on both hosts or on neither, and open UDP port 3935"

/* Blocks. Whether it runs on this host. */
bool port_mapper_runs(void);
