#include "tests/sim/world/backend.h"

#include <stdlib.h>
#include <string.h>

#include "tests/sim/world/connection.h"
#include "tests/sim/world/medium.h"

struct sim_backend {
	struct backend backend;
	struct holding holding;
	struct backend_faults *faults;
	unsigned disk_count;

	struct loop *watching_loop; /* or NULL */
	struct task hear_of_open, *opened;
	bool has_queued_open;
	bool has_holes;
	unsigned mapped_count;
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

static void drop_pages(const struct backend *backend, const struct disk_op *op)
{
	const struct backend_pinning *pinning = &backend->pinning;

	if (pinning->mode != PIN_NOTHING && !pinning->keeps_pages)
		sim_mrs_orphan(round_down(op->offset, pinning->folio_bytes),
			       round_up(op->offset + op->length, pinning->folio_bytes));
}

/* Moves the data, often in more than one step. */
static void move_some(struct work *work)
{
	const struct disk_op *op = work->op;
	uint32_t left = op->length - work->done_bytes;
	uint32_t size = chance_one_in(4) ? (uint32_t)min_u64(left, medium.block_bytes) : left;
	uint8_t *place = medium.bytes + op->offset + work->done_bytes;

	if (op->command == DISK_ZERO)
		drop_pages(&work->disk->backend->backend, op);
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
	if (op->command == DISK_TRIM)
		drop_pages(&sim->backend, op);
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

/* Pins. */

static void hear_of_open(struct task *task)
{
	struct sim_backend *sim = container_of(task, struct sim_backend, hear_of_open);

	sim->has_queued_open = false;
	sim->backend.was_opened = true;
	loop_defer(sim->watching_loop, sim->opened);
}

void sim_backend_open_elsewhere(struct backend *backend, bool drops_pages)
{
	struct sim_backend *sim = sim_of(backend);

	if (sim->watching_loop != NULL) {
		sim->has_queued_open = true;
		loop_signal(sim->watching_loop, &sim->hear_of_open);
	}
	if (drops_pages) {
		sim->has_holes = true;
		sim_mrs_orphan(0, backend->size);
	}
}

static int watch(struct backend *backend, struct loop *loop, struct task *opened,
		 struct error *error)
{
	int err = shortage_strikes("watch the source", error);

	if (err == 0) {
		sim_of(backend)->watching_loop = loop;
		sim_of(backend)->opened = opened;
	}
	return err;
}

static void unwatch(struct backend *backend, bool is_last)
{
	struct sim_backend *sim = sim_of(backend);

	task_cancel(&sim->hear_of_open);
	sim->watching_loop = NULL;
	sim->has_queued_open = false;
	backend->was_opened = false;
}

static bool may_have_been_opened(struct backend *backend)
{
	return sim_of(backend)->has_queued_open || backend->was_opened || chance_one_in(64);
}

static int begin_pins(struct backend *backend, struct error *error)
{
	struct sim_backend *sim = sim_of(backend);

	require(sim->watching_loop != NULL, "pins begin on a source that is not watched");
	if (world_now() < sim->faults->shared_until)
		return error_set(error, -EAGAIN, "another program has it open");
	sim->has_holes = false;
	return 0;
}

static void end_pins(struct backend *backend, bool has_unsure_writes)
{
	struct sim_backend *sim = sim_of(backend);

	if (has_unsure_writes && sim->has_holes && backend->fatal_error == BACKEND_OK) {
		backend->fatal_error = BACKEND_PAGES_DROPPED;
		sim->faults->pages_dropped();
	}
}

static int map_part(struct backend *backend, uint64_t offset, uint32_t bytes, bool holes_are_cached,
		    void **base, struct error *error)
{
	bool is_cold = backend->pinning.mode == PIN_HOT_PARTS && chance_one_in(8);
	int err = shortage_strikes("map the source", error);

	require(bytes > 0 && range_fits(offset, bytes, backend->size), "a part is beyond the end");
	*base = err < 0 || is_cold ? NULL : medium.bytes + offset;
	sim_of(backend)->mapped_count += *base != NULL;
	return err;
}

static void unmap_part(struct backend *backend, void *base, uint32_t bytes)
{
	require(!sim_mrs_overlap(base, bytes), "a part is unmapped while it is registered");
	sim_of(backend)->mapped_count--;
}

/* Its life. */

static void reclaim_backend(struct holding *holding, enum ending ending)
{
	struct sim_backend *sim = container_of(holding, struct sim_backend, holding);

	require(sim->disk_count == 0, "a store is closed before its disks");
	require(ending != ENDING_EXIT || (sim->mapped_count == 0 && sim->watching_loop == NULL),
		"leak: a store is closed while it is mapped or watched");
	task_cancel(&sim->hear_of_open);
	list_remove(&holding->node);
	free(sim);
}

static void close_backend(struct backend *backend)
{
	reclaim_backend(&sim_of(backend)->holding, ENDING_EXIT);
}

struct backend *sim_backend_open(const struct id *id, const struct backend_pinning *pinning,
				 struct backend_faults *faults)
{
	static const struct backend_ops ops = {
		.open_disk = open_disk,
		.close_disk = close_disk,
		.sync = sync_backend,
		.check_size = check_size,
		.close = close_backend,
		.watch = watch,
		.unwatch = unwatch,
		.may_have_been_opened = may_have_been_opened,
		.begin_pins = begin_pins,
		.end_pins = end_pins,
		.map_part = map_part,
		.unmap_part = unmap_part,
	};
	struct sim_backend *sim = world_allocate(sizeof(*sim));

	sim->backend.ops = &ops;
	sim->backend.id = *id;
	sim->backend.size = (uint64_t)medium.block_bytes * medium.block_count;
	sim->backend.block_bytes = 512;
	sim->backend.is_volatile = pinning->is_writable;
	sim->backend.pinning = *pinning;
	sim->hear_of_open.run = hear_of_open;
	sim->faults = faults;
	process_hold(&sim->holding, "an open store", reclaim_backend);
	return &sim->backend;
}
