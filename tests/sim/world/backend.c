#include "tests/sim/world/backend.h"

#include <stdlib.h>
#include <string.h>

#include "tests/sim/world/medium.h"

struct sim_backend {
	struct backend backend;
	struct holding holding;
	struct backend_faults *faults;
	unsigned disk_count;
};

struct sim_disk {
	struct disk disk;
	struct holding holding;
	struct sim_backend *backend;
	struct loop *loop;
	struct list works;
};

struct work {
	struct list node;
	struct sim_disk *disk;
	struct disk_op *op;
	moment submitted;
	uint32_t done_bytes;
	int result;
	struct timer timer;
	struct task report;
};

static int make_durable(struct sim_backend *sim, uint64_t offset, uint64_t length, moment as_of)
{
	if (sim->faults->fails_next_sync && !sim->backend.is_volatile) {
		sim->faults->fails_next_sync = false;
		sim->backend.fatal_error = BACKEND_SYNC_FAILED;
		sim->faults->sync_failed();
	}
	if (sim->backend.fatal_error != BACKEND_OK)
		return -EIO;
	medium_make_durable((unsigned)(offset / medium.block_bytes),
			    (unsigned)(length / medium.block_bytes), as_of);
	return 0;
}

/* Moves the data, often in more than one step. */
static void move_some(struct work *work)
{
	const struct disk_op *op = work->op;
	uint32_t left = op->length - work->done_bytes;
	uint32_t size = chance_one_in(4) ? (uint32_t)min_u64(left, medium.block_bytes) : left;
	uint8_t *place = medium.bytes + op->offset + work->done_bytes;

	if (op->command == DISK_READ)
		memcpy((uint8_t *)op->data + work->done_bytes, place, size);
	else if (op->command == DISK_WRITE)
		memcpy(place, (uint8_t *)op->data + work->done_bytes, size);
	else
		memset(place, 0, size);
	if (op->command != DISK_READ)
		medium_note_write(place, size);
	work->done_bytes += size;
}

static bool has_data_to_move(const struct work *work)
{
	enum disk_command command = work->op->command;

	return (command == DISK_READ || command == DISK_WRITE || command == DISK_ZERO) &&
	       work->done_bytes < work->op->length &&
	       work->disk->backend->backend.fatal_error == BACKEND_OK;
}

static int conclude(struct work *work)
{
	struct sim_backend *sim = work->disk->backend;
	struct disk_op *op = work->op;

	if (sim->backend.fatal_error != BACKEND_OK)
		return -EIO;
	if (op->command == DISK_FLUSH)
		return make_durable(sim, 0, sim->backend.size, work->submitted);
	if (op->flags & DISK_FUA)
		return make_durable(sim, op->offset, op->length, medium.now);
	if (op->command == DISK_EXTENTS) {
		*(struct disk_extent *)op->data = (struct disk_extent){op->length, 0};
		op->extent_count = 1;
	}
	return 0;
}

static void schedule_step(struct work *work)
{
	uint64_t slow_until = work->disk->backend->faults->slow_until;
	uint64_t delay =
		chance_scale(MICROSECOND, chance_one_in(16) ? 100 * MILLISECOND : MILLISECOND);

	if (slow_until > world_now() && chance_one_in(3))
		delay += slow_until - world_now();
	world_schedule(&work->timer, delay);
}

static void step(struct timer *timer)
{
	struct work *work = container_of(timer, struct work, timer);

	if (has_data_to_move(work)) {
		move_some(work);
		schedule_step(work);
	} else {
		work->result = conclude(work);
		loop_signal(work->disk->loop, &work->report);
	}
}

static void work_destroy(struct work *work)
{
	timer_stop(&work->timer);
	task_cancel(&work->report);
	list_remove(&work->node);
	free(work);
}

static void report(struct task *task)
{
	struct work *work = container_of(task, struct work, report);
	struct disk_op *op = work->op;
	int result = work->result;

	work_destroy(work);
	op->done(op, result);
}

static void submit(struct disk *base, struct disk_op *op)
{
	struct sim_disk *disk = container_of(base, struct sim_disk, disk);
	struct work *work = world_allocate(sizeof(*work));

	require(loop_is_current(disk->loop), "a disk is used from another thread");
	require(range_fits(op->offset, op->length, disk->backend->backend.size),
		"I/O beyond the end");
	*work = (struct work){
		.disk = disk,
		.op = op,
		.submitted = medium.now,
		.timer.expired = step,
		.report.run = report,
	};
	list_append(&disk->works, &work->node);
	schedule_step(work);
}

/* A dead server's writes may still land, but its lock keeps a successor waiting until they have. */
static void reclaim_disk(struct holding *holding, enum ending ending)
{
	struct sim_disk *disk = container_of(holding, struct sim_disk, holding);

	list_for_each(work, &disk->works, struct work, node) {
		require(ending != ENDING_EXIT, "a disk is closed with I/O in flight");
		if (has_data_to_move(work) && chance_one_in(2))
			move_some(work);
		work_destroy(work);
	}
	disk->backend->disk_count--;
	list_remove(&holding->node);
	free(disk);
}

static struct sim_backend *sim_of(struct backend *backend)
{
	return container_of(backend, struct sim_backend, backend);
}

static struct disk *open_disk(struct backend *backend, struct loop *loop)
{
	struct sim_disk *disk = world_allocate(sizeof(*disk));

	*disk = (struct sim_disk){.disk.submit = submit, .backend = sim_of(backend), .loop = loop};
	disk->backend->disk_count++;
	list_init(&disk->works);
	process_hold(&disk->holding, "an open disk", reclaim_disk);
	return &disk->disk;
}

static void close_disk(struct disk *disk)
{
	reclaim_disk(&container_of(disk, struct sim_disk, disk)->holding, ENDING_EXIT);
}

static int sync_backend(struct backend *backend)
{
	return make_durable(sim_of(backend), 0, backend->size, medium.now);
}

static void check_size(struct backend *backend)
{
}

static void reclaim_backend(struct holding *holding, enum ending ending)
{
	struct sim_backend *sim = container_of(holding, struct sim_backend, holding);

	require(sim->disk_count == 0, "a store is closed before its disks");
	list_remove(&holding->node);
	free(sim);
}

static void close_backend(struct backend *backend)
{
	reclaim_backend(&sim_of(backend)->holding, ENDING_EXIT);
}

struct backend *sim_backend_open(const struct id *id, enum window_kind window,
				 struct backend_faults *faults)
{
	static const struct backend_ops ops = {
		.open_disk = open_disk,
		.close_disk = close_disk,
		.sync = sync_backend,
		.check_size = check_size,
		.close = close_backend,
	};
	struct sim_backend *sim = world_allocate(sizeof(*sim));

	sim->backend.ops = &ops;
	sim->backend.id = *id;
	sim->backend.size = (uint64_t)medium.block_bytes * medium.block_count;
	sim->backend.block_bytes = 512;
	sim->backend.is_volatile = window == WINDOW_WRITES;
	sim->backend.window.base = window != WINDOW_NONE ? medium.bytes : NULL;
	sim->backend.window.is_writable = window == WINDOW_WRITES;
	sim->faults = faults;
	process_hold(&sim->holding, "an open store", reclaim_backend);
	return &sim->backend;
}
