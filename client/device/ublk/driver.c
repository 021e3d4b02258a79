/* /dev/ublkbN: creates or recovers the device, and runs a ublk queue on each of the volume's. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/daemon/sectors.h"
#include "client/device/device.h"
#include "client/device/driver.h"
#include "client/device/ublk/abi.h"
#include "client/device/ublk/control.h"
#include "client/session/volume.h"
#include "common/base/log.h"

struct ublk_queue {
	/* Set by the owner. ended() is called last, on the queue's loop. */
	const struct volume *volume;
	int fd;
	uint16_t number;
	void (*ended)(struct ublk_queue *queue);
	void *owner;

	const struct ublksrv_io_desc *requests; /* by tag, written by the kernel */
	size_t mapped_bytes;
	struct ublk_tag *tags;
	unsigned live_count; /* tags that the kernel has not cancelled */
	struct task start;
};

/*
 * One ublk queue, on the loop of one of the volume's. Each tag has a fixed buffer in the pool, to
 * and from which the kernel copies, and is always either with the kernel or with the disk.
 */

struct ublk_tag {
	struct ublk_queue *queue;
	uint16_t number;
	void *buffer;
	struct completion fetched;
	struct disk_op op;
};

static const struct volume_queue *volume_queue_of(const struct ublk_queue *queue)
{
	return &queue->volume->queues[queue->number];
}

/* The loop submits all of a turn's commands with the system call in which it sleeps. */
static void give_to_kernel(struct ublk_tag *tag, uint32_t opcode, int result)
{
	struct ublk_queue *queue = tag->queue;
	struct ublksrv_io_cmd command = {queue->number, tag->number, result,
					 (uintptr_t)tag->buffer};
	struct io_uring_sqe *sqe = loop_sqe(volume_queue_of(queue)->loop);

	ublk_prepare(sqe, queue->fd, opcode, &command, sizeof(command));
	io_uring_sqe_set_data(sqe, &tag->fetched);
}

static void on_op_done(struct disk_op *op, int result)
{
	/* Other codes would mean something else to the block layer, such as "try again". */
	if (result < 0)
		result = result == -ENOSPC || result == -EDQUOT ? -ENOSPC : -EIO;
	else if (disk_op_has_payload(op))
		result = (int)op->length;
	give_to_kernel(container_of(op, struct ublk_tag, op), UBLK_U_IO_COMMIT_AND_FETCH_REQ,
		       result);
}

static bool translate_operation(uint32_t operation, enum disk_command *command)
{
	switch (operation) {
	case UBLK_IO_OP_READ:
		*command = DISK_READ;
		return true;
	case UBLK_IO_OP_WRITE:
		*command = DISK_WRITE;
		return true;
	case UBLK_IO_OP_FLUSH:
		*command = DISK_FLUSH;
		return true;
	case UBLK_IO_OP_DISCARD:
		*command = DISK_TRIM;
		return true;
	case UBLK_IO_OP_WRITE_ZEROES:
		*command = DISK_ZERO;
		return true;
	default:
		return false;
	}
}

static int translate(const struct ublksrv_io_desc *request, const struct volume *volume,
		     struct disk_op *op)
{
	uint32_t flags = request->op_flags;

	if (!translate_operation(ublksrv_get_op(request), &op->command))
		return -EOPNOTSUPP;
	op->flags = op->offset = op->length = 0;
	if (op->command == DISK_FLUSH)
		return 0;
	op->offset = request->start_sector * SECTOR_BYTES;
	op->length = request->nr_sectors * SECTOR_BYTES;
	if (op->length == 0 || !range_fits(op->offset, op->length, volume->size))
		return -EIO;
	if (!disk_command_modifies(op->command))
		return 0;
	if (flags & UBLK_IO_F_FUA)
		op->flags |= DISK_FUA;
	if ((flags & UBLK_IO_F_NOUNMAP) && op->command == DISK_ZERO)
		op->flags |= DISK_NO_HOLE;
	return volume->is_read_only ? -EIO : 0;
}

static void retire(struct ublk_queue *queue, int result)
{
	if (result != -ENODEV)
		log_limited(LOG_LEVEL_ERROR,
			    "the kernel refused a ublk command: %s; see dmesg, and use --frontend "
			    "nbd",
			    strerror(-result));
	if (--queue->live_count == 0)
		queue->ended(queue);
}

static void on_fetched(struct completion *completion, int result)
{
	struct ublk_tag *tag = container_of(completion, struct ublk_tag, fetched);
	struct ublk_queue *queue = tag->queue;

	if (result < 0) {
		retire(queue, result);
		return;
	}

	int err = translate(&queue->requests[tag->number], queue->volume, &tag->op);

	if (err < 0) {
		give_to_kernel(tag, UBLK_U_IO_COMMIT_AND_FETCH_REQ, err);
		return;
	}
	tag->op.data = tag->buffer;
	tag->op.done = on_op_done;
	disk_submit(volume_queue_of(queue)->disk, &tag->op);
}

/* The kernel accepts a queue's commands only from the thread that fetched first. */
static void fetch_all(struct task *task)
{
	struct ublk_queue *queue = container_of(task, struct ublk_queue, start);

	for (unsigned i = 0; i < queue->live_count; i++)
		give_to_kernel(&queue->tags[i], UBLK_U_IO_FETCH_REQ, 0);
}

static size_t table_bytes(unsigned depth)
{
	return round_up(depth * sizeof(struct ublksrv_io_desc), (uint64_t)getpagesize());
}

static int ublk_queue_open(struct ublk_queue *queue, const struct ublksrv_ctrl_dev_info *info)
{
	void *requests =
		mmap(NULL, table_bytes(info->queue_depth), PROT_READ, MAP_SHARED | MAP_POPULATE,
		     queue->fd, (off_t)(queue->number * table_bytes(UBLK_MAX_QUEUE_DEPTH)));

	if (requests == MAP_FAILED)
		return -errno;
	queue->requests = requests;
	queue->mapped_bytes = table_bytes(info->queue_depth);
	queue->live_count = info->queue_depth;
	queue->tags = allocate(info->queue_depth * sizeof(*queue->tags));
	for (uint16_t i = 0; i < info->queue_depth; i++)
		queue->tags[i] = (struct ublk_tag){
			.queue = queue,
			.number = i,
			.buffer = volume_queue_of(queue)->pool + (size_t)i * info->max_io_buf_bytes,
			.fetched.done = on_fetched,
		};
	return 0;
}

/* From any thread. It then runs until the device is stopped. */
static void ublk_queue_start(struct ublk_queue *queue)
{
	queue->start.run = fetch_all;
	loop_post(volume_queue_of(queue)->loop, &queue->start);
}

/* Harmless on one that was never opened. */
static void ublk_queue_close(struct ublk_queue *queue)
{
	if (queue->requests != NULL)
		munmap((void *)queue->requests, queue->mapped_bytes);
	free(queue->tags);
}

enum {
	POOLS_BYTES = 128 << 20, /* which the queues share */
	POOL_SHARE_MIN = 8 << 20,
	TAG_BYTES_MAX = 256 * 1024,
	TAG_BYTES_AMPLE = 64 * 1024,
	DEPTH_AMPLE = 64,
	SECTORS_WITHOUT_DATA_MAX = 1 << 21, /* 1 GiB for each discard or zeroing */
	RECOVERY_TRIES = 2000,
	RECOVERY_PAUSE_US = 20 * 1000,
	QUIESCE_TIMEOUT_MS = 5000,
	QUIESCE_PAUSE_US = 5 * 1000,
};

struct ublk_device {
	struct kernel_device *kdev;
	struct ublksrv_ctrl_dev_info info;
	int fd;
	struct ublk_queue queues[VOLUME_QUEUES_MAX];
	atomic_uint running_count;
	struct task all_ended;
	bool has_ended;
	struct task *released;
	struct job quiesce;
	struct task *suspended;
};

/* Each tag needs room for the largest request, since the kernel copies a write in unasked. */
static size_t pool_bytes(unsigned queue_count, unsigned queue_depth)
{
	uint64_t share = max_u64(POOLS_BYTES / queue_count, POOL_SHARE_MIN);
	uint64_t bytes = min_u64((uint64_t)queue_depth * TAG_BYTES_MAX, share);

	return max_u64(round_down(bytes, VOLUME_POOL_BYTES_MIN), VOLUME_POOL_BYTES_MIN);
}

static int probe(struct error *error)
{
	int err = ublk_check_opcodes();

	if (err == 0)
		return 0;
	if (err == -EOPNOTSUPP)
		return error_set(
			error, err,
			"this kernel's ublk driver is too old; boot Linux 6.4 or later, or "
			"use --frontend nbd");
	if (err == -ENOENT)
		return error_set(error, err,
				 "this kernel has no ublk driver (ublk_drv, in Debian's since "
				 "6.12); boot one that has, or use --frontend nbd");
	return error_set(error, err,
			 "cannot use /dev/ublk-control: %s; ublk needs Linux 6.4 or later with "
			 "io_uring allowed, so use --frontend nbd",
			 strerror(-err));
}

static struct device_info inspect(unsigned index)
{
	struct ublksrv_ctrl_dev_info info;
	char node[48];

	if (ublk_get_info(index, &info) < 0)
		return (struct device_info){0};
	/* A deleted device answers too, until its last user has closed it. */
	text_format(node, sizeof(node), "/sys/class/ublk-char/ublkc%u", index);

	bool is_dead = info.state == UBLK_S_DEV_DEAD, has_node = access(node, F_OK) == 0;

	return (struct device_info){
		.is_attached = !is_dead,
		.is_incomplete = is_dead && has_node,
		.is_deleted = is_dead && !has_node,
		.mark = info.ublksrv_flags,
		.queue_count = info.nr_hw_queues,
		.pool_bytes = (size_t)info.queue_depth * info.max_io_buf_bytes,
	};
}

static int refused(struct error *error, int err, const char *action, unsigned index)
{
	return error_set(error, err == -EBUSY ? -EIO : err,
			 "the kernel refuses to %s /dev/ublkb%u: %s; see dmesg", action, index,
			 strerror(-err));
}

static int remove_device(unsigned index, struct error *error)
{
	int err = inspect(index).is_incomplete ? ublk_delete_unstarted(index) : ublk_delete(index);

	return err < 0 ? refused(error, err, "remove", index) : 0;
}

/* Nothing of a ublk device outlives its removal. */
static void reset(unsigned index)
{
}

static size_t smallest_pool_bytes(const struct volume *volume)
{
	size_t smallest = SIZE_MAX;

	for (unsigned i = 0; i < volume->queue_count; i++)
		smallest = min_u64(smallest, volume->queues[i].pool_bytes);
	return smallest;
}

/* ublk takes only powers of two, so a stripe of 192 KiB becomes 64 KiB, which divides it. */
static uint8_t shift_of(uint32_t bytes, uint8_t lowest)
{
	return bytes == 0 ? lowest : (uint8_t)max_u64(__builtin_ctz(bytes), lowest);
}

static uint32_t discard_granularity(const struct kernel_device *kdev, uint32_t block_bytes)
{
	uint64_t bytes = round_up(kdev->volume->limits.discard_granularity, block_bytes);

	return (uint32_t)min_u64(max_u64(bytes, block_bytes),
				 (uint64_t)SECTORS_WITHOUT_DATA_MAX * SECTOR_BYTES);
}

static int set_params(const struct ublk_device *state)
{
	const struct kernel_device *kdev = state->kdev;
	const struct volume *volume = kdev->volume;
	uint8_t logical_shift = shift_of(kdev->sector_bytes, 0);
	uint8_t physical_shift = shift_of(volume->block_bytes, logical_shift);
	uint8_t minimal_shift = shift_of(volume->limits.minimum_io_size, physical_shift);
	struct ublk_params params = {
		.len = sizeof(params),
		.types = UBLK_PARAM_TYPE_BASIC |
			 (volume->is_read_only ? 0 : UBLK_PARAM_TYPE_DISCARD),
		.basic.attrs = UBLK_ATTR_VOLATILE_CACHE | UBLK_ATTR_FUA |
			       (volume->is_read_only ? UBLK_ATTR_READ_ONLY : 0) |
			       (volume->is_rotational ? UBLK_ATTR_ROTATIONAL : 0),
		.basic.logical_bs_shift = logical_shift,
		.basic.physical_bs_shift = physical_shift,
		.basic.io_min_shift = minimal_shift,
		.basic.io_opt_shift = shift_of(volume->limits.optimal_io_size, minimal_shift),
		.basic.max_sectors = state->info.max_io_buf_bytes / SECTOR_BYTES,
		.basic.dev_sectors = round_down(volume->size, kdev->sector_bytes) / SECTOR_BYTES,
		.discard.discard_granularity = discard_granularity(kdev, BIT(physical_shift)),
		.discard.max_discard_sectors = SECTORS_WITHOUT_DATA_MAX,
		.discard.max_write_zeroes_sectors = SECTORS_WITHOUT_DATA_MAX,
		.discard.max_discard_segments = 1,
	};

	return ublk_set_params(state->info.dev_id, &params);
}

static int create(struct ublk_device *state, struct error *error)
{
	const struct volume *volume = state->kdev->volume;
	unsigned index = state->kdev->device.index;
	size_t pool = smallest_pool_bytes(volume);
	/* In a small pool, requests shrink first, then the depth, then requests again. */
	uint64_t depth = min_u64(volume->queue_depth, max_u64(pool / TAG_BYTES_AMPLE, DEPTH_AMPLE));
	uint64_t tag_bytes = round_down(min_u64(pool / depth, TAG_BYTES_MAX), SECTOR_SIZE_MAX);

	state->info = (struct ublksrv_ctrl_dev_info){
		.nr_hw_queues = (uint16_t)volume->queue_count,
		.queue_depth = (uint16_t)depth,
		.max_io_buf_bytes = (uint32_t)tag_bytes,
		.dev_id = index,
		/* The kernel clears the flags that it does not support. */
		.flags = UBLK_F_USER_RECOVERY | UBLK_F_USER_RECOVERY_REISSUE | UBLK_F_UPDATE_SIZE |
			 UBLK_F_QUIESCE,
		.ublksrv_flags = device_mark(&volume->id),
	};

	int err = ublk_add(&state->info);

	if (err == -EEXIST)
		return error_set(error, -EBUSY, "/dev/ublkb%u is in use; pick another device",
				 index);
	if (err < 0)
		return refused(error, err, "create", index);
	err = set_params(state);
	if (err == 0)
		return 0;
	ublk_delete(index);
	return refused(error, err, "configure", index);
}

static int begin_recovery(struct ublk_device *state, struct error *error)
{
	const struct volume *volume = state->kdev->volume;
	struct ublksrv_ctrl_dev_info *info = &state->info;
	unsigned index = state->kdev->device.index;
	int err = ublk_get_info(index, info);

	if (err < 0)
		return refused(error, err, "describe", index);
	if (info->nr_hw_queues > volume->queue_count ||
	    (size_t)info->queue_depth * info->max_io_buf_bytes > smallest_pool_bytes(volume))
		return error_set(error, -ENOMEM,
				 "/dev/ublkb%u has more queues or buffers than this client could "
				 "get; restore the limits under which it was attached",
				 index);
	/* The kernel answers -EBUSY until it has cleaned up after the previous client. */
	for (int tries = 0; tries < RECOVERY_TRIES; tries++) {
		err = ublk_command(index, UBLK_U_CMD_START_USER_RECOVERY);
		if (err != -EBUSY)
			break;
		usleep(RECOVERY_PAUSE_US);
	}
	/* -EINVAL: an earlier client began the recovery, and then died too. */
	return err < 0 && err != -EINVAL ? refused(error, err, "recover", index) : 0;
}

static void ublk_device_free(struct ublk_device *state)
{
	for (unsigned i = 0; i < ARRAY_LENGTH(state->queues); i++)
		ublk_queue_close(&state->queues[i]);
	fd_close(&state->fd);
	if (state->released != NULL)
		loop_post(state->kdev->main_loop, state->released);
	free(state);
}

static void on_all_ended(struct task *task)
{
	struct ublk_device *state = container_of(task, struct ublk_device, all_ended);

	state->has_ended = true;
	if (state->released != NULL)
		ublk_device_free(state);
	else if (state->suspended == NULL)
		loop_post(state->kdev->main_loop, &state->kdev->ended);
}

static void on_queue_ended(struct ublk_queue *queue)
{
	struct ublk_device *state = queue->owner;

	if (--state->running_count == 0)
		loop_post(state->kdev->main_loop, &state->all_ended);
}

static int open_queues(struct ublk_device *state, struct error *error)
{
	char path[32];

	text_format(path, sizeof(path), "/dev/ublkc%u", state->info.dev_id);
	state->fd = open(path, O_RDWR | O_CLOEXEC);

	int err = state->fd < 0 ? -errno : 0;

	for (uint16_t i = 0; err == 0 && i < state->info.nr_hw_queues; i++) {
		state->queues[i] = (struct ublk_queue){
			.volume = state->kdev->volume,
			.fd = state->fd,
			.number = i,
			.ended = on_queue_ended,
			.owner = state,
		};
		err = ublk_queue_open(&state->queues[i], &state->info);
	}
	if (err == 0)
		return 0;
	if (!state->kdev->is_taken_back)
		ublk_delete(state->info.dev_id);
	return error_set(error, -EIO, "cannot map %s: %s; check that /dev is a devtmpfs", path,
			 strerror(-err));
}

/*
 * If a client dies with every tag of a queue taken, only a time-out tells the kernel. While the
 * client lives, a time-out has no effect, so it can be short.
 */
static void shorten_timeout(struct device device)
{
	int err = host_write_text(device_sysfs_path(device, "queue/io_timeout").text, "1000");

	if (err < 0)
		log_warning("cannot set the io_timeout of %s (%s), so a restart may pause I/O for "
			    "30s; make /sys writable",
			    device_path(device).text, strerror(-err));
}

static int start(struct ublk_device *state, struct error *error)
{
	struct kernel_device *kdev = state->kdev;
	unsigned index = state->info.dev_id;

	state->running_count = state->info.nr_hw_queues;
	for (unsigned i = 0; i < state->info.nr_hw_queues; i++)
		ublk_queue_start(&state->queues[i]);

	int err = ublk_command(index, kdev->is_taken_back ? UBLK_U_CMD_END_USER_RECOVERY
							  : UBLK_U_CMD_START_DEV);

	if (err < 0)
		return refused(error, err, "start", index);
	if (!kdev->is_taken_back)
		shorten_timeout(kdev->device);
	return 0;
}

static int bind_device(struct kernel_device *kdev, struct error *error)
{
	struct ublk_device *state = allocate(sizeof(*state));

	state->kdev = kdev;
	state->fd = -1;
	state->all_ended.run = on_all_ended;

	int err = kdev->is_taken_back ? begin_recovery(state, error) : create(state, error);

	if (err == 0)
		err = open_queues(state, error);
	if (err < 0) {
		ublk_device_free(state);
		return err;
	}
	kdev->state = state;
	return start(state, error);
}

/* Checks the driver's features, since a device can grow even if it was created without the flag. */
static int grow(struct kernel_device *kdev, uint64_t size, struct error *error)
{
	unsigned index = kdev->device.index;

	if (!(ublk_features() & UBLK_F_UPDATE_SIZE))
		return error_set(
			error, -EOPNOTSUPP,
			"the export has grown, but a ublk device needs Linux 6.16 or later "
			"to follow; detach %s and attach it again to use the new space",
			device_path(kdev->device).text);

	int err = ublk_update_size(index, size / SECTOR_BYTES);

	return err < 0 ? refused(error, err, "resize", index) : 0;
}

/* I/O waits without limit for a client that has died. */
static int update_timeout(struct kernel_device *kdev, struct error *error)
{
	return 0;
}

/* The queues are running already, since the kernel does not start a device without them. */
static void serve(struct kernel_device *kdev)
{
}

static void release(struct kernel_device *kdev, struct task *done)
{
	struct ublk_device *state = kdev->state;

	kdev->state = NULL;
	state->released = done;
	if (state->has_ended)
		ublk_device_free(state);
}

/* A quiesce cancels only idle tags, so it is repeated until the busy ones have been answered. */
static int quiesce_all_tags(const struct ublk_device *state)
{
	uint64_t deadline = clock_now() + QUIESCE_TIMEOUT_MS * MILLISECOND;

	while (state->running_count > 0) {
		if (clock_now() >= deadline)
			return -EBUSY;

		int err = ublk_quiesce(state->info.dev_id, QUIESCE_TIMEOUT_MS);

		if (err < 0)
			return err;
		usleep(QUIESCE_PAUSE_US);
	}
	return 0;
}

/* A quiesce cannot be undone, so the restart goes on even if it fails. */
static void quiesce(struct job *job)
{
	struct ublk_device *state = container_of(job, struct ublk_device, quiesce);
	struct device_text path = device_path(state->kdev->device);

	log_info("quiescing %s", path.text);

	int err = quiesce_all_tags(state);

	if (err == 0)
		log_info("quiesced %s", path.text);
	else if (err == -EBUSY)
		log_warning("%s still has requests in flight after %ds, so they will be issued "
			    "again; check the server and its disk",
			    path.text, QUIESCE_TIMEOUT_MS / 1000);
	else
		log_warning("the kernel refuses to quiesce %s (%s), so requests in flight will be "
			    "issued again; see dmesg",
			    path.text, strerror(-err));
}

static void on_quiesced(struct job *job)
{
	struct ublk_device *state = container_of(job, struct ublk_device, quiesce);

	loop_post(state->kdev->main_loop, state->suspended);
}

/* The kernel reissues every request that this program has fetched and not answered. */
static void suspend(struct kernel_device *kdev, struct task *done)
{
	struct ublk_device *state = kdev->state;

	if (!(state->info.flags & UBLK_F_QUIESCE)) {
		log_info(
			"requests in flight will be issued again; a device can be quiesced only if "
			"this version or a later one attached it, on Linux 6.16 or later");
		loop_post(kdev->main_loop, done);
		return;
	}
	state->suspended = done;
	state->quiesce = (struct job){.work = quiesce, .done = on_quiesced};
	loop_offload(kdev->main_loop, &state->quiesce);
}

const struct block_driver ublk_driver = {
	.node_prefix = "ublkb",
	.module = "ublk_drv",
	.pool_bytes = pool_bytes,
	.needs_all_queues = true,
	.probe = probe,
	.inspect = inspect,
	.remove = remove_device,
	.reset = reset,
	.bind = bind_device,
	.grow = grow,
	.update_timeout = update_timeout,
	.serve = serve,
	.release = release,
	.suspend = suspend,
};
