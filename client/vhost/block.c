#include "client/vhost/block.h"

#include <endian.h>
#include <linux/virtio_config.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "common/base/log.h"

enum {
	SECTOR_BYTES = 512, /* requests count in these, whatever the disk's sectors are */
	CHUNK_BYTES = 256 * 1024,
	SEGMENTS_MAX = 126, /* with a header and a status, fills qemu's default ring */
	SECTORS_WITHOUT_DATA_MAX = 1 << 21,
};

/* It keeps no pointer into the guest's memory, which may be mapped anew while it is in flight. */
struct block_request {
	struct block_queue *queue; /* NULL unless it is in flight */
	struct list node;
	struct chain chain; /* with `offset` and `length`: the part that is in no chunk yet */
	uint64_t offset;
	uint32_t length;
	enum disk_command command;
	unsigned flags;
	unsigned chunk_count; /* on the disk */
	uint32_t written_bytes;
	uint64_t status_address;
	uint8_t status;
};

/* A part of a request, in whole pages of the pool. One without data takes a page too. */
struct block_chunk {
	struct disk_op op;
	struct block_request *request;
	struct chain chain;
	uint32_t pool_bytes;
};

#define for_each_queue(item, owner)                                                                \
	for (struct block_queue *item =                                                            \
		     (owner)->device->queues + ((owner) - (owner)->device->workers);               \
	     item < (owner)->device->queues + (owner)->device->queue_count;                        \
	     item += (owner)->device->volume->queue_count)

static bool has_feature(const struct block_device *device, unsigned number)
{
	return device->features >> number & 1;
}

uint64_t block_offered_features(const struct block_device *device)
{
	return UINT64_C(1) << VIRTIO_F_VERSION_1 | BIT(VIRTIO_RING_F_INDIRECT_DESC) |
	       BIT(VIRTIO_RING_F_EVENT_IDX) | BIT(VIRTIO_BLK_F_SEG_MAX) |
	       BIT(VIRTIO_BLK_F_BLK_SIZE) | BIT(VIRTIO_BLK_F_TOPOLOGY) | BIT(VIRTIO_BLK_F_MQ) |
	       BIT(VIRTIO_BLK_F_FLUSH) |
	       (device->volume->is_read_only
			? BIT(VIRTIO_BLK_F_RO)
			: BIT(VIRTIO_BLK_F_DISCARD) | BIT(VIRTIO_BLK_F_WRITE_ZEROES));
}

struct virtio_blk_config block_config(const struct block_device *device)
{
	const struct volume *volume = device->volume;
	uint32_t sector = device->sector_bytes;
	uint32_t physical =
		max_u64(volume->limits.physical_block_size ?: volume->block_bytes, sector);
	uint32_t least = max_u64(volume->limits.minimum_io_size, physical);
	uint32_t granule = max_u64(volume->limits.discard_granularity, physical);

	return (struct virtio_blk_config){
		.capacity = htole64(round_down(volume->size, sector) / SECTOR_BYTES),
		.seg_max = htole32(SEGMENTS_MAX),
		.blk_size = htole32(sector),
		.physical_block_exp = (uint8_t)__builtin_ctz(physical / sector),
		.min_io_size = htole16(min_u64(least / sector, UINT16_MAX)),
		.opt_io_size = htole32(volume->limits.optimal_io_size / sector),
		.wce = 1,
		.num_queues = htole16(BLOCK_QUEUES_MAX),
		.max_discard_sectors = htole32(SECTORS_WITHOUT_DATA_MAX),
		.max_discard_seg = htole32(1),
		.discard_sector_alignment = htole32(granule / SECTOR_BYTES),
		.max_write_zeroes_sectors = htole32(SECTORS_WITHOUT_DATA_MAX),
		.max_write_zeroes_seg = htole32(1),
		.write_zeroes_may_unmap = 1,
	};
}

static void signal_event(int fd)
{
	if (fd >= 0)
		eventfd_write(fd, 1);
}

static void break_device(struct block_queue *queue, const struct error *cause)
{
	struct block_device *device = queue->worker->device;

	if (atomic_exchange(&device->is_broken, true))
		return;
	error_set(&device->fault, -EPROTO,
		  "the device has stopped, since queue %td has %s; reset the guest, and check its "
		  "driver and that all its memory has share=on",
		  queue - device->queues, cause->text);
	log_limited(LOG_LEVEL_ERROR, "%s: %s", device->volume->name, device->fault.text);
	signal_event(queue->error_fd);
}

/* Requests. From here to the workers' tasks, all runs with the worker's lock held. */

static void finish(struct block_request *request)
{
	struct block_queue *queue = request->queue;
	struct error error;

	request->queue = NULL;
	queue->request_count--;
	if (!ring_is_mapped(&queue->ring))
		return;
	if (guest_memory_access(queue->ring.memory, GUEST_WRITE, request->status_address,
				&request->status, 1, &error) < 0)
		break_device(queue, &error);
	else
		ring_complete(&queue->ring, (uint16_t)(request - queue->requests),
			      request->written_bytes + 1);
}

/* False if the request must go no further. */
static bool move_data(struct block_request *request, struct chain *chain, enum guest_access access,
		      void *data, uint32_t length)
{
	struct block_queue *queue = request->queue;
	struct error error;

	if (!ring_is_mapped(&queue->ring))
		return false;
	if (chain_access(&queue->ring, chain, access, data, length, &error) == 0)
		return true;
	break_device(queue, &error);
	request->status = VIRTIO_BLK_S_IOERR;
	return false;
}

/* The plan_*() functions set the status, or else queue the request for the disk. */

static void plan_range(struct block_request *request, enum disk_command command, uint64_t sector,
		       uint64_t length)
{
	struct block_worker *worker = request->queue->worker;
	const struct volume *volume = worker->device->volume;
	bool modifies = disk_command_modifies(command);

	request->command = command;
	request->offset = sector * SECTOR_BYTES;
	request->length = (uint32_t)length;
	/* A driver that cannot flush expects no cache. */
	if (modifies && !has_feature(worker->device, VIRTIO_BLK_F_FLUSH))
		request->flags |= DISK_FUA;
	if (sector > UINT64_MAX / SECTOR_BYTES || length % SECTOR_BYTES != 0 ||
	    !range_fits(request->offset, length, volume->size) ||
	    (modifies && volume->is_read_only))
		request->status = VIRTIO_BLK_S_IOERR;
	else if (length > 0 || command == DISK_FLUSH)
		list_append(&worker->waiting, &request->node);
}

static void plan_erasure(struct block_request *request, enum disk_command command,
			 uint32_t payload_bytes)
{
	struct virtio_blk_discard_write_zeroes range;
	uint32_t known_flags = command == DISK_ZERO ? VIRTIO_BLK_WRITE_ZEROES_FLAG_UNMAP : 0;

	request->status = VIRTIO_BLK_S_UNSUPP;
	if (payload_bytes != sizeof(range) ||
	    !move_data(request, &request->chain, GUEST_READ, &range, sizeof(range)) ||
	    (le32toh(range.flags) & ~known_flags) ||
	    le32toh(range.num_sectors) > SECTORS_WITHOUT_DATA_MAX)
		return;
	request->status = VIRTIO_BLK_S_OK;
	if (command == DISK_ZERO && range.flags == 0)
		request->flags = DISK_NO_HOLE;
	plan_range(request, command, le64toh(range.sector),
		   (uint64_t)le32toh(range.num_sectors) * SECTOR_BYTES);
}

static void give_serial_number(struct block_request *request, uint32_t room)
{
	struct id_text id = id_text(&request->queue->worker->device->volume->id);

	request->written_bytes = (uint32_t)min_u64(room, VIRTIO_BLK_ID_BYTES);
	move_data(request, &request->chain, GUEST_WRITE, id.text, request->written_bytes);
}

static void plan(struct block_request *request, const struct chain_shape *shape)
{
	struct virtio_blk_outhdr header;
	uint32_t payload_bytes = shape->readable_bytes - sizeof(header);
	uint32_t room = shape->writable_bytes - 1;

	if (!move_data(request, &request->chain, GUEST_READ, &header, sizeof(header)))
		return;

	uint32_t type = le32toh(header.type);

	if (type == VIRTIO_BLK_T_IN && payload_bytes == 0)
		plan_range(request, DISK_READ, le64toh(header.sector), room);
	else if (type == VIRTIO_BLK_T_OUT && room == 0)
		plan_range(request, DISK_WRITE, le64toh(header.sector), payload_bytes);
	else if (type == VIRTIO_BLK_T_FLUSH)
		plan_range(request, DISK_FLUSH, 0, 0);
	else if (type == VIRTIO_BLK_T_DISCARD)
		plan_erasure(request, DISK_TRIM, payload_bytes);
	else if (type == VIRTIO_BLK_T_WRITE_ZEROES)
		plan_erasure(request, DISK_ZERO, payload_bytes);
	else if (type == VIRTIO_BLK_T_GET_ID && payload_bytes == 0)
		give_serial_number(request, room);
	else
		request->status = VIRTIO_BLK_S_UNSUPP;
}

static int check_request(const struct block_queue *queue, uint16_t head, struct chain_shape *shape,
			 struct error *error)
{
	int err = chain_measure(&queue->ring, chain_begin(&queue->ring, head), shape, error);

	if (err < 0)
		return err;
	if (queue->requests[head].queue != NULL)
		return error_set(error, -EPROTO, "a request that is in flight already");
	if (shape->readable_bytes < sizeof(struct virtio_blk_outhdr) || shape->writable_bytes == 0)
		return error_set(error, -EPROTO, "a request without a header or a status");
	return 0;
}

static void begin_request(struct block_queue *queue, uint16_t head, const struct chain_shape *shape)
{
	struct block_request *request = &queue->requests[head];

	*request = (struct block_request){
		.queue = queue,
		.chain = chain_begin(&queue->ring, head),
		.status_address = shape->last_address,
	};
	queue->request_count++;
	plan(request, shape);
	if (!list_is_linked(&request->node))
		finish(request);
}

/* Only those that wait now, so that no guest can keep the worker here. */
static int take_requests(struct block_queue *queue, struct error *error)
{
	int count = ring_count_available(&queue->ring, error);

	for (; count > 0; count--) {
		struct chain_shape shape;
		uint16_t head;

		if (ring_peek(&queue->ring, &head, error) < 0 ||
		    check_request(queue, head, &shape, error) < 0)
			return -EPROTO;
		ring_take(&queue->ring, head);
		begin_request(queue, head, &shape);
	}
	return count;
}

/* Chunks. */

static void on_chunk_done(struct disk_op *op, int result)
{
	struct block_request *request = container_of(op, struct block_chunk, op)->request;
	struct block_worker *worker = request->queue->worker;

	if (result < 0)
		request->status = VIRTIO_BLK_S_IOERR;
	op->node = (struct list){0};
	list_append(&worker->ended, &op->node);
	loop_defer(worker->volume_queue->loop, &worker->run);
}

static void end_chunk(struct block_worker *worker, struct block_chunk *chunk)
{
	struct block_request *request = chunk->request;
	struct disk_op *op = &chunk->op;

	if (op->command == DISK_READ && request->status == VIRTIO_BLK_S_OK &&
	    move_data(request, &chunk->chain, GUEST_WRITE, op->data, op->length))
		request->written_bytes += op->length;
	arena_give_back(&worker->arena, (size_t)(chunk - worker->chunks) * ARENA_PAGE_BYTES,
			chunk->pool_bytes);
	if (--request->chunk_count == 0 && !list_is_linked(&request->node))
		finish(request);
}

/* False if the pool has no space for it now. */
static bool start_chunk(struct block_worker *worker, struct block_request *request)
{
	bool has_data = request->command == DISK_READ || request->command == DISK_WRITE;
	uint32_t data_bytes = has_data ? (uint32_t)min_u64(request->length, CHUNK_BYTES) : 0;
	size_t place;

	if (!arena_take(&worker->arena, data_bytes ?: 1, &place))
		return false;

	struct block_chunk *chunk = &worker->chunks[place / ARENA_PAGE_BYTES];
	struct disk_op *op = &chunk->op;

	chunk->request = request;
	chunk->chain = request->chain;
	chunk->pool_bytes = data_bytes ?: 1;
	op->command = request->command;
	op->flags = request->flags;
	op->offset = request->offset;
	op->length = has_data ? data_bytes : request->length;
	op->data = worker->volume_queue->pool + place;
	op->done = on_chunk_done;
	request->offset += op->length;
	request->length -= op->length;
	request->chunk_count++;

	bool is_sound = move_data(request, &request->chain,
				  op->command == DISK_WRITE ? GUEST_READ : GUEST_CHECK, op->data,
				  data_bytes);

	if (request->length == 0 || !is_sound)
		list_remove(&request->node);
	if (is_sound)
		disk_submit(worker->volume_queue->disk, op);
	else
		end_chunk(worker, chunk);
	return true;
}

/* The workers' tasks. */

/* The watch is edge-triggered, so the event counter need never be read. */
static void on_kick(struct watch *watch, unsigned events)
{
	struct block_worker *worker = container_of(watch, struct block_queue, kicks)->worker;

	loop_defer(worker->volume_queue->loop, &worker->run);
}

static void update_kicks(struct block_queue *queue)
{
	if (queue->is_started && queue->new_kick_fd < 0)
		return;
	watch_stop(&queue->kicks);
	fd_close(&queue->kick_fd);
	queue->kick_fd = queue->new_kick_fd;
	queue->new_kick_fd = -1;
	if (queue->kick_fd >= 0)
		watch_start(&queue->kicks, queue->worker->volume_queue->loop, queue->kick_fd,
			    POLLIN);
}

static void serve_queue(struct block_queue *queue)
{
	struct block_worker *worker = queue->worker;
	struct error error;

	if (!queue->is_started || !queue->is_enabled || worker->device->is_broken ||
	    !ring_is_mapped(&queue->ring))
		return;
	if (take_requests(queue, &error) < 0)
		break_device(queue, &error);
	else if (!ring_await_kick(&queue->ring))
		loop_yield(worker->volume_queue->loop, &worker->run);
}

/* Returns whether every stopped queue is idle. */
static bool serve_queues(struct block_worker *worker)
{
	struct block_request *request;
	bool is_settled = true;

	for (struct disk_op *op; (op = list_pop(&worker->ended, struct disk_op, node)) != NULL;)
		end_chunk(worker, container_of(op, struct block_chunk, op));
	for_each_queue(queue, worker) {
		update_kicks(queue);
		serve_queue(queue);
	}
	do
		request = list_first(&worker->waiting, struct block_request, node);
	while (request != NULL && start_chunk(worker, request));
	for_each_queue(queue, worker) {
		if (ring_is_mapped(&queue->ring) && ring_publish(&queue->ring))
			signal_event(queue->call_fd);
		is_settled &= queue->is_started || queue->request_count == 0;
	}
	return is_settled;
}

static void run(struct task *task)
{
	struct block_worker *worker = container_of(task, struct block_worker, run);

	task_cancel(&worker->run);
	pthread_mutex_lock(&worker->lock);

	bool is_settled = !worker->device->is_paused && serve_queues(worker);

	pthread_mutex_unlock(&worker->lock);
	if (worker->is_settling && is_settled) {
		worker->is_settling = false;
		loop_post(worker->device->main_loop, &worker->answer);
	}
}

static void on_wake(struct task *task)
{
	run(&container_of(task, struct block_worker, wake)->run);
}

static void on_settle(struct task *task)
{
	struct block_worker *worker = container_of(task, struct block_worker, settle);

	worker->is_settling = true;
	run(&worker->run);
}

static void on_flush(struct task *task)
{
	struct block_worker *worker = container_of(task, struct block_worker, flush);

	disk_submit(worker->volume_queue->disk, &worker->device->flush);
}

/* A flush that fails has failed the session, which reports that. */
static void on_flushed(struct disk_op *op, int result)
{
	struct block_device *device = container_of(op, struct block_device, flush);

	loop_post(device->main_loop, &device->workers[0].answer);
}

/* The main loop's calls. */

static void on_answer(struct task *task)
{
	struct block_device *device = container_of(task, struct block_worker, answer)->device;

	wait_group_done(&device->answers, device->main_loop);
}

#define for_each_worker(item, device)                                                              \
	for (struct block_worker *item = (device)->workers;                                        \
	     item < (device)->workers + (device)->volume->queue_count; item++)

void block_lock(struct block_device *device)
{
	for_each_worker(worker, device)
		pthread_mutex_lock(&worker->lock);
}

void block_unlock(struct block_device *device)
{
	for_each_worker(worker, device) {
		pthread_mutex_unlock(&worker->lock);
		loop_post(worker->volume_queue->loop, &worker->wake);
	}
}

static int restart_requests(struct block_queue *queue, struct error *error)
{
	uint16_t *heads = allocate(queue->ring.size * sizeof(*heads));
	unsigned count = ring_start(&queue->ring, heads);
	struct chain_shape shape;
	int err = 0;

	for (unsigned i = 0; i < count && err == 0; i++) {
		err = check_request(queue, heads[i], &shape, error);
		if (err == 0)
			begin_request(queue, heads[i], &shape);
	}
	free(heads);
	return err;
}

void block_start_queue(struct block_queue *queue, int kick_fd)
{
	struct error error;

	fd_close(&queue->new_kick_fd);
	queue->new_kick_fd = kick_fd;
	if (queue->is_started)
		return;
	assert(queue->request_count == 0);
	free(queue->requests);
	queue->requests = allocate(queue->ring.size * sizeof(*queue->requests));
	queue->ring.has_event_index = has_feature(queue->worker->device, VIRTIO_RING_F_EVENT_IDX);
	queue->is_started = true;
	if (ring_map(&queue->ring, &error) < 0 || restart_requests(queue, &error) < 0)
		break_device(queue, &error);
	/* A predecessor may have been killed between a completion and its interrupt. */
	signal_event(queue->call_fd);
}

void block_stop_queue(struct block_queue *queue)
{
	struct block_device *device = queue->worker->device;
	bool is_any_started = false;

	queue->is_started = false;
	fd_close(&queue->new_kick_fd);
	for (unsigned i = 0; i < device->queue_count; i++)
		is_any_started |= device->queues[i].is_started;
	if (!is_any_started)
		device->is_broken = false;
}

void block_map_queues(struct block_device *device)
{
	struct error error;

	for (unsigned i = 0; i < device->queue_count; i++) {
		struct block_queue *queue = &device->queues[i];

		if (!queue->is_started)
			queue->ring.descriptors = NULL;
		else if (ring_is_mapped(&queue->ring) && ring_map(&queue->ring, &error) < 0)
			break_device(queue, &error);
	}
}

void block_abandon(struct block_device *device)
{
	for (unsigned i = 0; i < device->queue_count; i++) {
		struct block_queue *queue = &device->queues[i];

		block_stop_queue(queue);
		queue->ring = (struct ring){.memory = &device->memory};
		queue->is_enabled = false;
		fd_close(&queue->call_fd);
		fd_close(&queue->error_fd);
	}
	guest_memory_remove_all(&device->memory);
	shared_area_unmap(&device->memory.dirty_log);
	device->memory.is_logging = device->is_paused = false;
	device->features = 0;
}

void block_settle(struct block_device *device, struct task *done)
{
	device->answers = (struct wait_group){done, device->volume->queue_count};
	for_each_worker(worker, device)
		loop_post(worker->volume_queue->loop, &worker->settle);
}

void block_flush(struct block_device *device, struct task *done)
{
	device->answers = (struct wait_group){done, 1};
	device->flush = (struct disk_op){.command = DISK_FLUSH, .done = on_flushed};
	loop_post(device->workers[0].volume_queue->loop, &device->workers[0].flush);
}

void block_init(struct block_device *device, struct loop *main_loop, const struct volume *volume,
		uint32_t sector_bytes)
{
	device->volume = volume;
	device->main_loop = main_loop;
	device->sector_bytes = sector_bytes;
	for_each_worker(worker, device) {
		*worker = (struct block_worker){
			.device = device,
			.volume_queue = &volume->queues[worker - device->workers],
			.lock = PTHREAD_MUTEX_INITIALIZER,
			.run.run = run,
			.wake.run = on_wake,
			.settle.run = on_settle,
			.flush.run = on_flush,
			.answer.run = on_answer,
		};
		arena_init(&worker->arena, worker->volume_queue->pool_bytes);
		worker->chunks = allocate(worker->arena.page_count * sizeof(*worker->chunks));
		list_init(&worker->waiting);
		list_init(&worker->ended);
	}
	for (unsigned i = 0; i < BLOCK_QUEUES_MAX; i++)
		device->queues[i] = (struct block_queue){
			.ring.memory = &device->memory,
			.call_fd = -1,
			.error_fd = -1,
			.worker = &device->workers[i % volume->queue_count],
			.new_kick_fd = -1,
			.kick_fd = -1,
			.kicks.ready = on_kick,
		};
}

void block_destroy(struct block_device *device)
{
	for (unsigned i = 0; i < device->queue_count; i++)
		free(device->queues[i].requests);
	for_each_worker(worker, device) {
		arena_destroy(&worker->arena);
		free(worker->chunks);
	}
}
