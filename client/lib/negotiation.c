#include "client/lib/negotiation.h"

void negotiation_start(struct negotiation *negotiation, const struct lease_file_setup *lease_setup,
		       struct task *review)
{
	const struct client_session_settings *settings = negotiation->settings;

	negotiation->session_id = id_random();
	resume_check_init(&negotiation->resume_check, &settings->resume, settings->record,
			  settings->queue_count * settings->queue_depth, settings->is_shared);
	negotiation->resume_check.size = settings->resume_size;
	negotiation->volume->size = settings->resume_size;
	lease_file_init(&negotiation->lease_file, lease_setup, &negotiation->resume_check);
	/* A session that is resumed knows its export. */
	if (!id_is_set(&settings->resume))
		survey_start(&negotiation->survey, lease_setup->main_loop, settings->path_count,
			     review);
}

static void describe_volume(struct negotiation *negotiation, const struct found_export *found)
{
	const struct client_session_settings *settings = negotiation->settings;
	struct volume *volume = negotiation->volume;

	opening_describe_volume(found, volume);
	volume->id = negotiation->resume_check.export;
	/* Its users know it as a reader or as a writer, whatever the server allows by now. */
	if (id_is_set(&settings->resume))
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

	if (survey_is_open(&negotiation->survey)) {
		/* The start must not fail while it waits for the others. */
		path_forget_failure(path);
		err = survey_note_answer(&negotiation->survey, index, &target, found, error);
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

/* Until the first OPENED, the server may grant fewer queues, and a takeover applies. */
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
		.is_takeover = settings->is_takeover && is_first_open(negotiation),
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

void negotiation_review(struct negotiation *negotiation, bool has_successor)
{
	unsigned asked_again = survey_review(&negotiation->survey);
	bool may_open =
		!survey_is_open(&negotiation->survey) && id_is_set(&negotiation->volume->id);

	if (may_open && !negotiation->volume->is_read_only) {
		lease_file_update(&negotiation->lease_file, has_successor);
		may_open = lease_file_state(&negotiation->lease_file) != NULL;
	}
	for (unsigned i = 0; i < negotiation->multipath->count; i++) {
		struct client_conn *conn = path_conn(&negotiation->multipath->paths[i]);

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
