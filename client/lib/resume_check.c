#include "client/lib/resume_check.h"

#include "common/base/quantity.h"

#define ADVICE "unmount, attach afresh and check the file system"

bool continuity_is_dirty(const struct continuity *continuity)
{
	return !continuity->is_synced_by_stop &&
	       atomic_load(&continuity->ledger.flushed) < atomic_load(&continuity->ledger.written);
}

void continuity_note_checkpoint(struct continuity *continuity, const struct wire_checkpoint *given)
{
	if (from_le64(given->serial) > continuity->checkpoint.serial)
		continuity->checkpoint = checkpoint_from_wire(given);
}

int continuity_check_export(const struct continuity *continuity, const struct id *export,
			    struct error *error)
{
	if (!id_is_set(&continuity->export) || id_equal(&continuity->export, export))
		return 0;
	return error_set(
		error, -ESTALE,
		"this is a different export: another file under the same name, or memory "
		"that a restart has emptied; check the server and the targets, then attach "
		"afresh");
}

int continuity_adopt(struct continuity *continuity, const struct wire_opened *opened,
		     struct error *error)
{
	uint64_t size = from_le64(opened->size);
	uint64_t epoch = from_le64(opened->epoch);

	if (continuity->epoch != 0 && epoch != continuity->epoch)
		return error_set(error, -ESTALE, "another writer has had the export; " ADVICE);
	if (size < continuity->size)
		return error_set(error, -ESTALE, "the export has shrunk from %s to %s; " ADVICE,
				 size_text(continuity->size).text, size_text(size).text);
	if (continuity_is_dirty(continuity) && !id_equal(&continuity->cache, &opened->cache))
		return error_set(error, -ESTALE,
				 "the server's host restarted before acknowledged writes were "
				 "flushed, so they may be gone; " ADVICE);
	if (continuity->is_synced_by_stop) {
		assert(!id_equal(&continuity->instance, &opened->instance));
		atomic_store(&continuity->ledger.flushed, atomic_load(&continuity->ledger.written));
		continuity->is_synced_by_stop = false;
	}
	/* An older server drops the checkpoints from its state, so no later one would know ours. */
	if (!(wire_common_features(opened->features) & WIRE_FEATURE_CHECKPOINTS))
		continuity->checkpoint = (struct checkpoint){0};
	continuity->instance = opened->instance;
	continuity->cache = opened->cache;
	continuity->epoch = epoch;
	return 0;
}
