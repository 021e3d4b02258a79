#include "server/session/session_request.h"

#include "common/base/log.h"
#include "server/session/violation.h"

void session_request_decode(struct session_request *request, struct conn *conn,
			    const struct wire_open *open)
{
	struct lease_claim *claim = &request->claim;
	char holder[WIRE_HOLDER_BYTES];

	*request = (struct session_request){
		.conn = conn,
		.claim.token = open->lease_token,
		.claim.run = from_le64(open->run),
		.claim.session = open->session,
		.claim.epoch = from_le64(open->epoch),
		.claim.duration = wire_ms_duration(from_le64(open->lease_ms)),
		.is_writer = wire_has_flag(&open->header, WIRE_OPEN_WRITE),
		.is_takeover = wire_has_flag(&open->header, WIRE_OPEN_TAKEOVER),
		.path = from_le32(open->path),
		.generation = from_le64(open->generation),
	};
	request->excludes_writers =
		!request->is_writer && wire_has_flag(&open->header, WIRE_OPEN_NO_WRITER);
	text_escape(holder, sizeof(holder), open->holder);
	text_format(claim->holder, sizeof(claim->holder), "%s at %s", holder, conn->name);
	client_names_take_host(&claim->names, holder);
	text_copy(claim->names.address, sizeof(claim->names.address),
		  address_of_socket(conn->info.kind, &conn->info.peer).host);
	text_copy(claim->names.identity, sizeof(claim->names.identity), conn->identity);
}

int session_request_negotiate(struct session_request *request, const struct wire_open *open,
			      size_t size, const struct server_settings *settings,
			      struct error *error)
{
	if (!wire_has_required_features(open->features))
		return error_set_reason(error, REASON_VERSION_MISMATCH,
					"the client is release 0.1.0, which this server does not "
					"serve; upgrade the client");
	if (size < sizeof(*open))
		return client_violation(error, "an OPEN that lacks its checkpoint");
	if (request->path >= WIRE_PATHS_MAX || !id_is_set(&request->claim.session))
		return client_violation(error, "an OPEN for no valid session or path");
	request->seen = checkpoint_from_wire(&open->checkpoint);
	return conn_params_negotiate(&request->params, open, settings, request->conn->info.kind,
				     error);
}
