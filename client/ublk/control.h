/* Commands to /dev/ublk-control. Each call blocks, and has a ring of its own. */
#pragma once

#include "client/ublk/abi.h"

/* Fills in what the kernel has granted. Fails with -EEXIST if the index is taken. */
int ublk_add(struct ublk_info *info);
int ublk_get_info(unsigned index, struct ublk_info *info);
int ublk_set_parameters(unsigned index, struct ublk_parameters *parameters);
/* For UBLK_START and the two steps of a recovery, on behalf of this process. */
int ublk_command(unsigned index, uint32_t opcode);
/* Removes the disk. Its index comes free when the last user has closed it. */
int ublk_delete(unsigned index);
