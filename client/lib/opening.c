#include "client/lib/opening.h"

#include <string.h>

#include "common/base/escape.h"

enum {
	STAGING_BYTES_MAX = 1 << 30,
	BLOCK_BYTES_MAX = 64 * 1024,
};

/* EXPORT. */

static bool is_sane_export(const struct wire_export *export)
{
	uint32_t block_bytes = from_le32(export->block_bytes);
	struct block_limits limits = wire_limits_read(&export->limits);
	char printable[EXPORT_NAME_BYTES];

	/* The name goes on to NBD clients, status and metrics. */
	text_escape(printable, sizeof(printable), export->name);
	return id_is_set(&export->id) && id_is_set(&export->instance) && export->name[0] != '\0' &&
	       strcmp(printable, export->name) == 0 && __builtin_popcount(block_bytes) == 1 &&
	       block_bytes <= BLOCK_BYTES_MAX &&
	       __builtin_popcount(limits.logical_block_size) <= 1 &&
	       limits.logical_block_size % 512 == 0 &&
	       __builtin_popcount(limits.physical_block_size) <= 1;
}

int opening_read_export(const struct wire_export *message, struct found_export *found,
			struct error *error)
{
	if (!is_sane_export(message))
		return wire_violation(error, "an export that could not exist");
	*found = (struct found_export){
		.id = message->id,
		.instance = message->instance,
		.size = from_le64(message->size),
		.block_bytes = from_le32(message->block_bytes),
		.limits = wire_limits_read(&message->limits),
		.is_read_only = wire_has_flag(&message->header, WIRE_EXPORT_READ_ONLY),
		.is_rotational = wire_has_flag(&message->header, WIRE_EXPORT_ROTATIONAL),
	};
	text_copy(found->name, sizeof(found->name), message->name);
	return 0;
}

void opening_describe_volume(const struct found_export *found, struct volume *volume)
{
	text_copy(volume->name, sizeof(volume->name), found->name);
	volume->limits = found->limits;
	volume->block_bytes = (uint32_t)max_u64(
		found->block_bytes, min_u64(found->limits.physical_block_size, BLOCK_BYTES_MAX));
	volume->is_rotational = found->is_rotational;
	volume->is_read_only = found->is_read_only;
}

/* OPEN. */

static uint32_t open_flags(const struct open_request *request)
{
	return (request->is_writer ? WIRE_OPEN_WRITE : 0) |
	       (request->is_takeover ? WIRE_OPEN_TAKEOVER : 0) |
	       (request->excludes_writers ? WIRE_OPEN_NO_WRITER : 0) |
	       (request->needs_all_queues ? WIRE_OPEN_ALL_QUEUES : 0) |
	       (request->encrypt == TOGGLE_ON ? WIRE_OPEN_ENCRYPT : 0) |
	       (request->encrypt == TOGGLE_OFF ? WIRE_OPEN_PLAIN : 0);
}

struct wire_open opening_write_open(const struct open_request *request)
{
	uint32_t base_count = (uint32_t)min_u64(request->queue_count, WIRE_BASE_QUEUES);
	struct wire_open open = {
		.header = wire_header(WIRE_OPEN, open_flags(request)),
		.features = to_le64(WIRE_FEATURES),
		.session = request->session,
		.generation = to_le64(request->generation),
		.lease_token = request->lease_token,
		.run = to_le64(request->run),
		.epoch = to_le64(request->excludes_writers ? request->writer_mark : request->epoch),
		.lease_ms = to_le64(wire_ms_of(request->lease_time)),
		.path = to_le32(request->path),
		.queue_count = to_le32(base_count),
		.more_queue_count = to_le32(request->queue_count - base_count),
		.queue_depth = to_le32(request->queue_depth),
		.message_bytes = to_le32(request->queue_params.message_bytes),
		.message_count = to_le32(request->queue_params.message_count),
		.checkpoint = checkpoint_to_wire(&request->checkpoint),
	};

	text_copy(open.holder, sizeof(open.holder), request->holder);
	return open;
}

/* OPENED. */

static void decode_opened(const struct wire_opened *message, struct opened_export *opened)
{
	*opened = (struct opened_export){
		.features = wire_common_features(message->features),
		.instance = message->instance,
		.cache = message->cache,
		.epoch = from_le64(message->epoch),
		.size = from_le64(message->size),
		.checkpoint = checkpoint_from_wire(&message->checkpoint),
		.is_encrypted = wire_has_flag(&message->header, WIRE_OPENED_ENCRYPTED),
		.queue_count = from_le32(message->queue_count),
		.queue_params.message_bytes = from_le32(message->message_bytes),
		.queue_params.message_count = from_le32(message->message_count),
	};
	for (unsigned i = 0; i < opened->queue_count; i++) {
		const struct wire_io_queue *io_queue = WIRE_QUEUE_ENTRY(message, io_queues, i);

		opened->tokens[i] = io_queue->token;
		opened->staging[i] = (struct remote_region){
			from_le64(*WIRE_QUEUE_ENTRY(message, staging_addresses, i)),
			from_le32(message->staging_bytes), from_le32(io_queue->staging_key)};
	}
	text_copy(opened->notice, sizeof(opened->notice), message->notice);
}

static bool is_between(uint64_t value, uint64_t lowest, uint64_t highest)
{
	return value >= lowest && value <= highest;
}

static bool are_sane_queues(const struct opened_export *opened, const struct open_request *request)
{
	const struct queue_params *params = &opened->queue_params;

	return is_between(opened->queue_count, 1, request->queue_count) &&
	       is_between(opened->staging[0].bytes, WIRE_IO_BYTES_MAX, STAGING_BYTES_MAX) &&
	       is_between(params->message_bytes, wire_io_queue_params_min.message_bytes,
			  request->queue_params.message_bytes) &&
	       is_between(params->message_count, wire_io_queue_params_min.message_count,
			  request->queue_params.message_count) &&
	       params->message_bytes % KIB == 0 && params->message_count % 2 == 0;
}

static bool is_sane_encryption(const struct opened_export *opened,
			       const struct open_request *request, bool is_authenticated)
{
	if (!opened->is_encrypted)
		return request->encrypt != TOGGLE_ON;
	return is_authenticated;
}

int opening_read_opened(const struct wire_opened *message, size_t size,
			const struct open_request *request, bool is_authenticated,
			struct opened_export *opened, struct error *error)
{
	uint32_t room = size >= sizeof(*message) ? WIRE_QUEUES_MAX : WIRE_BASE_QUEUES;

	if (from_le32(message->queue_count) > room)
		return wire_violation(error, "a grant of more queues than it describes");
	decode_opened(message, opened);
	opened->queue_params.transfer_count = request->queue_params.transfer_count;
	if (!wire_has_required_features(message->features) || !id_is_set(&opened->instance) ||
	    opened->size > INT64_MAX || from_le32(message->queue_depth) != request->queue_depth ||
	    !are_sane_queues(opened, request) ||
	    !is_sane_encryption(opened, request, is_authenticated))
		return wire_violation(error, "a grant that was not asked for, or could not work");
	return 0;
}
