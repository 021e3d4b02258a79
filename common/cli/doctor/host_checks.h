/* The checks of `doctor` that need no RDMA library. */
#pragma once

#include "common/findings.h"

void check_memlock(struct findings *findings);
void check_io_uring(struct findings *findings);
/* The nbd and ublk drivers, which only a client needs. */
void check_block_drivers(struct findings *findings);
