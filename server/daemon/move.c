/*
 * Moves an export to another source while it is in use.
 *
 * It copies in rounds. Each copies again what has changed behind it, goes on by a quota, and syncs.
 * Writers get the same quota, which shrinks while rounds are slow, so the last round is short. That
 * one runs with I/O paused. Then one save of the export's state file makes the new source the
 * export's: before it a restart finds the old source, and after it the new one.
 */
#include <inttypes.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "server/daemon/change.h"

#define ROUND_TIME (200 * MILLISECOND)
#define QUOTA_BYTES_MIN (256 * KIB)
#define QUOTA_BYTES_FIRST (4 * MIB)
#define QUOTA_BYTES_MAX (64 * MIB)
/* A pause that takes longer is given up. Only where that happens again and again may it grow. */
#define PAUSE_TIME (600 * MILLISECOND)
#define SHORT_PAUSE_TRIES 5
#define WATCH_INTERVAL (20 * MILLISECOND)

enum move_phase {
	MOVE_PREPARING,
	MOVE_COPYING,
	MOVE_PAUSING,
	MOVE_COMMITTING, /* from here on it cannot be cancelled */
	MOVE_RELEASED,   /* the export's I/O no longer depends on it */
};

struct move {
	struct edit edit; /* its settings are the export's, with the new source */
	struct move_progress progress;
	enum move_phase phase;
	struct export *export;
	struct write_tracker *tracker;
	struct timer watch;
	uint64_t pause_deadline;
	unsigned pause_count;

	/* The jobs use these. */
	struct opening opening;
	struct export_settings kept; /* where a restart would look for it; no source if nowhere */
	struct backend *old, *new;
	struct state_file *state_file; /* for an export in memory, until the export takes it */
	struct id_text target_key;     /* of the note that the target is an unfinished copy */
	bool overwrites, was_forwarded, was_created, was_blank, has_written, is_reopened;
	uint64_t offset, quota_bytes, round_time;
	struct change_list changes;
};

static struct move *move_of(struct change *change)
{
	return container_of(change, struct move, edit.change);
}

static const struct server_world *world_of(const struct move *move)
{
	return &move->opening.env->world;
}

static uint64_t size_of(const struct backend *backend)
{
	return atomic_load(&backend->size);
}

/* The target. These run in the blocking pool. */

/* A full file system would fail the writes of every export on it. */
static int check_space(struct move *move, struct error *error)
{
	struct backend_space used = backend_measure_space(move->old);
	struct backend_space room = backend_measure_space(move->new);

	if (move->overwrites || !used.is_known || !room.is_known ||
	    used.allocated_bytes <= room.free_bytes + room.allocated_bytes)
		return 0;
	return error_set(error, -ENOSPC,
			 "the export takes %s, and only %s are free for %.300s; free some, or give "
			 "--force if much of it is zeroes",
			 size_text(used.allocated_bytes).text, size_text(room.free_bytes).text,
			 move->progress.target);
}

static int check_target(struct move *move, struct error *error)
{
	const char *target = move->progress.target;
	struct note unfinished;

	if (move->new->is_volatile &&
	    (!move->old->is_volatile || move->old->is_read_only || source_is_memory(target)))
		return error_set(
			error, -EINVAL,
			"%.300s is in memory, which a restart or a reboot empties; choose a "
			"file or device on a disk",
			target);
	if (move->new->is_device && size_of(move->new) < size_of(move->old))
		return error_set(error, -ENOSPC,
				 "%.300s has only %" PRIu64 " of the export's %" PRIu64
				 " bytes; grow it, or choose another",
				 target, size_of(move->new), size_of(move->old));

	int err = note_read(world_of(move)->state_store, "unfinished", move->target_key.text,
			    &unfinished, error);
	bool is_blank = contents_are_blank(move->new);

	move->was_blank = is_blank && !move->new->is_device;
	if (err < 0 || is_blank || move->overwrites || id_equal(&unfinished.id, &move->old->id))
		return err;
	return error_set(error, -EEXIST,
			 "%.300s holds data; choose a new file, or give --force to overwrite it",
			 target);
}

/* So that the same command can take it up again after a kill. */
static int note_unfinished(struct move *move, struct error *error)
{
	return note_write(world_of(move)->state_store, "unfinished", move->target_key.text,
			  &move->old->id, error);
}

static int open_target(struct change *change)
{
	struct move *move = move_of(change);
	struct backend_settings settings = export_backend_settings(&move->edit.settings);
	struct error *error = &change->error;

	settings.is_read_only = false;
	settings.is_draft = true;
	settings.size = size_of(move->old);

	int err = open_backend(&move->opening, settings, &move->new, error);

	if (err < 0) {
		move->new = NULL;
		return err;
	}
	move->was_created = move->new->was_created;
	move->target_key = id_text(&move->new->source_id);
	err = check_target(move, error) ?: check_space(move, error);
	if (err == 0 && !move->new->is_draft)
		err = note_unfinished(move, error);
	move->has_written = err == 0;
	return err;
}

/* Gives the whole copy its name, and opens it as a start would. */
static int reopen_target(struct change *change)
{
	struct move *move = move_of(change);
	const struct state_store *store = world_of(move)->state_store;
	struct backend_settings settings = export_backend_settings(&move->edit.settings);
	struct error *error = &change->error;
	int err = note_unfinished(move, error);

	if (err == 0 && move->kept.source[0] != '\0')
		err = open_note_move(store, &move->kept, &move->old->id, error);
	if (err == 0 && source_is_memory(move->opening.settings.source) && !move->old->is_read_only)
		err = state_writer_open_file(store, &move->old->id, &move->state_file, error);
	if (err == 0)
		err = move->new->ops->publish(move->new, error);
	move->was_created |= move->new->was_created;
	if (err < 0)
		return err;
	move->new->ops->close(move->new);
	settings.is_read_only = move->old->is_read_only;
	err = open_backend(&move->opening, settings, &move->new, error);
	if (err < 0) {
		move->new = NULL;
		return err;
	}
	move->new->id = move->old->id;
	move->is_reopened = strcmp(id_text(&move->new->source_id).text, move->target_key.text) == 0;
	if (move->is_reopened)
		return 0;
	move->was_created = move->was_blank = false;
	return error_set(error, -ESTALE, "%.300s was replaced during the copy; try again",
			 move->progress.target);
}

static int discard_target(struct change *change)
{
	struct move *move = move_of(change);
	const struct server_world *world = world_of(move);
	bool is_empty = move->was_created || (move->new != NULL && move->new->is_draft);

	if (move->was_created)
		world->remove_source(move->progress.target);
	if (!is_empty && move->was_blank && move->has_written && move->new != NULL)
		is_empty = contents_erase(move->new);
	if (move->new != NULL)
		move->new->ops->close(move->new);
	if (is_empty)
		note_remove(world->state_store, "unfinished", move->target_key.text);
	if (move->kept.source[0] != '\0' && !move->was_forwarded)
		open_forget_move(world->state_store, &move->kept);
	if (move->state_file != NULL)
		move->state_file->close(move->state_file, true);
	return 0;
}

static int close_old_source(struct change *change)
{
	struct move *move = move_of(change);

	note_remove(world_of(move)->state_store, "unfinished", move->target_key.text);
	if (move->edit.is_saved && move->kept.source[0] != '\0')
		open_forget_move(world_of(move)->state_store, &move->kept);
	move->old->ops->close(move->old);
	return 0;
}

/* A round. It runs in the blocking pool. */

static int copy_onwards(struct move *move, struct copy *copy, struct error *error)
{
	uint64_t end = size_of(move->new), limit = copy->done_bytes + move->quota_bytes;
	int err = 0;

	copy->is_blank = move->was_blank;
	while (err == 0 && move->offset < end && copy->done_bytes < limit) {
		uint64_t hole = copy->is_blank ? contents_hole_bytes(move->old, move->offset) : 0;
		struct byte_range range = {
			move->offset,
			min_u64(hole ?: min_u64(move->quota_bytes, 4 * MIB), end - move->offset)};

		move->offset += range.length;
		write_tracker_set_frontier(move->tracker, move->offset);
		err = contents_copy(copy, range, error);
	}
	return err;
}

static int copy_round(struct change *change)
{
	struct move *move = move_of(change);
	struct copy copy = {.from = move->old, .to = move->new};
	struct error *error = &change->error;
	uint64_t began = clock_now();
	int err = 0;

	write_tracker_take_changes(move->tracker, &move->changes, move->quota_bytes);
	if (size_of(move->new) < size_of(move->old))
		err = move->new->ops->grow(move->new, size_of(move->old), error);
	for (unsigned i = 0; i < move->changes.count && err == 0; i++)
		err = contents_copy(&copy, move->changes.ranges[i], error);
	if (err == 0)
		err = copy_onwards(move, &copy, error);
	if (err == 0 && move->new->ops->sync(move->new) < 0)
		err = error_set(error, -EIO,
				"%.300s cannot be synced; check its disk and its free space",
				move->progress.target);
	move->round_time = clock_now() - began;
	if (move->round_time > ROUND_TIME)
		move->quota_bytes = max_u64(move->quota_bytes / 2, QUOTA_BYTES_MIN);
	else if (move->round_time < ROUND_TIME / 2 && copy.done_bytes >= move->quota_bytes)
		move->quota_bytes = min_u64(move->quota_bytes * 2, QUOTA_BYTES_MAX);
	return err;
}

/* The end. */

static int finish(struct change *change)
{
	struct record *record = change->record;

	timer_stop(&move_of(change)->watch);
	record->move = NULL;
	record->result = change->result;
	if (change->result < 0) {
		error_prefix(&change->error, change->result, "'%s' is not moved",
			     record->wanted.name);
		log_error("%s", change->error.text);
		record->problem = change->error;
	}
	return change_end(change);
}

static void release_export(struct move *move)
{
	if (move->phase != MOVE_PREPARING && move->phase != MOVE_RELEASED) {
		write_tracker_set_mode(move->tracker, TRACKER_OFF);
		export_end_move(move->export);
	}
	move->phase = MOVE_RELEASED;
}

static int give_up(struct change *change)
{
	release_export(move_of(change));
	return change_offload(change, discard_target, finish);
}

static bool is_old_source_unused(struct change *change)
{
	return export_settle(move_of(change)->export, TRACKER_OFF) &&
	       !change->record->locating.is_running;
}

static int note_save(struct change *change)
{
	edit_note_outcome(edit_of(change));
	return change_offload(change, close_old_source, finish);
}

static int save_settings(struct change *change)
{
	export_end_move(move_of(change)->export);
	return edit_save(edit_of(change), NULL, note_save);
}

static int switch_over(struct change *change)
{
	struct move *move = move_of(change);
	struct record *record = change->record;

	log_info("%s: the export has moved to %s", record->wanted.name, move->progress.target);
	export_change_backend(move->export, move->new, &move->edit.settings);
	write_tracker_set_mode(move->tracker, TRACKER_OFF);
	move->phase = MOVE_RELEASED;
	export_settings_copy(&record->wanted, &move->edit.settings, move->edit.options);
	record->temporary |= move->edit.options;
	record->is_forwarded = move->kept.source[0] != '\0' && !move->old->is_read_only;
	return change_await(change, is_old_source_unused, FOREVER, save_settings);
}

/* The commit. */

static bool has_tried_to_save(struct change *change)
{
	struct error error;

	return export_move_saved(move_of(change)->export, &error) != -EINPROGRESS;
}

static bool has_saved(struct change *change)
{
	struct error error;

	return export_move_saved(move_of(change)->export, &error) == 0;
}

static int fail_unsaved(struct change *change)
{
	return -EIO;
}

/* A save that has failed may have landed, so neither source may change until one has worked. */
static int judge_save(struct change *change)
{
	struct move *move = move_of(change);

	if (export_move_saved(move->export, &change->error) == 0)
		return switch_over(change);
	log_error("%s: its I/O waits until its state can be saved: %s", change->record->wanted.name,
		  change->error.text);
	export_save_move(move->export, NULL, NULL, NULL);
	return change_await(change, has_saved, FOREVER, fail_unsaved);
}

/* Copying and pausing. */

static int check_wanted(struct change *change)
{
	const struct move *move = move_of(change);

	if (move->progress.is_cancelled)
		return error_set(&change->error, -ECANCELED,
				 "the move was cancelled; the export stays where it was");
	if (change->manager->is_stopping || change->record->goal != GOAL_SERVED)
		return error_set(&change->error, -ECANCELED,
				 "the export is being closed; repeat the move once it is back");
	return move->phase == MOVE_RELEASED ? error_set(&change->error, -ECANCELED,
							"the export was to be closed; try again")
					    : export_check_intact(move->export, &change->error);
}

static void resume_io(struct move *move)
{
	move->phase = MOVE_COPYING;
	write_tracker_set_mode(move->tracker, TRACKER_LISTING);
	export_settle(move->export, TRACKER_LISTING);
}

/* A job can wait for the target for ever, and the export's I/O must not wait with it. */
static void on_watch(struct timer *timer)
{
	struct move *move = container_of(timer, struct move, watch);
	const struct record *record = move->edit.change.record;
	struct loop *loop = world_of(move)->main_loop;

	if (move->phase >= MOVE_COMMITTING)
		return;
	if (move->progress.is_cancelled || record->manager->is_stopping ||
	    record->goal != GOAL_SERVED)
		release_export(move);
	else if (move->phase == MOVE_PAUSING && loop_now(loop) >= move->pause_deadline)
		resume_io(move);
	timer_start(timer, loop, WATCH_INTERVAL);
}

static bool is_quiet(struct change *change)
{
	struct move *move = move_of(change);

	return move->phase != MOVE_PAUSING || export_settle(move->export, TRACKER_PAUSED);
}

static bool is_copied(const struct move *move)
{
	return move->offset == size_of(move->new) && size_of(move->new) >= size_of(move->old);
}

static int next_round(struct change *change);

static int commit(struct change *change)
{
	struct move *move = move_of(change);
	int err = check_wanted(change);

	if (err < 0)
		return err;
	if (move->phase == MOVE_PAUSING && !is_copied(move))
		resume_io(move);
	if (move->phase != MOVE_PAUSING)
		return change_offload(change, copy_round, next_round);
	move->phase = MOVE_COMMITTING;
	export_save_move(move->export, move->new, move->progress.target, move->state_file);
	move->state_file = NULL;
	return change_await(change, has_tried_to_save, FOREVER, judge_save);
}

static int last_round(struct change *change)
{
	/* Nothing writes to a read-only export, so its copy is whole. */
	return move_of(change)->old->is_read_only ? commit(change)
						  : change_offload(change, copy_round, commit);
}

static int pause_io(struct change *change)
{
	struct move *move = move_of(change);
	unsigned excess =
		move->pause_count - (unsigned)min_u64(move->pause_count, SHORT_PAUSE_TRIES);

	move->pause_count++;
	move->pause_deadline = loop_now(world_of(move)->main_loop) + PAUSE_TIME * (1 + excess);
	move->phase = MOVE_PAUSING;
	write_tracker_set_mode(move->tracker, TRACKER_PAUSED);
	return change_await(change, is_quiet, FOREVER, last_round);
}

static int start_round(struct change *change)
{
	return check_wanted(change) ?: change_offload(change, copy_round, next_round);
}

static int next_round(struct change *change)
{
	struct move *move = move_of(change);
	int err = check_wanted(change);

	move->progress.total_bytes = size_of(move->new);
	move->progress.copied_bytes = move->offset;
	if (err < 0 || !is_copied(move))
		return err < 0 ? err : start_round(change);
	if (!move->is_reopened)
		return change_offload(change, reopen_target, start_round);
	if (move->round_time > ROUND_TIME && move->quota_bytes > QUOTA_BYTES_MIN)
		return start_round(change);
	return pause_io(change);
}

/* The start. */

static bool is_tracking(struct change *change)
{
	struct move *move = move_of(change);

	return move->phase == MOVE_RELEASED || export_settle(move->export, TRACKER_LISTING);
}

static int start_tracking(struct change *change)
{
	struct move *move = move_of(change);
	int err = check_wanted(change);

	if (err < 0)
		return err;
	log_info("%s: moving the export to %s", change->record->wanted.name, move->progress.target);
	move->tracker = export_begin_move(move->export);
	resume_io(move);
	return change_await(change, is_tracking, FOREVER, start_round);
}

static int begin(struct change *change)
{
	return check_wanted(change) ?: change_offload(change, open_target, start_tracking);
}

/* The new source gets the id that the old one has, and is never created anew. */
static void choose_settings(struct move *move, const struct record *record, const char *target)
{
	struct export_settings *settings = &move->edit.settings;

	*settings = move->opening.settings = *record_settings(record);

	struct id id = export_id_of_text(settings->id);

	text_copy(settings->source, sizeof(settings->source), target);
	if (!id_equal(&id, &move->old->id))
		text_copy(settings->id, sizeof(settings->id), id_text(&move->old->id).text);
	settings->size = 0;
	move->edit.options = ALL_OPTIONS & ~export_options_with(OPTION_CARRIED);
	if (record->kept != NULL && !record->is_added)
		move->kept = *record->kept;
}

void record_move(struct record *record, const char *target, bool overwrites)
{
	struct manager *manager = record->manager;
	struct move *move = change_create(manager, sizeof(*move), NULL, NULL);
	struct change *change = &move->edit.change;

	move->export = record->export;
	move->old = export_backend(record->export);
	move->opening.env = &manager->server->env;
	move->opening.uses_rdma = daemon_settings_use_rdma(manager->settings);
	move->opening.is_move = true;
	move->overwrites = overwrites;
	move->was_forwarded = record->is_forwarded;
	move->quota_bytes = QUOTA_BYTES_FIRST;
	move->progress.total_bytes = size_of(move->old);
	text_copy(move->progress.target, sizeof(move->progress.target), target);
	choose_settings(move, record, target);

	change->undo = give_up;
	change_hold_record(change, record);
	record->move = &move->progress;
	record_want(record, GOAL_SERVED, NULL);
	move->watch.expired = on_watch;
	timer_start(&move->watch, world_of(move)->main_loop, WATCH_INTERVAL);
	change_start(change, begin);
}
