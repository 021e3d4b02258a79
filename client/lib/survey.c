#include "client/lib/survey.h"

#include "client/lib/session.h"
#include "common/base/quantity.h"

/* A try to connect ends within this. A name server may be silent for longer. */
#define SURVEY_TIMEOUT (CONNECT_TIMEOUT_DEFAULT + SECOND)

static void on_deadline(struct timer *timer)
{
	survey_end(container_of(timer, struct client_session, survey.deadline));
}

void survey_start(struct client_session *session)
{
	/* A session that is resumed knows its export. */
	session->survey.is_open =
		session->settings.path_count > 1 && !id_is_set(&session->settings.resume);
	session->survey.deadline.expired = on_deadline;
}

void survey_end(struct client_session *session)
{
	session->survey.is_open = false;
	timer_stop(&session->survey.deadline);
	client_session_review(session);
}

static int refuse_two_exports(const struct client_session *session, unsigned a, unsigned b,
			      struct error *error)
{
	const struct survey_answer *answers = session->survey.answers;

	return error_set_reason(
		error, REASON_TARGETS_DIFFER,
		"the targets lead to different disks: %s to export %.8s of %s, and %s to "
		"export %.8s of %s; give only addresses of one export on one server",
		path_name(&session->paths[a]).text, id_text(&answers[a].export).text,
		size_text(answers[a].size).text, path_name(&session->paths[b]).text,
		id_text(&answers[b].export).text, size_text(answers[b].size).text);
}

static int refuse_two_servers(const struct client_session *session, unsigned a, unsigned b,
			      struct error *error)
{
	return error_set_reason(
		error, REASON_TARGETS_DIFFER,
		"%s and %s are different servers whose exports have the same identity, so "
		"one may be a stale copy; give only addresses of one server",
		path_name(&session->paths[a]).text, path_name(&session->paths[b]).text);
}

static bool is_repeated(const struct survey_answer *answer)
{
	return id_equal(&answer->instance, &answer->earlier_instance);
}

static bool instances_differ(const struct survey_answer *a, const struct survey_answer *b)
{
	return id_is_set(&a->instance) && id_is_set(&b->instance) &&
	       !id_equal(&a->instance, &b->instance);
}

/* One server that has restarted gives two instances as well, but never the old one again. */
static int compare(const struct client_session *session, unsigned a, unsigned b,
		   struct error *error)
{
	const struct survey_answer *first = &session->survey.answers[a];
	const struct survey_answer *second = &session->survey.answers[b];

	if (!id_is_set(&first->export) || !id_is_set(&second->export))
		return 0;
	if (!id_equal(&first->export, &second->export))
		return refuse_two_exports(session, a, b, error);
	if (instances_differ(first, second) && is_repeated(first) && is_repeated(second))
		return refuse_two_servers(session, a, b, error);
	return 0;
}

int survey_note_answer(struct path *path, const struct wire_export *export,
		       const struct id *instance, struct error *error)
{
	struct client_session *session = path->session;
	struct survey *survey = &session->survey;
	struct survey_answer *answer = &survey->answers[path->index];
	int err = 0;

	if (!survey->is_open)
		return 0;
	if (!timer_is_running(&survey->deadline))
		timer_start(&survey->deadline, session->world.main_loop, SURVEY_TIMEOUT);
	*answer = (struct survey_answer){true, export->id, *instance, answer->earlier_instance,
					 from_le64(export->size)};
	path->last_code = 0; /* the start is not hopeless while it waits for the others */
	for (unsigned i = 0; i < session->settings.path_count && err == 0; i++)
		err = compare(session, (unsigned)min_u64(i, path->index),
			      (unsigned)max_u64(i, path->index), error);
	if (err < 0)
		client_session_fail(session, err, error);
	return err;
}

void survey_note_failure(struct path *path)
{
	struct survey *survey = &path->session->survey;

	/* An earlier failure may be from before both servers came up. */
	if (timer_is_running(&survey->deadline))
		survey->answers[path->index].is_in = true;
}

static void ask_again(struct client_session *session)
{
	timer_start(&session->survey.deadline, session->world.main_loop, SURVEY_TIMEOUT);
	for (unsigned i = 0; i < session->settings.path_count; i++) {
		struct survey_answer *answer = &session->survey.answers[i];

		if (!id_is_set(&answer->instance))
			continue;
		answer->is_in = false;
		answer->earlier_instance = answer->instance;
		answer->instance = (struct id){0};
		if (session->paths[i].conn != NULL)
			client_conn_close(session->paths[i].conn);
	}
}

void survey_review(struct client_session *session)
{
	const struct survey_answer *answers = session->survey.answers;
	bool are_all_in = true, is_in_doubt = false;

	if (!session->survey.is_open)
		return;
	for (unsigned i = 0; i < session->settings.path_count; i++) {
		are_all_in &= answers[i].is_in;
		for (unsigned j = 0; j < i; j++)
			is_in_doubt |= instances_differ(&answers[i], &answers[j]);
	}
	if (is_in_doubt)
		ask_again(session);
	else if (are_all_in)
		survey_end(session);
}
