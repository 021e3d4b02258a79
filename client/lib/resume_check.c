#include "client/lib/resume_check.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/base/quantity.h"

#define ADVICE "unmount, attach afresh and check the file system"

/* Raise it when the record's layout or the checksum changes. */
#define RECORD_FORMAT 1

/* The record. */

static size_t record_bytes(unsigned request_count)
{
	return sizeof(struct resume_record) + request_count * sizeof(struct sent_write);
}

/* It is allocated in full, since a store to a hole in a full file system would end the process. */
static int map_file(int fd, size_t *bytes, struct resume_record **record)
{
	struct stat status;

	if (fd < 0 || fstat(fd, &status) != 0)
		return -errno;
	*bytes = max_u64(*bytes, (uint64_t)status.st_size);

	int err = -posix_fallocate(fd, 0, (off_t)*bytes);

	if (err < 0)
		return err;
	*record = mmap(NULL, *bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
	return *record != MAP_FAILED ? 0 : -errno;
}

int resume_record_map(const char *path, unsigned request_count, struct resume_record **mapped,
		      struct error *error)
{
	struct resume_record *record = NULL;
	size_t bytes = record_bytes(request_count);
	struct id boot;
	int err = host_boot_id(&boot, error);

	if (err < 0)
		return err;

	int fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);

	err = map_file(fd, &bytes, &record);
	fd_close(&fd);
	if (err < 0 || record == NULL)
		return error_set(error, err,
				 "cannot keep %s: %s; make room there, and make it writable", path,
				 strerror(-err));
	if (record->format != RECORD_FORMAT || !id_equal(&record->boot, &boot) ||
	    record_bytes(record->samples.write_count) > bytes)
		*record = (struct resume_record){.format = RECORD_FORMAT, .boot = boot};
	*mapped = record;
	return 0;
}

void resume_check_init(struct resume_check *check, const struct id *export,
		       struct resume_record *record, unsigned request_count, bool is_shared)
{
	bool is_resume = id_is_set(export);

	check->export = *export;
	check->owns_record = record == NULL;
	check->record = record = record ?: allocate(record_bytes(request_count));
	if (!is_resume || !id_equal(&record->export, export))
		*record = (struct resume_record){
			.format = record->format, .boot = record->boot, .export = *export};
	/* A reader whose predecessor has left no record may be beside a writer already. */
	record->excludes_writers = !is_shared && (!is_resume || record->excludes_writers);
	samples_init(&check->samples, &record->samples, request_count);
}

void resume_check_destroy(struct resume_check *check)
{
	pthread_mutex_destroy(&check->samples.lock);
	if (check->owns_record)
		free(check->record);
}

void resume_check_note_run(struct resume_check *check, uint64_t run)
{
	if (run != check->record->run + 1)
		samples_forget(&check->samples);
	check->record->run = run;
}

/* A lower mark is an earlier state of the server's, and then the samples are what tells. */
void resume_check_note_writer_mark(struct resume_check *check, uint64_t mark)
{
	struct resume_record *record = check->record;
	bool may_have_shared = mark == WIRE_MARK_SHARED || mark > record->writer_mark;

	if (may_have_shared && !record->excludes_writers)
		samples_forget(&check->samples);
	record->writer_mark = mark;
}

/* What the server says. */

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
	check->export = check->record->export = *export;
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
	if (check->record->excludes_writers &&
	    wire_mark_has_risen(check->record->writer_mark, opened->writer_mark))
		return wire_explain_risen_mark(error);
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
	/* Release 0.2.0 lets a reader in beside a writer, and its upgrade must not end that. */
	check->record->excludes_writers &= (opened->features & WIRE_FEATURE_WRITERS) != 0;
	resume_check_note_writer_mark(check, opened->writer_mark);
	return 0;
}

/* The contents. */

static bool are_contents_accepted(const struct resume_check *check)
{
	return id_equal(&check->record->checked_instance, &check->instance);
}

bool resume_check_plan_reads(struct resume_check *check, struct sample_check *reads, unsigned depth)
{
	if (!are_contents_accepted(check) && check->record->writer_mark != WIRE_MARK_SHARED &&
	    sample_check_init(reads, &check->samples, depth))
		return true;
	check->record->checked_instance = check->instance;
	return false;
}

int resume_check_accept_contents(struct resume_check *check, const struct sample_check *reads,
				 struct error *error)
{
	/* Since the reads were planned, another path may have passed, or another writer come. */
	bool is_decisive =
		!are_contents_accepted(check) && reads->clock == check->record->samples.clock;

	if (is_decisive && reads->different_count > 0)
		return error_set_reason(
			error, REASON_CONTENTS_CHANGED,
			"the export no longer holds what this client wrote or read (%u of %u "
			"samples "
			"differ, one at offset %" PRIu64 "), so it was overwritten, rolled back or "
			"replaced; check which image the server has, then unmount and attach "
			"afresh",
			reads->different_count, reads->count, reads->different_offset);
	if (is_decisive && reads->unread_count == reads->count)
		return error_set(error, -EIO,
				 "the export's contents cannot be checked, since every read fails; "
				 "check the server's disk");
	check->record->checked_instance = check->instance;
	return 0;
}
