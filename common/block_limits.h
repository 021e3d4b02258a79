/* A disk's sizes in bytes, as Linux shows them in /sys/block/NAME/queue. 0 means that it has none.
 */
#pragma once

#include <stdint.h>

struct block_limits {
	uint32_t logical_block_size; /* a file has none: its contents may be made for any */
	uint32_t physical_block_size;
	uint32_t minimum_io_size;
	uint32_t optimal_io_size;
	uint32_t discard_granularity;
};
