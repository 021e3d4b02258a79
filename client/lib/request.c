#include "client/lib/request.h"

#include <inttypes.h>
#include <string.h>

static_assert((int)RDMA_NBD_FUA == (int)DISK_FUA && (int)RDMA_NBD_NO_HOLE == (int)DISK_NO_HOLE &&
		      (int)RDMA_NBD_FAST_ZERO == (int)DISK_FAST_ZERO,
	      "flags pass through");
static_assert(sizeof(struct rdma_nbd_extent) == sizeof(struct disk_extent) &&
		      (int)RDMA_NBD_EXTENT_HOLE == (int)DISK_EXTENT_HOLE &&
		      (int)RDMA_NBD_EXTENT_ZERO == (int)DISK_EXTENT_ZERO,
	      "extents are decoded into the caller's array");

static const struct command_rules {
	const char *name;
	enum disk_command command;
	unsigned flags;
	bool has_data;
} commands[] = {
	[RDMA_NBD_CMD_READ] = {"read", DISK_READ, 0, true},
	[RDMA_NBD_CMD_WRITE] = {"write", DISK_WRITE, DISK_FUA, true},
	[RDMA_NBD_CMD_FLUSH] = {"flush", DISK_FLUSH, 0, false},
	[RDMA_NBD_CMD_TRIM] = {"trim", DISK_TRIM, DISK_FUA, false},
	[RDMA_NBD_CMD_ZERO] = {"zero", DISK_ZERO, DISK_FUA | DISK_NO_HOLE | DISK_FAST_ZERO, false},
	[RDMA_NBD_CMD_EXTENTS] = {"query for extents", DISK_EXTENTS, 0, true},
};

static int check_command(const struct rdma_nbd_request *request, struct error *error)
{
	if (request->command < ARRAY_LENGTH(commands))
		return 0;
	return error_set(error, -EINVAL, "there is no command %u; give one of RDMA_NBD_CMD_*",
			 request->command);
}

int request_check(const struct rdma_nbd_request *request, const struct volume *volume,
		  struct error *error)
{
	if (check_command(request, error) < 0)
		return -EINVAL;

	const struct command_rules *rules = &commands[request->command];
	uint64_t size = atomic_load_explicit(&volume->size, memory_order_relaxed);

	if (request->flags & ~rules->flags)
		return error_set(error, -EINVAL, "a %s does not take the flags %#x; drop them",
				 rules->name, request->flags & ~rules->flags);
	if (rules->command == DISK_FLUSH)
		return 0;
	if (disk_command_modifies(rules->command) && volume->is_read_only)
		return error_set(
			error, -EROFS,
			"%s is read-only for this client; check RDMA_NBD_READ_ONLY and the "
			"server's settings",
			volume->name);
	if (!range_fits(request->offset, request->length, size))
		return error_set(error, -EINVAL,
				 "a %s of %" PRIu64 " bytes at offset %" PRIu64
				 " goes past the end of %s; stay within its %" PRIu64 " bytes",
				 rules->name, request->length, request->offset, volume->name, size);
	if (rules->command == DISK_EXTENTS && request->extent_count == 0)
		return error_set(error, -EINVAL, "there is no room for extents; give room for one");
	return rules->has_data && request->length > 0 ? check_pointer(request->data, "data", error)
						      : 0;
}

void request_to_op(const struct rdma_nbd_request *request, struct disk_op *op)
{
	op->command = commands[request->command].command;
	op->flags = request->flags;
	op->offset = op->command != DISK_FLUSH ? request->offset : 0;
	op->length = op->command != DISK_FLUSH ? (uint32_t)request->length : 0;
	op->extent_count = (uint32_t)min_u64(request->extent_count, DISK_EXTENTS_MAX);
	op->data = request->data;
}

int request_explain(const struct rdma_nbd_request *request, const char *cause, struct error *error)
{
	char what[96];

	if (check_command(request, error) < 0)
		return -EINVAL;
	text_format(what, sizeof(what), "a %s", commands[request->command].name);
	if (request->command != RDMA_NBD_CMD_FLUSH)
		text_append(what, sizeof(what), " at offset %" PRIu64, request->offset);
	if (cause != NULL)
		return error_set(error, request->result, "%s failed: %s", what, cause);
	if (request->result == -ENOTSUP && (request->flags & RDMA_NBD_FAST_ZERO))
		return error_set(error, -ENOTSUP, "%s would be slow; drop RDMA_NBD_FAST_ZERO",
				 what);
	return error_set(error, request->result, "%s failed: %s; see the server's log", what,
			 strerror(-request->result));
}
