#include "client/nbd/handshake.h"

#include <string.h>

#define ALLOCATION_CONTEXT "base:allocation"

enum {
	EXPORT_NAME_PADDING_BYTES = 124,
	PREFERRED_BLOCK_BYTES_MIN = 4096,
};

/* Reads a message field by field. A read past its end returns zeroes, and marks it malformed. */
struct cursor {
	const uint8_t *next;
	size_t left;
	bool is_malformed;
};

struct string {
	const uint8_t *bytes;
	size_t length;
};

static const uint8_t *take_bytes(struct cursor *cursor, size_t size)
{
	if (size > cursor->left) {
		cursor->is_malformed = true;
		return NULL;
	}
	cursor->next += size;
	cursor->left -= size;
	return cursor->next - size;
}

static uint64_t take_number(struct cursor *cursor, size_t size)
{
	const uint8_t *bytes = take_bytes(cursor, size);
	uint64_t number = 0;

	for (size_t i = 0; bytes != NULL && i < size; i++)
		number = number << 8 | bytes[i];
	return number;
}

static struct string take_string(struct cursor *cursor)
{
	size_t length = take_number(cursor, 4);
	const uint8_t *bytes = take_bytes(cursor, length);

	if (length > NBD_MAX_STRING)
		cursor->is_malformed = true;
	return (struct string){bytes, bytes != NULL ? length : 0};
}

static bool string_is(struct string string, const char *text)
{
	return string.length == strlen(text) &&
	       (string.length == 0 || memcmp(string.bytes, text, string.length) == 0);
}

static void put_number(struct nbd_handshake *handshake, uint64_t number, size_t size)
{
	assert(range_fits(handshake->reply_bytes, size, sizeof(handshake->reply)));
	while (size-- > 0)
		handshake->reply[handshake->reply_bytes++] = (uint8_t)(number >> 8 * size);
}

static void put_text(struct nbd_handshake *handshake, const char *text)
{
	while (*text != '\0')
		put_number(handshake, (uint8_t)*text++, 1);
}

static void put_reply_header(struct nbd_handshake *handshake, uint32_t type, size_t length)
{
	put_number(handshake, NBD_REP_MAGIC, 8);
	put_number(handshake, handshake->option, 4);
	put_number(handshake, type, 4);
	put_number(handshake, length, 4);
}

static void acknowledge(struct nbd_handshake *handshake)
{
	put_reply_header(handshake, NBD_REP_ACK, 0);
}

static void refuse(struct nbd_handshake *handshake, uint32_t type, const char *sentence)
{
	put_reply_header(handshake, type, strlen(sentence));
	put_text(handshake, sentence);
}

static void refuse_malformed(struct nbd_handshake *handshake)
{
	refuse(handshake, NBD_REP_ERR_INVALID, "the option is malformed; check its lengths");
}

static void expect(struct nbd_handshake *handshake, enum nbd_handshake_state state, size_t size)
{
	handshake->state = state;
	handshake->message_bytes = size;
	handshake->received_bytes = 0;
}

static void end(struct nbd_handshake *handshake, const char *failure)
{
	handshake->failure = failure;
	expect(handshake, NBD_HANDSHAKE_ENDED, 0);
}

uint16_t nbd_transmission_flags(const struct volume *volume,
				const struct nbd_negotiated *negotiated)
{
	unsigned flags = NBD_FLAG_HAS_FLAGS | NBD_FLAG_SEND_FLUSH | NBD_FLAG_SEND_FUA |
			 NBD_FLAG_CAN_MULTI_CONN | NBD_FLAG_SEND_CACHE;

	if (volume->is_read_only)
		flags |= NBD_FLAG_READ_ONLY;
	else
		flags |= NBD_FLAG_SEND_TRIM | NBD_FLAG_SEND_WRITE_ZEROES | NBD_FLAG_SEND_FAST_ZERO;
	if (volume->is_rotational)
		flags |= NBD_FLAG_ROTATIONAL;
	if (negotiated->has_structured_replies)
		flags |= NBD_FLAG_SEND_DF;
	return (uint16_t)flags;
}

static void put_size_and_flags(struct nbd_handshake *handshake)
{
	put_number(handshake, handshake->volume->size, 8);
	put_number(handshake, nbd_transmission_flags(handshake->volume, &handshake->negotiated), 2);
}

static bool is_our_name(const struct nbd_handshake *handshake, struct string name)
{
	return name.length == 0 || string_is(name, handshake->volume->name);
}

/* Refuses the option if it is malformed, has bytes left over, or names another export. */
static bool check_option(struct nbd_handshake *handshake, const struct cursor *data,
			 struct string name)
{
	char sentence[EXPORT_NAME_BYTES + 64];

	if (data->is_malformed || data->left > 0) {
		refuse_malformed(handshake);
		return false;
	}
	if (is_our_name(handshake, name))
		return true;
	text_format(sentence, sizeof(sentence), "no such export; ask for '%s' or the empty name",
		    handshake->volume->name);
	refuse(handshake, NBD_REP_ERR_UNKNOWN, sentence);
	return false;
}

static void answer_export_name(struct nbd_handshake *handshake, const struct cursor *data)
{
	if (!is_our_name(handshake, (struct string){data->next, data->left})) {
		end(handshake, "it asked for an unknown export; use the empty name");
		return;
	}
	if (handshake->is_full) {
		end(handshake, "there are too many connections; close another first");
		return;
	}
	put_size_and_flags(handshake);
	for (int i = 0; !handshake->omits_zeroes && i < EXPORT_NAME_PADDING_BYTES; i++)
		put_number(handshake, 0, 1);
	expect(handshake, NBD_HANDSHAKE_AGREED, 0);
}

static void answer_list(struct nbd_handshake *handshake, const struct cursor *data)
{
	const char *name = handshake->volume->name;

	if (data->left > 0) {
		refuse_malformed(handshake);
		return;
	}
	put_reply_header(handshake, NBD_REP_SERVER, 4 + strlen(name));
	put_number(handshake, strlen(name), 4);
	put_text(handshake, name);
	acknowledge(handshake);
}

static void put_info(struct nbd_handshake *handshake, bool wants_name, bool wants_block_size)
{
	const struct volume *volume = handshake->volume;

	put_reply_header(handshake, NBD_REP_INFO, 12);
	put_number(handshake, NBD_INFO_EXPORT, 2);
	put_size_and_flags(handshake);
	if (wants_name) {
		put_reply_header(handshake, NBD_REP_INFO, 2 + strlen(volume->name));
		put_number(handshake, NBD_INFO_NAME, 2);
		put_text(handshake, volume->name);
	}
	if (wants_block_size) {
		put_reply_header(handshake, NBD_REP_INFO, 14);
		put_number(handshake, NBD_INFO_BLOCK_SIZE, 2);
		put_number(handshake, 1, 4);
		put_number(handshake, max_u64(volume->block_bytes, PREFERRED_BLOCK_BYTES_MIN), 4);
		put_number(handshake, NBD_PAYLOAD_BYTES_MAX, 4);
	}
}

static void answer_info_or_go(struct nbd_handshake *handshake, struct cursor *data)
{
	struct string name = take_string(data);
	bool wants_name = false, wants_block_size = false;

	for (uint64_t left = take_number(data, 2); left > 0 && !data->is_malformed; left--) {
		uint64_t type = take_number(data, 2);

		wants_name |= type == NBD_INFO_NAME;
		wants_block_size |= type == NBD_INFO_BLOCK_SIZE;
	}
	if (!check_option(handshake, data, name))
		return;
	if (handshake->option == NBD_OPT_GO && handshake->is_full) {
		refuse(handshake, NBD_REP_ERR_POLICY,
		       "there are too many connections; close another first");
		return;
	}
	put_info(handshake, wants_name, wants_block_size);
	acknowledge(handshake);
	if (handshake->option == NBD_OPT_GO)
		expect(handshake, NBD_HANDSHAKE_AGREED, 0);
}

static void answer_structured_reply(struct nbd_handshake *handshake, const struct cursor *data)
{
	if (data->left > 0) {
		refuse_malformed(handshake);
		return;
	}
	handshake->negotiated.has_structured_replies = true;
	acknowledge(handshake);
}

static void answer_meta_context(struct nbd_handshake *handshake, struct cursor *data)
{
	bool is_listing = handshake->option == NBD_OPT_LIST_META_CONTEXT;
	struct string name = take_string(data);
	uint64_t query_count = take_number(data, 4);
	bool matches = is_listing && query_count == 0;

	for (; query_count > 0 && !data->is_malformed; query_count--) {
		struct string query = take_string(data);

		matches |= string_is(query, ALLOCATION_CONTEXT) ||
			   (is_listing && string_is(query, "base:"));
	}
	if (!is_listing && !handshake->negotiated.has_structured_replies) {
		refuse(handshake, NBD_REP_ERR_INVALID,
		       "contexts need structured replies; ask for those first");
		return;
	}
	if (!check_option(handshake, data, name))
		return;
	if (matches) {
		put_reply_header(handshake, NBD_REP_META_CONTEXT, 4 + strlen(ALLOCATION_CONTEXT));
		put_number(handshake, is_listing ? 0 : NBD_ALLOCATION_CONTEXT_ID, 4);
		put_text(handshake, ALLOCATION_CONTEXT);
		handshake->negotiated.has_allocation_context |= !is_listing;
	}
	acknowledge(handshake);
}

static void answer_option(struct nbd_handshake *handshake, struct cursor *data)
{
	switch (handshake->option) {
	case NBD_OPT_EXPORT_NAME:
		answer_export_name(handshake, data);
		break;
	case NBD_OPT_ABORT:
		acknowledge(handshake);
		end(handshake, NULL);
		break;
	case NBD_OPT_LIST:
		answer_list(handshake, data);
		break;
	case NBD_OPT_INFO:
	case NBD_OPT_GO:
		answer_info_or_go(handshake, data);
		break;
	case NBD_OPT_STRUCTURED_REPLY:
		answer_structured_reply(handshake, data);
		break;
	case NBD_OPT_LIST_META_CONTEXT:
	case NBD_OPT_SET_META_CONTEXT:
		answer_meta_context(handshake, data);
		break;
	default:
		refuse(handshake, NBD_REP_ERR_UNSUP,
		       "this option is not supported; go on without it");
	}
}

static void on_option_data(struct nbd_handshake *handshake, struct cursor *data)
{
	bool is_too_big = handshake->message_bytes > sizeof(handshake->message);

	expect(handshake, NBD_HANDSHAKE_AWAITS_OPTION, sizeof(struct nbd_wire_option));
	/* Even a selection that fails replaces the previous one. */
	if (handshake->option == NBD_OPT_SET_META_CONTEXT)
		handshake->negotiated.has_allocation_context = false;
	if (is_too_big && handshake->option != NBD_OPT_EXPORT_NAME)
		refuse(handshake, NBD_REP_ERR_TOO_BIG, "the option is too long; send at most 16K");
	else
		answer_option(handshake, data);
}

static void on_option(struct nbd_handshake *handshake, struct cursor *header)
{
	uint64_t magic = take_number(header, 8);

	handshake->option = (uint32_t)take_number(header, 4);
	uint64_t length = take_number(header, 4);

	if (magic != NBD_OPTS_MAGIC || length > NBD_PAYLOAD_BYTES_MAX) {
		end(handshake, "it sent an invalid option header; check that it speaks NBD");
		return;
	}
	expect(handshake, NBD_HANDSHAKE_AWAITS_OPTION_DATA, length);
	if (length == 0)
		on_option_data(handshake, header);
}

static void on_flags(struct nbd_handshake *handshake, struct cursor *message)
{
	uint64_t flags = take_number(message, 4);

	handshake->omits_zeroes = flags & NBD_FLAG_NO_ZEROES;
	if (flags & ~(uint64_t)(NBD_FLAG_FIXED_NEWSTYLE | NBD_FLAG_NO_ZEROES))
		end(handshake, "it sent unknown handshake flags; check that it speaks NBD");
	else
		expect(handshake, NBD_HANDSHAKE_AWAITS_OPTION, sizeof(struct nbd_wire_option));
}

void nbd_handshake_start(struct nbd_handshake *handshake, const struct volume *volume)
{
	*handshake = (struct nbd_handshake){.volume = volume};
	put_number(handshake, NBD_MAGIC, 8);
	put_number(handshake, NBD_OPTS_MAGIC, 8);
	put_number(handshake, NBD_FLAG_FIXED_NEWSTYLE | NBD_FLAG_NO_ZEROES, 2);
	expect(handshake, NBD_HANDSHAKE_AWAITS_FLAGS, 4);
}

size_t nbd_handshake_wanted(const struct nbd_handshake *handshake)
{
	return handshake->message_bytes - handshake->received_bytes;
}

void nbd_handshake_feed(struct nbd_handshake *handshake, const void *bytes, size_t size)
{
	size_t kept = min_u64(handshake->received_bytes, sizeof(handshake->message));
	size_t fitting = min_u64(size, sizeof(handshake->message) - kept);
	struct cursor message = {handshake->message, kept + fitting, false};

	assert(size > 0 && size <= nbd_handshake_wanted(handshake) && handshake->reply_bytes == 0);
	memcpy(handshake->message + kept, bytes, fitting);
	handshake->received_bytes += size;
	if (nbd_handshake_wanted(handshake) > 0)
		return;
	if (handshake->state == NBD_HANDSHAKE_AWAITS_FLAGS)
		on_flags(handshake, &message);
	else if (handshake->state == NBD_HANDSHAKE_AWAITS_OPTION)
		on_option(handshake, &message);
	else
		on_option_data(handshake, &message);
}
