/*
 * The part of <linux/ublk_cmd.h> that we use, under the kernel's names. The headers of Debian 12
 * and other supported systems are too old to have all of it.
 */
#pragma once

#include <string.h>
#include <sys/ioctl.h>

#include "common/base/util.h"
#include "common/loop/liburing.h"

struct ublksrv_ctrl_cmd {
	uint32_t dev_id;
	uint16_t queue_id; /* UINT16_MAX: the whole device */
	uint16_t len;      /* of the buffer at `addr` */
	uint64_t addr;
	uint64_t data[1];
	uint16_t dev_path_len;
	uint16_t pad;
	uint32_t reserved;
};

#define UBLK_U_CMD_GET_DEV_INFO _IOR('u', 0x02, struct ublksrv_ctrl_cmd)
#define UBLK_U_CMD_ADD_DEV _IOWR('u', 0x04, struct ublksrv_ctrl_cmd)
#define UBLK_U_CMD_DEL_DEV _IOWR('u', 0x05, struct ublksrv_ctrl_cmd)
#define UBLK_U_CMD_START_DEV _IOWR('u', 0x06, struct ublksrv_ctrl_cmd)
#define UBLK_U_CMD_STOP_DEV _IOWR('u', 0x07, struct ublksrv_ctrl_cmd)
#define UBLK_U_CMD_SET_PARAMS _IOWR('u', 0x08, struct ublksrv_ctrl_cmd)
#define UBLK_U_CMD_START_USER_RECOVERY _IOWR('u', 0x10, struct ublksrv_ctrl_cmd)
#define UBLK_U_CMD_END_USER_RECOVERY _IOWR('u', 0x11, struct ublksrv_ctrl_cmd)
#define UBLK_U_CMD_GET_FEATURES _IOR('u', 0x13, struct ublksrv_ctrl_cmd)
#define UBLK_U_CMD_DEL_DEV_ASYNC _IOR('u', 0x14, struct ublksrv_ctrl_cmd)
#define UBLK_U_CMD_UPDATE_SIZE _IOWR('u', 0x15, struct ublksrv_ctrl_cmd)
#define UBLK_U_CMD_QUIESCE_DEV _IOWR('u', 0x16, struct ublksrv_ctrl_cmd)

enum {
	UBLK_S_DEV_DEAD = 0,
	UBLK_F_USER_RECOVERY = BIT(3),
	UBLK_F_USER_RECOVERY_REISSUE = BIT(4),
	UBLK_F_UPDATE_SIZE = BIT(10), /* both since Linux 6.16 */
	UBLK_F_QUIESCE = BIT(12),
	UBLK_MAX_QUEUE_DEPTH = 4096,
};

struct ublksrv_ctrl_dev_info {
	uint16_t nr_hw_queues;
	uint16_t queue_depth;
	uint16_t state;
	uint16_t pad0;
	uint32_t max_io_buf_bytes;
	uint32_t dev_id;
	int32_t ublksrv_pid;
	uint32_t pad1;
	uint64_t flags;
	uint64_t ublksrv_flags; /* opaque to the kernel: holds device_mark() */
	uint32_t owner_uid;
	uint32_t owner_gid;
	uint64_t reserved1;
	uint64_t reserved2;
};

enum {
	UBLK_PARAM_TYPE_BASIC = BIT(0),
	UBLK_PARAM_TYPE_DISCARD = BIT(1),

	UBLK_ATTR_READ_ONLY = BIT(0),
	UBLK_ATTR_ROTATIONAL = BIT(1),
	UBLK_ATTR_VOLATILE_CACHE = BIT(2),
	UBLK_ATTR_FUA = BIT(3),
};

struct ublk_param_basic {
	uint32_t attrs;
	uint8_t logical_bs_shift;
	uint8_t physical_bs_shift;
	uint8_t io_opt_shift;
	uint8_t io_min_shift;
	uint32_t max_sectors;
	uint32_t chunk_sectors;
	uint64_t dev_sectors;
	uint64_t virt_boundary_mask;
};

struct ublk_param_discard {
	uint32_t discard_alignment;
	uint32_t discard_granularity;
	uint32_t max_discard_sectors;
	uint32_t max_write_zeroes_sectors;
	uint16_t max_discard_segments;
	uint16_t reserved0;
};

struct ublk_params {
	uint32_t len;
	uint32_t types;
	struct ublk_param_basic basic;
	struct ublk_param_discard discard;
	uint32_t padding; /* ours, so that the size is the same on 32-bit systems */
};

struct ublksrv_io_cmd {
	uint16_t q_id;
	uint16_t tag;
	int32_t result;
	uint64_t addr;
};

#define UBLK_U_IO_FETCH_REQ _IOWR('u', 0x20, struct ublksrv_io_cmd)
#define UBLK_U_IO_COMMIT_AND_FETCH_REQ _IOWR('u', 0x21, struct ublksrv_io_cmd)

enum {
	UBLK_IO_OP_READ = 0,
	UBLK_IO_OP_WRITE = 1,
	UBLK_IO_OP_FLUSH = 2,
	UBLK_IO_OP_DISCARD = 3,
	UBLK_IO_OP_WRITE_ZEROES = 5,
};

enum {
	UBLK_IO_F_FUA = BIT(13),
	UBLK_IO_F_NOUNMAP = BIT(15),
};

struct ublksrv_io_desc {
	uint32_t op_flags;
	uint32_t nr_sectors;
	uint64_t start_sector;
	uint64_t addr;
};

static inline uint8_t ublksrv_get_op(const struct ublksrv_io_desc *iod)
{
	return (uint8_t)iod->op_flags;
}

static_assert(sizeof(struct ublksrv_ctrl_cmd) == 32, "fixed by the kernel");
static_assert(sizeof(struct ublksrv_ctrl_dev_info) == 64, "fixed by the kernel");
static_assert(sizeof(struct ublk_params) == 64, "fixed by the kernel");
static_assert(sizeof(struct ublksrv_io_cmd) == 16, "fixed by the kernel");
static_assert(sizeof(struct ublksrv_io_desc) == 24, "fixed by the kernel");

/* Where struct io_uring_sqe has `cmd_op` and `cmd`, which liburing before 2.3 does not name. */
enum {
	SQE_CMD_OP_OFFSET = 8,
	SQE_CMD_OFFSET = 48,
};

/* Fills a cleared entry. A control command needs an entry of 128 bytes. */
static inline void ublk_prepare(void *entry, int fd, uint32_t opcode, const void *command,
				size_t size)
{
	struct io_uring_sqe *sqe = entry;

	sqe->opcode = IORING_OP_URING_CMD;
	sqe->fd = fd;
	memcpy((uint8_t *)entry + SQE_CMD_OP_OFFSET, &opcode, sizeof(opcode));
	memcpy((uint8_t *)entry + SQE_CMD_OFFSET, command, size);
}
