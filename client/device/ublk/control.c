#include "client/device/ublk/control.h"

#include <fcntl.h>
#include <unistd.h>

static int run_on_ring(struct io_uring *ring, int fd, uint32_t opcode,
		       const struct ublksrv_ctrl_cmd *command)
{
	/* DEL_DEV deletes the device and then waits for its last user, which we do not wait for. */
	struct __kernel_timespec limit = {.tv_sec = 1};
	struct io_uring_sqe *sqe = io_uring_get_sqe(ring);
	struct io_uring_cqe *cqe;

	if (sqe == NULL)
		return -EAGAIN;
	memset(sqe, 0, 2 * sizeof(*sqe));
	ublk_prepare(sqe, fd, opcode, command, sizeof(*command));

	int err = io_uring_submit(ring);

	if (err < 0)
		return err;
	do
		err = io_uring_wait_cqe_timeout(ring, &cqe,
						opcode == UBLK_U_CMD_DEL_DEV ? &limit : NULL);
	while (err == -EINTR);
	if (err < 0)
		return err == -ETIME ? 0 : err;
	return cqe->res;
}

static int run_with_argument(unsigned index, uint32_t opcode, void *buffer, uint16_t buffer_bytes,
			     uint64_t argument)
{
	struct ublksrv_ctrl_cmd command = {
		.dev_id = index,
		.queue_id = UINT16_MAX,
		.len = buffer_bytes,
		.addr = (uintptr_t)buffer,
		.data = {argument},
	};
	struct io_uring ring;
	int fd = open("/dev/ublk-control", O_RDWR | O_CLOEXEC);
	/* liburing 2.1 takes entries for 64 bytes long, which does no harm to a ring of one. */
	int err = fd < 0 ? -errno : io_uring_queue_init(1, &ring, IORING_SETUP_SQE128);

	if (fd >= 0 && err == 0) {
		err = run_on_ring(&ring, fd, opcode, &command);
		io_uring_queue_exit(&ring);
	}
	fd_close(&fd);
	return err;
}

static int run(unsigned index, uint32_t opcode, void *buffer, uint16_t buffer_bytes)
{
	return run_with_argument(index, opcode, buffer, buffer_bytes, (uint64_t)getpid());
}

/*
 * Sends an add with no buffer. A driver that knows the opcode complains of the buffer (-EINVAL). An
 * older one takes it for a command on an existing device, and does not find that (-ENODEV).
 */
int ublk_check_opcodes(void)
{
	int err = run(UINT32_MAX, UBLK_U_CMD_ADD_DEV, NULL, 0);

	if (err == -EINVAL)
		return 0;
	return err == -ENODEV ? -EOPNOTSUPP : err;
}

uint64_t ublk_features(void)
{
	uint64_t features = 0;

	run(UINT32_MAX, UBLK_U_CMD_GET_FEATURES, &features, sizeof(features));
	return features;
}

int ublk_add(struct ublksrv_ctrl_dev_info *info)
{
	return run(info->dev_id, UBLK_U_CMD_ADD_DEV, info, sizeof(*info));
}

int ublk_get_info(unsigned index, struct ublksrv_ctrl_dev_info *info)
{
	*info = (struct ublksrv_ctrl_dev_info){0};
	return run(index, UBLK_U_CMD_GET_DEV_INFO, info, sizeof(*info));
}

int ublk_set_params(unsigned index, struct ublk_params *params)
{
	return run(index, UBLK_U_CMD_SET_PARAMS, params, sizeof(*params));
}

int ublk_command(unsigned index, uint32_t opcode)
{
	return run(index, opcode, NULL, 0);
}

int ublk_update_size(unsigned index, uint64_t sectors)
{
	return run_with_argument(index, UBLK_U_CMD_UPDATE_SIZE, NULL, 0, sectors);
}

int ublk_quiesce(unsigned index, unsigned timeout_ms)
{
	return run_with_argument(index, UBLK_U_CMD_QUIESCE_DEV, NULL, 0, timeout_ms);
}

int ublk_delete(unsigned index)
{
	/* DEL_DEV would stop the device too, but while holding a lock that all devices share. */
	int err = ublk_command(index, UBLK_U_CMD_STOP_DEV);

	if (err == 0 && ublk_command(index, UBLK_U_CMD_DEL_DEV_ASYNC) < 0)
		err = ublk_command(index, UBLK_U_CMD_DEL_DEV);
	return err == -ENODEV ? 0 : err;
}

int ublk_delete_unstarted(unsigned index)
{
	int err = ublk_command(index, UBLK_U_CMD_DEL_DEV);

	return err == -ENODEV ? 0 : err;
}
