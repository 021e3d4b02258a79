#include "client/lib/lease_file.h"

#include "common/base/log.h"

static int take_work(struct blocking_call *call, struct error *error)
{
	struct lease_file *file = container_of(call, struct lease_file, call);
	const struct lease_file_setup *setup = &file->setup;

	if (setup->is_resume)
		return lease_state_resume(&file->state, setup->state_store, &file->export,
					  setup->resume_epoch, error);
	return lease_state_take(&file->state, setup->state_store, &file->export, error);
}

static void take_done(struct blocking_call *call, int result, const struct error *error)
{
	struct lease_file *file = container_of(call, struct lease_file, call);
	struct resume_check *check = file->check;

	file->is_taken = result == 0;
	if (file->is_taken)
		resume_check_note_run(check, file->state.run);
	if (file->is_taken && file->setup.is_resume) {
		/* Nobody knows whether the earlier client had flushed. */
		flush_tracker_note_write(&check->flush_tracker);
		check->epoch = file->state.epoch;
		check->cache = file->state.cache;
		check->checkpoint = file->state.checkpoint;
	}
	file->setup.done(file->setup.context, result, error);
}

static int save_work(struct blocking_call *call, struct error *error)
{
	return lease_state_save(&container_of(call, struct lease_file, call)->state, error);
}

static void save_done(struct blocking_call *call, int result, const struct error *error)
{
	struct lease_file *file = container_of(call, struct lease_file, call);

	file->last_save_failed = result < 0;
	/* A file that is out of date refuses a resume, so it is safe to go on. */
	if (result < 0)
		log_warning("%s", error->text);
	file->setup.done(file->setup.context, 0, error);
}

static bool is_out_of_date(const struct lease_file *file, bool for_successor)
{
	const struct resume_check *check = file->check;
	const struct lease_state *state = &file->state;

	/* A failed save gets one more try, when a successor is about to need it. */
	if (for_successor && file->last_save_failed && !file->last_save_was_for_successor)
		return true;
	return state->epoch != check->epoch || !id_equal(&state->cache, &check->cache) ||
	       !id_equal(&state->checkpoint.branch, &check->checkpoint.branch) ||
	       (for_successor && state->checkpoint.serial != check->checkpoint.serial);
}

void lease_file_init(struct lease_file *file, const struct lease_file_setup *setup,
		     struct resume_check *check)
{
	*file = (struct lease_file){.setup = *setup, .check = check};
}

void lease_file_update(struct lease_file *file, bool for_successor)
{
	const struct resume_check *check = file->check;

	if (file->call.is_running)
		return;
	if (!file->is_taken) {
		file->export = check->export;
		blocking_call_start(&file->call, file->setup.main_loop, take_work, take_done);
	} else if (id_is_set(&check->instance) && is_out_of_date(file, for_successor)) {
		file->last_save_was_for_successor = for_successor;
		file->state.epoch = check->epoch;
		file->state.cache = check->cache;
		file->state.checkpoint = check->checkpoint;
		blocking_call_start(&file->call, file->setup.main_loop, save_work, save_done);
	}
}

bool lease_file_is_busy(const struct lease_file *file)
{
	return file->call.is_running;
}

const struct lease_state *lease_file_state(const struct lease_file *file)
{
	return file->is_taken ? &file->state : NULL;
}

void lease_file_close(struct lease_file *file, bool is_lease_free)
{
	bool never_had_lease = file->state.is_new && file->check->epoch == 0;

	lease_state_put_back(&file->state, is_lease_free || never_had_lease);
}
