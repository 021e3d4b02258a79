/* Commands to /dev/ublk-control. Each call blocks, and has a ring of its own. */
#pragma once

#include "client/device/ublk/abi.h"

/* Fails with -EOPNOTSUPP if the driver is older than the opcodes that we use. */
int ublk_check_opcodes(void);
/* The driver's UBLK_F_* flags, or 0 if it is too old to report them. */
uint64_t ublk_features(void);
/* Fills in what the kernel has granted. Fails with -EEXIST if the index is taken. */
int ublk_add(struct ublksrv_ctrl_dev_info *info);
int ublk_get_info(unsigned index, struct ublksrv_ctrl_dev_info *info);
int ublk_set_params(unsigned index, struct ublk_params *params);
/* For START_DEV and the two steps of a recovery, on behalf of this process. */
int ublk_command(unsigned index, uint32_t opcode);
int ublk_update_size(unsigned index, uint64_t sectors);
/*
 * Holds new requests back until the next recovery, even if it fails, and cancels the tags that
 * have no request at this moment.
 */
int ublk_quiesce(unsigned index, unsigned timeout_ms);
/* Removes the disk. Its index comes free when the last user has closed it. */
int ublk_delete(unsigned index);
/* For a device with no disk. Waits up to a second for its index to come free. */
int ublk_delete_unstarted(unsigned index);
