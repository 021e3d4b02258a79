#include "client/lib/resume_check.h"

#include "common/base/quantity.h"

#define ADVICE "unmount, attach afresh and check the file system"

bool resume_check_is_dirty(const struct resume_check *resume_check)
{
	return !resume_check->is_synced_by_stop &&
	       atomic_load(&resume_check->flush_tracker.flushed) <
		       atomic_load(&resume_check->flush_tracker.written);
}

void resume_check_note_checkpoint(struct resume_check *resume_check,
				  const struct wire_checkpoint *given)
{
	if (from_le64(given->serial) > resume_check->checkpoint.serial)
		resume_check->checkpoint = checkpoint_from_wire(given);
}

int resume_check_check_export(const struct resume_check *resume_check, const struct id *export,
			      struct error *error)
{
	if (!id_is_set(&resume_check->export) || id_equal(&resume_check->export, export))
		return 0;
	return error_set_reason(
		error, REASON_DIFFERENT_EXPORT,
		"this is a different export: another file under the same name, or memory "
		"that a restart has emptied; check the server and the targets, then attach "
		"afresh");
}

int resume_check_adopt(struct resume_check *resume_check, const struct wire_opened *opened,
		       struct error *error)
{
	uint64_t size = from_le64(opened->size);
	uint64_t epoch = from_le64(opened->epoch);

	if (resume_check->epoch != 0 && epoch != resume_check->epoch)
		return error_set_reason(error, REASON_LEASE_LOST,
					"another writer has had the export; " ADVICE);
	if (size < resume_check->size)
		return error_set_reason(error, REASON_EXPORT_SHRUNK,
					"the export has shrunk from %s to %s; " ADVICE,
					size_text(resume_check->size).text, size_text(size).text);
	if (resume_check_is_dirty(resume_check) && !id_equal(&resume_check->cache, &opened->cache))
		return error_set_reason(
			error, REASON_WRITES_LOST,
			"the server's host restarted before acknowledged writes were "
			"flushed, so they may be gone; " ADVICE);
	if (resume_check->is_synced_by_stop) {
		assert(!id_equal(&resume_check->instance, &opened->instance));
		atomic_store(&resume_check->flush_tracker.flushed,
			     atomic_load(&resume_check->flush_tracker.written));
		resume_check->is_synced_by_stop = false;
	}
	/* An older server drops the checkpoints from its state, so no later one would know ours. */
	if (!(wire_common_features(opened->features) & WIRE_FEATURE_CHECKPOINTS))
		resume_check->checkpoint = (struct checkpoint){0};
	resume_check->instance = opened->instance;
	resume_check->cache = opened->cache;
	resume_check->epoch = epoch;
	return 0;
}
