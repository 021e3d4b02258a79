#include "client/lib/survey.h"

#include "client/lib/ctrl_conn.h"
#include "common/base/quantity.h"

/* A try to connect ends within this. A name server may be silent for longer. */
#define SURVEY_TIMEOUT (CONNECT_TIMEOUT_DEFAULT + SECOND)

static void on_deadline(struct timer *timer)
{
	survey_end(container_of(timer, struct survey, deadline));
}

void survey_start(struct survey *survey, struct loop *loop, unsigned path_count, struct task *ended)
{
	*survey = (struct survey){
		.loop = loop,
		.ended = ended,
		.is_open = path_count > 1,
		.deadline.expired = on_deadline,
		.path_count = path_count,
	};
}

void survey_end(struct survey *survey)
{
	if (!survey->is_open)
		return;
	survey->is_open = false;
	timer_stop(&survey->deadline);
	loop_defer(survey->loop, survey->ended);
}

bool survey_is_open(const struct survey *survey)
{
	return survey->is_open;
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

static int compare(const struct survey_answer *a, const struct survey_answer *b,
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

int survey_note_answer(struct survey *survey, unsigned path, const struct address_text *target,
		       const struct found_export *found, struct error *error)
{
	struct survey_answer *answers = survey->answers;
	int err = 0;

	assert(survey->is_open);
	if (!timer_is_running(&survey->deadline))
		timer_start(&survey->deadline, survey->loop, SURVEY_TIMEOUT);
	answers[path] = (struct survey_answer){
		.target = *target,
		.is_in = true,
		.export = found->id,
		.instance = found->instance,
		.earlier_instance = answers[path].earlier_instance,
		.size = found->size,
	};
	for (unsigned i = 0; i < survey->path_count && err == 0; i++)
		err = compare(&answers[min_u64(i, path)], &answers[max_u64(i, path)], error);
	return err;
}

void survey_note_failure(struct survey *survey, unsigned path)
{
	/* A failure before the first answer may be from before both servers came up. */
	if (timer_is_running(&survey->deadline))
		survey->answers[path].is_in = true;
}

static unsigned ask_again(struct survey *survey)
{
	unsigned paths = 0;

	timer_start(&survey->deadline, survey->loop, SURVEY_TIMEOUT);
	for (unsigned i = 0; i < survey->path_count; i++) {
		struct survey_answer *answer = &survey->answers[i];

		if (!id_is_set(&answer->instance))
			continue;
		answer->is_in = false;
		answer->earlier_instance = answer->instance;
		answer->instance = (struct id){0};
		paths |= BIT(i);
	}
	return paths;
}

unsigned survey_review(struct survey *survey)
{
	bool are_all_in = true;

	if (!survey->is_open)
		return 0;
	for (unsigned i = 0; i < survey->path_count; i++) {
		are_all_in &= survey->answers[i].is_in;
		for (unsigned j = 0; j < i; j++)
			if (instances_differ(&survey->answers[i], &survey->answers[j]))
				return ask_again(survey);
	}
	if (are_all_in)
		survey_end(survey);
	return 0;
}
