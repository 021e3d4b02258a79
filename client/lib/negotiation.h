/*
 * Which disk a session is on, and on what terms: it opens the connections that have found the
 * export, and judges the server's answers. What a refusal means for I/O is the session's to say.
 */
#pragma once

#include "client/lib/lease_file.h"
#include "client/lib/multipath.h"
#include "client/lib/session_settings.h"
#include "client/lib/survey.h"

struct negotiation {
	/* The session's, set before negotiation_start(). */
	const struct client_session_settings *settings;
	struct multipath *multipath;
	struct volume *volume;

	struct id session_id;
	uint64_t generation; /* counts the OPENs */
	struct survey survey;
	struct resume_check resume_check;
	struct lease_file lease_file;
};

/* Defers `review` when the survey ends by itself. */
void negotiation_start(struct negotiation *negotiation, const struct lease_file_setup *lease_setup,
		       struct task *review);
/* Opens the connections that wait for it, once the survey is over and a writer has its lease file.
 */
void negotiation_review(struct negotiation *negotiation, bool has_successor);

/* For the events of connections. The first export that is accepted fills in the volume. */

int negotiation_note_found(struct negotiation *negotiation, unsigned index,
			   const struct found_export *found, struct error *error);
int negotiation_note_opened(struct negotiation *negotiation, const struct open_request *request,
			    const struct opened_export *opened, struct error *error);
