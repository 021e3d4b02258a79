#include "common/wire/wire.h"

#define FROZEN_SIZE(type, size) static_assert(sizeof(type) == (size), "this is a released format")
FROZEN_SIZE(struct wire_private_data, LINK_PRIVATE_DATA_BYTES);
FROZEN_SIZE(struct wire_hello, 16);
FROZEN_SIZE(struct wire_refusal, 784);
FROZEN_SIZE(struct wire_number, 16);
FROZEN_SIZE(struct wire_test, 32);
FROZEN_SIZE(struct wire_name, 264);
FROZEN_SIZE(struct wire_export, 352);
FROZEN_SIZE(struct wire_open, 256);
FROZEN_SIZE(struct wire_opened, 2688);
FROZEN_SIZE(struct wire_checkpoint, 24);
FROZEN_SIZE(struct wire_grants, 528);
FROZEN_SIZE(struct wire_grant, 24);
FROZEN_SIZE(struct wire_usage, 48);
FROZEN_SIZE(struct wire_request, 32);
FROZEN_SIZE(struct wire_reply, 16);
FROZEN_SIZE(struct wire_extent, 8);

const struct queue_params wire_control_params = {.message_bytes = 10 * KIB, .message_count = 4};
const struct queue_params wire_io_queue_params = {64 * KIB, 8, 256};
const struct queue_params wire_io_queue_params_min = {16 * KIB, 4, 256};

#define END_OF(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

static const struct {
	size_t size;
	size_t text_end; /* 0 if it has no text */
} layouts[WIRE_TYPE_COUNT] = {
	[WIRE_HELLO] = {sizeof(struct wire_hello), 0},
	[WIRE_REFUSAL] = {sizeof(struct wire_refusal), END_OF(struct wire_refusal, text)},
	[WIRE_TLS] = {sizeof(struct wire_header), 0},
	[WIRE_ECHO] = {sizeof(struct wire_header), 0},
	[WIRE_PING] = {sizeof(struct wire_number), 0},
	[WIRE_PONG] = {sizeof(struct wire_number), 0},
	[WIRE_LIST] = {sizeof(struct wire_name), END_OF(struct wire_name, name)},
	[WIRE_LOOKUP] = {sizeof(struct wire_name), END_OF(struct wire_name, name)},
	[WIRE_EXPORT] = {sizeof(struct wire_export), END_OF(struct wire_export, name)},
	/* The server checks for the rest after the features, so that it can name an old client. */
	[WIRE_OPEN] = {END_OF(struct wire_open, holder), END_OF(struct wire_open, holder)},
	[WIRE_OPENED] = {END_OF(struct wire_opened, checkpoint),
			 END_OF(struct wire_opened, notice)},
	[WIRE_FENCE] = {sizeof(struct wire_number), 0},
	[WIRE_FENCED] = {sizeof(struct wire_number), 0},
	[WIRE_CLOSE] = {sizeof(struct wire_header), 0},
	[WIRE_CLOSED] = {sizeof(struct wire_header), 0},
	[WIRE_TEST] = {sizeof(struct wire_test), 0},
	[WIRE_TEST_READY] = {sizeof(struct wire_test), 0},
	[WIRE_TEST_WRITTEN] = {sizeof(struct wire_number), 0},
	[WIRE_CHECKPOINT] = {sizeof(struct wire_checkpoint_message), 0},
	[WIRE_GRANTS] = {sizeof(struct wire_grants), END_OF(struct wire_grants, offer.why_staged)},
	[WIRE_USAGE] = {sizeof(struct wire_usage), 0},
	[WIRE_WRITERS] = {sizeof(struct wire_number), 0},
};

int wire_violation(struct error *error, const char *what)
{
	return error_set(
		error, -EPROTO,
		"the peer broke the protocol with %s; check that it is rdma-nbd, and if so "
		"report this",
		what);
}

int wire_check_control(void *message, size_t size, struct error *error)
{
	const struct wire_header *header = message;
	uint32_t type = size >= sizeof(*header) ? from_le32(header->type) : 0;

	if (type == 0 || type >= WIRE_TYPE_COUNT)
		return wire_violation(error, "a message of an unknown type");
	if (size < layouts[type].size)
		return wire_violation(error, "a message that is too short");
	if (layouts[type].text_end > 0)
		((char *)message)[layouts[type].text_end - 1] = '\0';
	return 0;
}

int wire_explain_risen_mark(struct error *error)
{
	return error_set_reason(error, REASON_WRITER_ADMITTED,
				"a writer has been admitted, so reads could mix old and new data; "
				"start again once it has left, or give --shared");
}

enum wire_reason wire_reason_of(enum error_class class)
{
	static const enum wire_reason reasons[] = {
		[ERROR_RETRY] = WIRE_REASON_UNAVAILABLE,
		[ERROR_DENIED] = WIRE_REASON_DENIED,
		[ERROR_LOST] = WIRE_REASON_LOST,
		[ERROR_STOPPED] = WIRE_REASON_STOPPED,
	};

	return reasons[class];
}

enum error_class wire_reason_class(uint32_t reason)
{
	switch (reason) {
	case WIRE_REASON_DENIED:
		return ERROR_DENIED;
	case WIRE_REASON_LOST:
		return ERROR_LOST;
	case WIRE_REASON_STOPPED:
		return ERROR_STOPPED;
	default:
		return ERROR_RETRY;
	}
}

static const int status_codes[] = {
	[WIRE_OK] = 0,
	[WIRE_IO_ERROR] = -EIO,
	[WIRE_INVALID] = -EINVAL,
	[WIRE_NO_SPACE] = -ENOSPC,
	[WIRE_READ_ONLY] = -EPERM,
	[WIRE_UNSUPPORTED] = -ENOTSUP,
};

enum wire_status wire_status_of(int code)
{
	for (unsigned status = 0; status < ARRAY_LENGTH(status_codes); status++)
		if (status_codes[status] == code)
			return status;
	return code == -EDQUOT || code == -EFBIG ? WIRE_NO_SPACE : WIRE_IO_ERROR;
}

int wire_status_code(uint32_t status)
{
	return status < ARRAY_LENGTH(status_codes) ? status_codes[status] : -EIO;
}

uint64_t wire_ms_of(uint64_t duration)
{
	return duration == FOREVER ? UINT64_MAX : duration / MILLISECOND;
}

uint64_t wire_ms_duration(uint64_t ms)
{
	return ms >= FOREVER / MILLISECOND ? FOREVER : ms * MILLISECOND;
}

const char *wire_data_path_name(bool reads_are_one_sided, bool all_is_one_sided)
{
	if (!reads_are_one_sided)
		return "staged";
	return all_is_one_sided ? "one-sided" : "one-sided reads";
}

struct wire_limits wire_limits_of(const struct block_limits *limits)
{
	return (struct wire_limits){
		.logical_block_size = to_le32(limits->logical_block_size),
		.physical_block_size = to_le32(limits->physical_block_size),
		.minimum_io_size = to_le32(limits->minimum_io_size),
		.optimal_io_size = to_le32(limits->optimal_io_size),
		.discard_granularity = to_le32(limits->discard_granularity),
	};
}

struct block_limits wire_limits_read(const struct wire_limits *limits)
{
	return (struct block_limits){
		.logical_block_size = from_le32(limits->logical_block_size),
		.physical_block_size = from_le32(limits->physical_block_size),
		.minimum_io_size = from_le32(limits->minimum_io_size),
		.optimal_io_size = from_le32(limits->optimal_io_size),
		.discard_granularity = from_le32(limits->discard_granularity),
	};
}
