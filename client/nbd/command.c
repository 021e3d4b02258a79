#include "client/nbd/command.h"

#include <string.h>

static const struct command_rule {
	enum disk_command disk_command;
	unsigned flags; /* the allowed flags; any command may also carry FUA */
	enum nbd_error past_the_end;
} rules[] = {
	[NBD_CMD_READ] = {DISK_READ, NBD_CMD_FLAG_DF, NBD_EINVAL},
	[NBD_CMD_WRITE] = {DISK_WRITE, 0, NBD_ENOSPC},
	[NBD_CMD_FLUSH] = {DISK_FLUSH, 0, NBD_EINVAL},
	[NBD_CMD_TRIM] = {DISK_TRIM, 0, NBD_EINVAL},
	[NBD_CMD_CACHE] = {DISK_CACHE, 0, NBD_EINVAL},
	[NBD_CMD_WRITE_ZEROES] = {DISK_ZERO, NBD_CMD_FLAG_NO_HOLE | NBD_CMD_FLAG_FAST_ZERO,
				  NBD_ENOSPC},
	[NBD_CMD_BLOCK_STATUS] = {DISK_EXTENTS, NBD_CMD_FLAG_REQ_ONE, NBD_EINVAL},
};

bool nbd_command_decode(const void *bytes, struct nbd_command *command)
{
	struct nbd_wire_request wire;

	memcpy(&wire, bytes, sizeof(wire));
	*command = (struct nbd_command){
		.cookie = wire.cookie,
		.offset = be64toh(wire.offset),
		.length = be32toh(wire.length),
		.type = be16toh(wire.type),
		.flags = be16toh(wire.flags),
	};
	return be32toh(wire.magic) == NBD_REQUEST_MAGIC;
}

bool nbd_command_modifies(const struct nbd_command *command)
{
	return disk_command_modifies(rules[command->type].disk_command);
}

static bool is_agreed(const struct nbd_command *command, const struct nbd_negotiated *negotiated)
{
	if (command->type >= ARRAY_LENGTH(rules) ||
	    (command->flags & ~(rules[command->type].flags | NBD_CMD_FLAG_FUA)))
		return false;
	if (command->flags & NBD_CMD_FLAG_DF)
		return negotiated->has_structured_replies;
	return command->type != NBD_CMD_BLOCK_STATUS || negotiated->has_allocation_context;
}

enum nbd_error nbd_command_check(const struct nbd_command *command, const struct volume *volume,
				 const struct nbd_negotiated *negotiated)
{
	bool has_payload = command->type == NBD_CMD_READ || command->type == NBD_CMD_WRITE;

	assert(command->type != NBD_CMD_DISC);
	if (!is_agreed(command, negotiated))
		return NBD_EINVAL;
	if (command->type == NBD_CMD_FLUSH)
		return command->offset == 0 && command->length == 0 ? NBD_SUCCESS : NBD_EINVAL;
	if (volume->is_read_only && nbd_command_modifies(command))
		return NBD_EPERM;
	if (!range_fits(command->offset, command->length, volume->size))
		return rules[command->type].past_the_end;
	if (command->length == 0 || (has_payload && command->length > NBD_PAYLOAD_BYTES_MAX))
		return NBD_EINVAL;
	return NBD_SUCCESS;
}

void nbd_command_to_op(const struct nbd_command *command, uint32_t position, uint32_t length,
		       struct disk_op *op)
{
	op->command = rules[command->type].disk_command;
	op->offset = command->offset + position;
	op->length = length;
	op->flags = 0;
	op->extent_count = 0;
	if ((command->flags & NBD_CMD_FLAG_FUA) && disk_command_modifies(op->command))
		op->flags |= DISK_FUA;
	if (command->flags & NBD_CMD_FLAG_NO_HOLE)
		op->flags |= DISK_NO_HOLE;
	if (command->flags & NBD_CMD_FLAG_FAST_ZERO)
		op->flags |= DISK_FAST_ZERO;
	if (op->command == DISK_EXTENTS)
		op->extent_count = command->flags & NBD_CMD_FLAG_REQ_ONE ? 1 : DISK_EXTENTS_MAX;
}

enum nbd_error nbd_error_of_result(const struct nbd_command *command, int result)
{
	switch (-result) {
	case 0:
		return NBD_SUCCESS;
	case EPERM:
	case EROFS:
		return NBD_EPERM;
	case ENOSPC:
	case EDQUOT:
	case EFBIG:
		return NBD_ENOSPC;
	case ENOTSUP:
		return command->flags & NBD_CMD_FLAG_FAST_ZERO ? NBD_ENOTSUP : NBD_EIO;
	default:
		return NBD_EIO;
	}
}

static struct nbd_reply_header simple_header(const struct nbd_command *command,
					     enum nbd_error error)
{
	return (struct nbd_reply_header){
		.simple = {htobe32(NBD_SIMPLE_REPLY_MAGIC), htobe32(error), command->cookie},
		.size = sizeof(struct nbd_wire_simple_reply),
	};
}

/* The payload is `fixed_bytes` that the caller fills in, then `data_bytes` sent separately. */
static struct nbd_reply_header chunk_header(const struct nbd_command *command,
					    enum nbd_reply_type type, uint32_t fixed_bytes,
					    uint32_t data_bytes)
{
	return (struct nbd_reply_header){
		.chunk.magic = htobe32(NBD_STRUCTURED_REPLY_MAGIC),
		.chunk.flags = htobe16(NBD_REPLY_FLAG_DONE),
		.chunk.type = htobe16(type),
		.chunk.cookie = command->cookie,
		.chunk.length = htobe32(fixed_bytes + data_bytes),
		.size = (uint8_t)(offsetof(struct nbd_wire_structured_reply, offset) + fixed_bytes),
	};
}

struct nbd_reply_header nbd_reply_status(const struct nbd_command *command,
					 const struct nbd_negotiated *negotiated,
					 enum nbd_error error)
{
	if (error == NBD_SUCCESS || !negotiated->has_structured_replies)
		return simple_header(command, error);

	struct nbd_reply_header header =
		chunk_header(command, NBD_REPLY_TYPE_ERROR, sizeof(__be32) + sizeof(__be16), 0);

	header.chunk.error = htobe32(error);
	header.chunk.message_length = 0;
	return header;
}

struct nbd_reply_header nbd_reply_data(const struct nbd_command *command,
				       const struct nbd_negotiated *negotiated, uint32_t position,
				       uint32_t length)
{
	if (!negotiated->has_structured_replies)
		return simple_header(command, NBD_SUCCESS);

	struct nbd_reply_header header =
		chunk_header(command, NBD_REPLY_TYPE_OFFSET_DATA, sizeof(__be64), length);

	header.chunk.offset = htobe64(command->offset + position);
	if (position + length < command->length)
		header.chunk.flags = 0;
	return header;
}

struct nbd_reply_header nbd_reply_extents(const struct nbd_command *command,
					  struct disk_extent *extents, uint32_t count)
{
	struct nbd_reply_header header = chunk_header(command, NBD_REPLY_TYPE_BLOCK_STATUS,
						      sizeof(__be32), count * sizeof(*extents));

	header.chunk.context_id = htobe32(NBD_ALLOCATION_CONTEXT_ID);
	for (struct disk_extent *extent = extents; extent < extents + count; extent++) {
		uint32_t state = (extent->flags & DISK_EXTENT_HOLE ? NBD_STATE_HOLE : 0) |
				 (extent->flags & DISK_EXTENT_ZERO ? NBD_STATE_ZERO : 0);

		extent->length = htobe32((uint32_t)min_u64(extent->length, command->length));
		extent->flags = htobe32(state);
	}
	return header;
}
