#include "client/lib/resume_check.h"

#include "common/base/quantity.h"

#define ADVICE "unmount, attach afresh and check the file system"

bool resume_check_is_dirty(const struct resume_check *check)
{
	return !check->is_synced_by_stop && flush_tracker_is_dirty(&check->flush_tracker);
}

void resume_check_note_checkpoint(struct resume_check *check, const struct checkpoint *checkpoint)
{
	if (checkpoint->serial > check->checkpoint.serial)
		check->checkpoint = *checkpoint;
}

bool resume_check_note_size(struct resume_check *check, uint64_t size)
{
	if (size <= check->size || size > INT64_MAX)
		return false;
	check->size = size;
	return true;
}

int resume_check_adopt_export(struct resume_check *check, const struct id *export,
			      struct error *error)
{
	if (id_is_set(&check->export) && !id_equal(&check->export, export))
		return error_set_reason(
			error, REASON_DIFFERENT_EXPORT,
			"this is a different export: another file under the same name, or memory "
			"that a restart has emptied; check the server and the targets, then attach "
			"afresh");
	check->export = *export;
	return 0;
}

/* The failures that another try may get past. */
static int check_timing(const struct resume_check *check, const struct open_request *request,
			const struct opened_export *opened, struct error *error)
{
	bool is_same_instance = id_equal(&opened->instance, &check->instance);

	if (is_same_instance && check->is_synced_by_stop)
		return error_set_reason(error, REASON_SERVER_STOPPING,
					"the server is stopping; start it again");
	if (!is_same_instance && request->checkpoint.serial != check->checkpoint.serial)
		return error_set(error, -EAGAIN,
				 "the export has moved on since this server was asked; try again");
	return 0;
}

static int check_data(const struct resume_check *check, const struct opened_export *opened,
		      struct error *error)
{
	if (check->epoch != 0 && opened->epoch != check->epoch)
		return error_set_reason(error, REASON_LEASE_LOST,
					"another writer has had the export; " ADVICE);
	if (opened->size < check->size)
		return error_set_reason(error, REASON_EXPORT_SHRUNK,
					"the export has shrunk from %s to %s; " ADVICE,
					size_text(check->size).text, size_text(opened->size).text);
	if (resume_check_is_dirty(check) && !id_equal(&check->cache, &opened->cache))
		return error_set_reason(
			error, REASON_WRITES_LOST,
			"the server's host restarted before acknowledged writes were "
			"flushed, so they may be gone; " ADVICE);
	return 0;
}

int resume_check_adopt_instance(struct resume_check *check, const struct open_request *request,
				const struct opened_export *opened, struct error *error)
{
	struct flush_tracker *tracker = &check->flush_tracker;
	int err = check_timing(check, request, opened, error);

	if (err == 0)
		err = check_data(check, opened, error);
	if (err < 0)
		return err;
	if (check->is_synced_by_stop)
		flush_tracker_end_flush(tracker, flush_tracker_begin_flush(tracker));
	check->is_synced_by_stop = false;
	check->instance = opened->instance;
	check->cache = opened->cache;
	check->epoch = opened->epoch;
	return 0;
}
