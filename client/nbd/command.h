/* Requests and replies of the transmission phase, on plain bytes: nothing here does I/O. */
#pragma once

#include "client/nbd/protocol.h"
#include "client/session/volume.h"

struct nbd_command {
	__be64 cookie;
	uint64_t offset;
	uint32_t length;
	uint16_t type;
	uint16_t flags;
};

/* What precedes a reply's data. */
struct nbd_reply_header {
	union {
		struct nbd_wire_simple_reply simple;
		struct nbd_wire_structured_reply chunk;
		uint8_t bytes[sizeof(struct nbd_wire_structured_reply)];
	} __attribute__((packed));
	uint8_t size;
};

/* Takes the bytes of a struct nbd_wire_request. Returns false if the magic is wrong. */
bool nbd_command_decode(const void *bytes, struct nbd_command *command);

/* The error that refuses the command, or NBD_OK. Not for NBD_DISC. */
enum nbd_error nbd_command_check(const struct nbd_command *command, const struct volume *volume,
				 const struct nbd_negotiated *negotiated);

/* For a command that passed the check: describes `length` bytes of it, from `position` on. */
void nbd_command_to_op(const struct nbd_command *command, uint32_t position, uint32_t length,
		       struct disk_op *op);
bool nbd_command_modifies(const struct nbd_command *command);
enum nbd_error nbd_error_of_result(const struct nbd_command *command, int result);

/* A whole reply that carries no data. */
struct nbd_reply_header nbd_reply_status(const struct nbd_command *command,
					 const struct nbd_negotiated *negotiated,
					 enum nbd_error error);

/* The header for `length` bytes of a read, from `position` on. A simple reply has only one. */
struct nbd_reply_header nbd_reply_data(const struct nbd_command *command,
				       const struct nbd_negotiated *negotiated, uint32_t position,
				       uint32_t length);

/* The header for the extents, which are converted in place to their wire format. */
struct nbd_reply_header nbd_reply_extents(const struct nbd_command *command,
					  struct disk_extent *extents, uint32_t count);
