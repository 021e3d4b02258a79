#include "client/serve/inheritance.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/*
 * Programs of different releases must agree on this. The subject is "EXPORT_ID EPOCH SIZE
 * OWNS_NAME", the first socket is the listening one, and the others are connections with these
 * flags.
 */
enum {
	HAS_STRUCTURED_REPLIES = BIT(0),
	HAS_ALLOCATION_CONTEXT = BIT(1),
};

static_assert(1 + NBD_CONNS_MAX <= HANDOVER_SOCKETS_MAX, "every connection must fit");

void serve_inheritance_pack(const struct serve_inheritance *inheritance, struct handover *handover)
{
	*handover = (struct handover){
		.lockfile_fd = -1, .socket_count = 1, .socket_fds = {inheritance->listening_fd}};
	text_format(handover->subject, sizeof(handover->subject), "%s %" PRIu64 " %" PRIu64 " %d",
		    id_text(&inheritance->export).text, inheritance->epoch, inheritance->size,
		    inheritance->owns_socket_name);
	for (unsigned i = 0; i < inheritance->connections.count; i++) {
		const struct nbd_peer *peer = &inheritance->connections.peers[i];

		handover->socket_fds[handover->socket_count] = peer->fd;
		handover->socket_flags[handover->socket_count++] =
			(peer->negotiated.has_structured_replies ? HAS_STRUCTURED_REPLIES : 0) |
			(peer->negotiated.has_allocation_context ? HAS_ALLOCATION_CONTEXT : 0);
	}
}

int serve_inheritance_unpack(const struct handover *handover, struct serve_inheritance *inheritance,
			     struct error *error)
{
	struct id_text export;

	*inheritance = (struct serve_inheritance){.listening_fd = handover->socket_fds[0]};
	text_copy(export.text, sizeof(export.text), handover->subject);
	if (handover->socket_count == 0 || handover->socket_count > 1 + NBD_CONNS_MAX ||
	    !id_parse(export.text, &inheritance->export))
		return error_set(error, -EINVAL,
				 "RDMA_NBD_RESTART was not set by a restart of 'serve'; unset it");

	char *rest;

	inheritance->epoch = strtoull(handover->subject + strlen(export.text), &rest, 10);
	inheritance->size = strtoull(rest, &rest, 10);
	inheritance->owns_socket_name = strtoul(rest, NULL, 10) != 0;
	for (unsigned i = 1; i < handover->socket_count; i++) {
		unsigned flags = handover->socket_flags[i];

		inheritance->connections.peers[inheritance->connections.count++] =
			(struct nbd_peer){
				.fd = handover->socket_fds[i],
				.negotiated.has_structured_replies = flags & HAS_STRUCTURED_REPLIES,
				.negotiated.has_allocation_context = flags & HAS_ALLOCATION_CONTEXT,
			};
	}
	return 0;
}
