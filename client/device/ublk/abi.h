/* The kernel's ublk interface, as far as we use it. Older systems' headers lack parts of it. */
#pragma once

#include <liburing.h>
#include <string.h>
#include <sys/ioctl.h>

#include "common/base/util.h"

struct ublk_control_command {
	uint32_t index;
	uint16_t queue; /* UINT16_MAX: the whole device */
	uint16_t buffer_bytes;
	uint64_t buffer;
	uint64_t argument;
	uint64_t unused;
};

#define UBLK_GET_INFO _IOR('u', 0x02, struct ublk_control_command)
#define UBLK_ADD _IOWR('u', 0x04, struct ublk_control_command)
#define UBLK_DELETE _IOWR('u', 0x05, struct ublk_control_command)
#define UBLK_START _IOWR('u', 0x06, struct ublk_control_command)
#define UBLK_STOP _IOWR('u', 0x07, struct ublk_control_command)
#define UBLK_SET_PARAMETERS _IOWR('u', 0x08, struct ublk_control_command)
#define UBLK_BEGIN_RECOVERY _IOWR('u', 0x10, struct ublk_control_command)
#define UBLK_END_RECOVERY _IOWR('u', 0x11, struct ublk_control_command)
#define UBLK_U_CMD_GET_FEATURES _IOR('u', 0x13, struct ublk_control_command)
#define UBLK_DELETE_WITHOUT_WAITING _IOR('u', 0x14, struct ublk_control_command)
#define UBLK_U_CMD_UPDATE_SIZE _IOWR('u', 0x15, struct ublk_control_command)
#define UBLK_U_CMD_QUIESCE_DEV _IOWR('u', 0x16, struct ublk_control_command)

enum {
	UBLK_STATE_DEAD = 0,
	UBLK_FEATURE_RECOVERY = BIT(3),
	UBLK_FEATURE_REISSUE = BIT(4),
	UBLK_F_UPDATE_SIZE = BIT(10), /* both since Linux 6.16 */
	UBLK_F_QUIESCE = BIT(12),
	UBLK_QUEUE_DEPTH_MAX = 4096,
};

struct ublk_info {
	uint16_t queue_count;
	uint16_t queue_depth;
	uint16_t state;
	uint16_t padding0;
	uint32_t buffer_bytes;
	uint32_t index;
	int32_t process;
	uint32_t padding1;
	uint64_t features;
	uint64_t mark; /* ours to choose */
	uint64_t unused[3];
};

enum {
	UBLK_HAS_BASIC = BIT(0),
	UBLK_HAS_DISCARD = BIT(1),

	UBLK_READ_ONLY = BIT(0),
	UBLK_ROTATIONAL = BIT(1),
	UBLK_VOLATILE_CACHE = BIT(2),
	UBLK_TAKES_FUA = BIT(3),
};

struct ublk_parameters {
	uint32_t size;
	uint32_t parts;

	uint32_t attributes;
	uint8_t logical_shift, physical_shift, optimal_shift, minimal_shift;
	uint32_t max_sectors;
	uint32_t chunk_sectors;
	uint64_t sectors;
	uint64_t boundary_mask;

	uint32_t discard_alignment;
	uint32_t discard_granularity;
	uint32_t max_discard_sectors;
	uint32_t max_zero_sectors;
	uint16_t max_discard_segments;
	uint16_t padding[3];
};

struct ublk_io_command {
	uint16_t queue;
	uint16_t tag;
	int32_t result;
	uint64_t buffer;
};

#define UBLK_FETCH _IOWR('u', 0x20, struct ublk_io_command)
#define UBLK_COMMIT_AND_FETCH _IOWR('u', 0x21, struct ublk_io_command)

enum ublk_operation {
	UBLK_READ = 0,
	UBLK_WRITE = 1,
	UBLK_FLUSH = 2,
	UBLK_DISCARD = 3,
	UBLK_WRITE_ZEROES = 5,
};

enum {
	UBLK_OPERATION_MASK = 0xff,
	UBLK_FUA = BIT(13),
	UBLK_NO_UNMAP = BIT(15),
};

struct ublk_request {
	uint32_t operation_and_flags;
	uint32_t sector_count;
	uint64_t first_sector;
	uint64_t buffer;
};

static_assert(sizeof(struct ublk_control_command) == 32, "fixed by the kernel");
static_assert(sizeof(struct ublk_info) == 64, "fixed by the kernel");
static_assert(sizeof(struct ublk_parameters) == 64, "fixed by the kernel");
static_assert(sizeof(struct ublk_io_command) == 16, "fixed by the kernel");
static_assert(sizeof(struct ublk_request) == 24, "fixed by the kernel");

/* Fills a cleared entry. A control command needs an entry of 128 bytes. */
static inline void ublk_prepare(void *entry, int fd, uint32_t opcode, const void *command,
				size_t size)
{
	struct io_uring_sqe *sqe = entry;

	sqe->opcode = IORING_OP_URING_CMD;
	sqe->fd = fd;
	sqe->cmd_op = opcode;
	memcpy((uint8_t *)entry + offsetof(struct io_uring_sqe, cmd), command, size);
}
