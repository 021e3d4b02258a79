/*
 * At start, hears from every target before any is opened, so that no race chooses among targets
 * that lead to different disks.
 */
#pragma once

#include "client/lib/opening.h"

struct survey_answer {
	struct address_text target;
	bool is_in; /* it has answered, or failed, since the first one answered */
	struct id export;
	struct id instance;         /* none until it has answered */
	struct id earlier_instance; /* its answer before it was asked again */
	uint64_t size;
};

struct survey {
	struct loop *loop;
	struct task *ended;
	bool is_open;
	struct timer deadline; /* runs from the first answer */
	unsigned path_count;
	struct survey_answer answers[WIRE_PATHS_MAX];
};

/* Defers `ended` when it is over. A survey that is never started counts as over. */
void survey_start(struct survey *survey, struct loop *loop, unsigned path_count,
		  struct task *ended);
void survey_end(struct survey *survey);
bool survey_is_open(const struct survey *survey);

/* Fails if two targets differ. */
int survey_note_answer(struct survey *survey, unsigned path, const struct address_text *target,
		       const struct found_export *found, struct error *error);
void survey_note_failure(struct survey *survey, unsigned path);
/* Ends it if all have been heard from. Returns a bit for each path that must look up again. */
unsigned survey_review(struct survey *survey);
