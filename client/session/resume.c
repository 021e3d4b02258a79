#include "client/session/resume.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "client/session/ctrl_conn.h"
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

/* `export` is none for a new session. Without `record`, it keeps one of its own. */
static void resume_check_init(struct resume_check *check, const struct id *export,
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
	if (check->owns_record)
		free(check->record);
}

void resume_check_note_run(struct resume_check *check, uint64_t run)
{
	if (run != check->record->run + 1)
		samples_forget(&check->samples);
	check->record->run = run;
}

/* A lower mark means that the server's state was rolled back. Then the samples decide. */
void resume_check_note_writer_mark(struct resume_check *check, uint64_t mark)
{
	struct resume_record *record = check->record;
	bool may_have_shared = mark == WIRE_MARK_SHARED || mark > record->writer_mark;

	if (may_have_shared && !record->excludes_writers)
		samples_forget(&check->samples);
	record->writer_mark = mark;
}

/* What the server says. A function that fails has adopted nothing. */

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

static int resume_check_adopt_export(struct resume_check *check, const struct id *export,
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

/* If the instance is a new one, no I/O queue to the old one may be attached. */
static int resume_check_adopt_instance(struct resume_check *check,
				       const struct open_request *request,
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

/* Comparing the targets. */

/* A try to connect ends within this. A name server may be silent for longer. */
#define TARGET_CHECK_TIMEOUT (CONNECT_TIMEOUT_DEFAULT + SECOND)

static void on_deadline(struct timer *timer)
{
	target_check_end(container_of(timer, struct target_check, deadline));
}

/* Defers `ended` when it is over. A target check that is never started counts as over. */
static void target_check_start(struct target_check *check, struct loop *loop, unsigned path_count,
			       struct task *ended)
{
	*check = (struct target_check){
		.loop = loop,
		.ended = ended,
		.is_open = path_count > 1,
		.deadline.expired = on_deadline,
		.path_count = path_count,
	};
}

void target_check_end(struct target_check *check)
{
	if (!check->is_open)
		return;
	check->is_open = false;
	timer_stop(&check->deadline);
	loop_defer(check->loop, check->ended);
}

bool target_check_is_open(const struct target_check *check)
{
	return check->is_open;
}

static bool is_repeated(const struct target_answer *answer)
{
	return id_equal(&answer->instance, &answer->earlier_instance);
}

static bool instances_differ(const struct target_answer *a, const struct target_answer *b)
{
	return id_is_set(&a->instance) && id_is_set(&b->instance) &&
	       !id_equal(&a->instance, &b->instance);
}

static int compare(const struct target_answer *a, const struct target_answer *b,
		   struct error *error)
{
	if (!id_is_set(&a->export) || !id_is_set(&b->export))
		return 0;
	if (!id_equal(&a->export, &b->export))
		return error_set_reason(
			error, REASON_TARGETS_DIFFER,
			"the targets lead to different disks: %s to export %.8s of %s, and %s to "
			"export %.8s of %s; give only addresses of one export on one server",
			a->target.text, id_text(&a->export).text, size_text(a->size).text,
			b->target.text, id_text(&b->export).text, size_text(b->size).text);
	/* One server that has restarted gives two instances too, but never the old one again. */
	if (instances_differ(a, b) && is_repeated(a) && is_repeated(b))
		return error_set_reason(
			error, REASON_TARGETS_DIFFER,
			"%s and %s are different servers whose exports have the same identity, so "
			"one may be a stale copy; give only addresses of one server",
			a->target.text, b->target.text);
	return 0;
}

/* Fails if two targets differ. */
static int target_check_note_answer(struct target_check *check, unsigned path,
				    const struct address_text *target,
				    const struct found_export *found, struct error *error)
{
	struct target_answer *answers = check->answers;
	int err = 0;

	assert(check->is_open);
	if (!timer_is_running(&check->deadline))
		timer_start(&check->deadline, check->loop, TARGET_CHECK_TIMEOUT);
	answers[path] = (struct target_answer){
		.target = *target,
		.is_in = true,
		.export = found->id,
		.instance = found->instance,
		.earlier_instance = answers[path].earlier_instance,
		.size = found->size,
	};
	for (unsigned i = 0; i < check->path_count && err == 0; i++)
		err = compare(&answers[min_u64(i, path)], &answers[max_u64(i, path)], error);
	return err;
}

void target_check_note_failure(struct target_check *check, unsigned path)
{
	/* A failure before the first answer may be from before both servers came up. */
	if (timer_is_running(&check->deadline))
		check->answers[path].is_in = true;
}

static unsigned ask_again(struct target_check *check)
{
	unsigned paths = 0;

	timer_start(&check->deadline, check->loop, TARGET_CHECK_TIMEOUT);
	for (unsigned i = 0; i < check->path_count; i++) {
		struct target_answer *answer = &check->answers[i];

		if (!id_is_set(&answer->instance))
			continue;
		answer->is_in = false;
		answer->earlier_instance = answer->instance;
		answer->instance = (struct id){0};
		paths |= BIT(i);
	}
	return paths;
}

/* Ends it if all have been heard from. Returns a bit for each path that must look up again. */
static unsigned target_check_review(struct target_check *check)
{
	bool are_all_in = true;

	if (!check->is_open)
		return 0;
	for (unsigned i = 0; i < check->path_count; i++) {
		are_all_in &= check->answers[i].is_in;
		for (unsigned j = 0; j < i; j++)
			if (instances_differ(&check->answers[i], &check->answers[j]))
				return ask_again(check);
	}
	if (are_all_in)
		target_check_end(check);
	return 0;
}

/* Opening. */

void negotiation_start(struct negotiation *negotiation, const struct lease_file_setup *lease_setup,
		       struct task *review)
{
	const struct client_session_settings *settings = negotiation->settings;

	negotiation->session_id = id_random();
	negotiation->defers_lease = settings->defers_lease;
	resume_check_init(&negotiation->resume_check, &settings->resume, settings->record,
			  settings->queue_count * settings->queue_depth, settings->is_shared);
	negotiation->resume_check.size = settings->resume_size;
	negotiation->volume->size = settings->resume_size;
	lease_file_init(&negotiation->lease_file, lease_setup, &negotiation->resume_check);
	/* A session that is resumed knows its export. */
	if (!id_is_set(&settings->resume))
		target_check_start(&negotiation->target_check, lease_setup->main_loop,
				   settings->path_count, review);
}

static void describe_volume(struct negotiation *negotiation, const struct found_export *found)
{
	const struct client_session_settings *settings = negotiation->settings;
	struct volume *volume = negotiation->volume;

	opening_describe_volume(found, volume);
	volume->id = negotiation->resume_check.export;
	/* A resumed session keeps its role, reader or writer, whatever the server allows by now. */
	if (id_is_set(&settings->resume) && !settings->defers_lease)
		volume->is_read_only = settings->resume_epoch == 0;
	volume->is_read_only |= settings->is_read_only;
	negotiation->resume_check.samples.is_reader = volume->is_read_only;
	negotiation->resume_check.record->excludes_writers &= volume->is_read_only;
}

int negotiation_note_found(struct negotiation *negotiation, unsigned index,
			   const struct found_export *found, struct error *error)
{
	struct path *path = &negotiation->multipath->paths[index];
	struct address_text target = path_status(path).address;
	int err = 0;

	if (target_check_is_open(&negotiation->target_check)) {
		/* The start must not fail while it waits for the others. */
		path->has_failed = false;
		err = target_check_note_answer(&negotiation->target_check, index, &target, found,
					       error);
	}
	if (err == 0)
		err = resume_check_adopt_export(&negotiation->resume_check, &found->id, error);
	if (err < 0)
		return err;
	if (!id_is_set(&negotiation->volume->id))
		describe_volume(negotiation, found);
	path_note_found(path, found->name);
	return 0;
}

/* Until the first OPENED, the server may grant fewer queues. */
static bool is_first_open(const struct negotiation *negotiation)
{
	return !id_is_set(&negotiation->resume_check.instance);
}

static void open_export(struct negotiation *negotiation, unsigned path, struct client_conn *conn)
{
	const struct client_session_settings *settings = negotiation->settings;
	const struct lease_state *lease = lease_file_state(&negotiation->lease_file);
	struct open_request request = {
		.session = negotiation->session_id,
		.generation = ++negotiation->generation,
		.path = path,
		.holder = settings->holder,
		.is_writer = lease != NULL,
		.is_takeover = settings->is_takeover && negotiation->resume_check.epoch == 0,
		.is_handover = settings->defers_lease,
		.excludes_writers = negotiation->resume_check.record->excludes_writers,
		.writer_mark = negotiation->resume_check.record->writer_mark,
		.lease_token = lease != NULL ? lease->token : (struct id){{0}},
		.run = lease != NULL ? lease->run : 0,
		.epoch = negotiation->resume_check.epoch,
		.lease_time = settings->reconnect_timeout,
		.checkpoint = negotiation->resume_check.checkpoint,
		.encrypt = settings->encrypt,
		.needs_all_queues = settings->needs_all_queues || !is_first_open(negotiation),
		.queue_count = negotiation->volume->queue_count,
		.queue_depth = settings->queue_depth,
		.queue_params = settings->queue_params,
	};

	client_conn_open(conn, &request);
}

/* To the server it is another session, since none may change its role. */
void negotiation_become_writer(struct negotiation *negotiation)
{
	negotiation->defers_lease = false;
	negotiation->session_id = id_random();
	multipath_announce_restart(negotiation->multipath);
	for (unsigned i = 0; i < negotiation->multipath->count; i++)
		path_hang_up(&negotiation->multipath->paths[i]);
}

void negotiation_review(struct negotiation *negotiation, bool has_successor)
{
	unsigned asked_again = target_check_review(&negotiation->target_check);
	bool may_open = !target_check_is_open(&negotiation->target_check) &&
			id_is_set(&negotiation->volume->id);

	if (may_open && !negotiation->volume->is_read_only && !negotiation->defers_lease) {
		lease_file_update(&negotiation->lease_file, has_successor);
		may_open = lease_file_state(&negotiation->lease_file) != NULL;
	}
	for (unsigned i = 0; i < negotiation->multipath->count; i++) {
		struct client_conn *conn = negotiation->multipath->paths[i].conn;

		if (asked_again & BIT(i))
			path_hang_up(&negotiation->multipath->paths[i]);
		else if (may_open && conn != NULL && client_conn_awaits_open(conn))
			open_export(negotiation, i, conn);
	}
}

/*
 * The writes that the old instance has acknowledged must all be counted before we ask whether they
 * are safe. So another path's connection to it has to end first, which a dead one soon does.
 */
static int check_one_server(const struct negotiation *negotiation, const struct id *instance,
			    struct error *error)
{
	const struct path *other = multipath_find_opened(negotiation->multipath);

	if (other == NULL || id_equal(instance, &negotiation->resume_check.instance))
		return 0;
	return error_set_reason(error, REASON_OTHER_SERVER,
				"this is not the server process that %s leads to; all targets must "
				"be addresses of one server",
				path_status(other).address.text);
}

int negotiation_note_opened(struct negotiation *negotiation, const struct open_request *request,
			    const struct opened_export *opened, struct error *error)
{
	struct volume *volume = negotiation->volume;
	bool may_shrink = is_first_open(negotiation) && !request->needs_all_queues;
	int err = check_one_server(negotiation, &opened->instance, error);

	if (err == 0)
		err = resume_check_adopt_instance(&negotiation->resume_check, request, opened,
						  error);
	if (err < 0)
		return err;
	if (may_shrink)
		volume->queue_count = opened->queue_count;
	if (opened->queue_count != volume->queue_count)
		return error_set(error, -EAGAIN,
				 "the server grants %u queues where this session has %u; %s",
				 opened->queue_count, volume->queue_count,
				 volume->queue_count > WIRE_BASE_QUEUES &&
						 !(opened->features & WIRE_FEATURE_MORE_QUEUES)
					 ? "upgrade it, or use at most 16"
					 : "check its memlock limit");
	resume_check_note_checkpoint(&negotiation->resume_check, &opened->checkpoint);
	return 0;
}
