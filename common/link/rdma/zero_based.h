/* Whether a device can address a region from 0, as a peer of the first release expects. */
#pragma once

#include "common/link/rdma/pd.h"

/*
 * Blocks. Some drivers accept such a region and then go by its true address, and no query says so.
 * So the first call for a device connects to `address`, which is its own, and tries.
 */
bool zero_based_works(struct ibv_context *verbs, const struct sockaddr_storage *address);
