#include "client/lib/survey.h"

#include "client/lib/session.h"
#include "common/base/quantity.h"

/* A try to connect ends within this. A name server may be silent for longer. */
#define SURVEY_TIMEOUT (CONNECT_TIMEOUT_DEFAULT + SECOND)

static void on_deadline(struct timer *timer)
{
	survey_end(container_of(timer, struct remote, survey.deadline));
}

void survey_start(struct remote *remote)
{
	/* A session that is resumed knows its export. */
	remote->survey.is_open =
		remote->settings.path_count > 1 && !id_is_set(&remote->settings.resume);
	remote->survey.deadline.expired = on_deadline;
}

void survey_end(struct remote *remote)
{
	remote->survey.is_open = false;
	timer_stop(&remote->survey.deadline);
	remote_review(remote);
}

static int refuse_two_exports(const struct remote *remote, unsigned a, unsigned b,
			      struct error *error)
{
	const struct survey_answer *answers = remote->survey.answers;

	return error_set(error, -ESTALE,
			 "the targets lead to different disks: %s to export %.8s of %s, and %s to "
			 "export %.8s of %s; give only addresses of one export on one server",
			 path_name(&remote->paths[a]).text, id_text(&answers[a].export).text,
			 size_text(answers[a].size).text, path_name(&remote->paths[b]).text,
			 id_text(&answers[b].export).text, size_text(answers[b].size).text);
}

static int refuse_two_servers(const struct remote *remote, unsigned a, unsigned b,
			      struct error *error)
{
	return error_set(error, -ESTALE,
			 "%s and %s are different servers whose exports have the same identity, so "
			 "one may be a stale copy; give only addresses of one server",
			 path_name(&remote->paths[a]).text, path_name(&remote->paths[b]).text);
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
static int compare(const struct remote *remote, unsigned a, unsigned b, struct error *error)
{
	const struct survey_answer *first = &remote->survey.answers[a];
	const struct survey_answer *second = &remote->survey.answers[b];

	if (!id_is_set(&first->export) || !id_is_set(&second->export))
		return 0;
	if (!id_equal(&first->export, &second->export))
		return refuse_two_exports(remote, a, b, error);
	if (instances_differ(first, second) && is_repeated(first) && is_repeated(second))
		return refuse_two_servers(remote, a, b, error);
	return 0;
}

int survey_note_answer(struct path *path, const struct wire_export *export,
		       const struct id *instance, struct error *error)
{
	struct remote *remote = path->remote;
	struct survey *survey = &remote->survey;
	struct survey_answer *answer = &survey->answers[path->index];
	int err = 0;

	if (!survey->is_open)
		return 0;
	if (!timer_is_running(&survey->deadline))
		timer_start(&survey->deadline, remote->world.home, SURVEY_TIMEOUT);
	*answer = (struct survey_answer){true, export->id, *instance, answer->earlier_instance,
					 from_le64(export->size)};
	path->last_code = 0; /* the start is not hopeless while it waits for the others */
	for (unsigned i = 0; i < remote->settings.path_count && err == 0; i++)
		err = compare(remote, (unsigned)min_u64(i, path->index),
			      (unsigned)max_u64(i, path->index), error);
	if (err < 0)
		remote_fail(remote, err, error);
	return err;
}

void survey_note_failure(struct path *path)
{
	struct survey *survey = &path->remote->survey;

	/* An earlier failure may be from before both servers came up. */
	if (timer_is_running(&survey->deadline))
		survey->answers[path->index].is_in = true;
}

static void ask_again(struct remote *remote)
{
	timer_start(&remote->survey.deadline, remote->world.home, SURVEY_TIMEOUT);
	for (unsigned i = 0; i < remote->settings.path_count; i++) {
		struct survey_answer *answer = &remote->survey.answers[i];

		if (!id_is_set(&answer->instance))
			continue;
		answer->is_in = false;
		answer->earlier_instance = answer->instance;
		answer->instance = (struct id){0};
		if (remote->paths[i].connection != NULL)
			connection_close(remote->paths[i].connection);
	}
}

void survey_review(struct remote *remote)
{
	const struct survey_answer *answers = remote->survey.answers;
	bool are_all_in = true, is_in_doubt = false;

	if (!remote->survey.is_open)
		return;
	for (unsigned i = 0; i < remote->settings.path_count; i++) {
		are_all_in &= answers[i].is_in;
		for (unsigned j = 0; j < i; j++)
			is_in_doubt |= instances_differ(&answers[i], &answers[j]);
	}
	if (is_in_doubt)
		ask_again(remote);
	else if (are_all_in)
		survey_end(remote);
}
