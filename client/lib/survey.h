/*
 * At start, hears from every target before any is opened, so that no race chooses among targets
 * that lead to different disks.
 */
#pragma once

#include "common/wire/wire.h"

struct path;
struct client_session;

struct survey_answer {
	bool is_in; /* it has answered, or failed, since the first one answered */
	struct id export;
	struct id instance;         /* none from an older server */
	struct id earlier_instance; /* its answer before it was asked again */
	uint64_t size;
};

struct survey {
	bool is_open;
	struct timer deadline; /* runs from the first answer */
	struct survey_answer answers[WIRE_PATHS_MAX];
};

void survey_start(struct client_session *session);
void survey_end(struct client_session *session);

/* If two targets differ, it fails the whole remote, and gives that error. */
int survey_note_answer(struct path *path, const struct wire_export *export,
		       const struct id *instance, struct error *error);
void survey_note_failure(struct path *path);
/* Ends it once all have been heard from. */
void survey_review(struct client_session *session);
