/* A client's OPEN, decoded: which session it joins, and what it asks for. */
#pragma once

#include "server/session/conn.h"
#include "server/session/lease.h"

struct session_request {
	struct conn *conn;
	struct lease_claim claim; /* who it says that it is; a reader's lease fields mean nothing */
	bool is_writer;
	bool is_takeover;
	bool excludes_writers; /* a reader that will not share; its epoch is its writer mark */
	unsigned path;
	uint64_t generation;
	struct conn_params params;
	struct checkpoint seen; /* the latest that the session has been told of; or none */
	uint64_t
		state_version; /* the export's state must be durable up to this, before it writes */
};

/* Decodes who the client is. That cannot fail, so that every refusal can name it. */
void session_request_decode(struct session_request *request, struct conn *conn,
			    const struct wire_open *open);
/* Decodes and checks the rest of the `size` bytes of the message. */
int session_request_negotiate(struct session_request *request, const struct wire_open *open,
			      size_t size, const struct server_settings *settings,
			      struct error *error);
