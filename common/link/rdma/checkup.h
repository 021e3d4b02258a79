/* The RDMA part of `doctor`. */
#pragma once

#include "common/doctor/findings.h"

/* Records a failure unless some address of this host can carry RDMA. Blocks. */
void rdma_checkup(struct findings *findings);
