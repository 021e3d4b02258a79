/* A session in words: its status report, and the lines that it logs at the start. */
#pragma once

#include "client/lib/session.h"
#include "common/report.h"

/* The caller owns it. Its fields are a public interface: see docs/status.md. */
json_object *client_session_report(struct client_session *session, bool is_stopping);
void client_session_log_start(struct client_session *session);

struct target_text {
	char text[sizeof(struct address_text) + EXPORT_NAME_BYTES];
};

/* ADDRESS/EXPORT, for that path of a session that has started. */
struct target_text client_session_target_text(const struct client_session_status *status,
					      unsigned index);
