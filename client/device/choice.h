/* What `--frontend auto` means. */
#pragma once

#include "client/device/driver.h"

/*
 * The fastest driver that does everything: ublk if its devices can grow and be quiesced here, and
 * otherwise NBD, with the reason in the log. Blocks, and may load ublk's module.
 */
const struct block_driver *block_driver_choose(void);
