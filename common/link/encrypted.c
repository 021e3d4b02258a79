/*
 * The user's writes and messages wait in one queue. Draining it packs them, as records, into the
 * inner link's messages, encrypting each straight from where it lies. docs/protocol-security.md
 * has the format.
 */
#include "common/link/encrypted.h"

#include <endian.h>
#include <linux/types.h>
#include <stdlib.h>
#include <string.h>

enum {
	WRITES_MAX = 248,
	MESSAGES_MAX = 8,
	QUEUE_LENGTH = WRITES_MAX + MESSAGES_MAX,
	RECORD_ALIGNMENT = CIPHER_BLOCK_BYTES,
};

enum record_kind {
	RECORD_MESSAGE = 1,
	RECORD_WRITE = 2,
};

struct record_header {
	__le32 kind;
	__le32 length; /* of the payload, without its padding */
	__le64 offset; /* in the receiver's inbound region; 0 for a message */
};

static_assert(sizeof(struct record_header) == RECORD_ALIGNMENT, "payloads start on a block");

/* What is left to send of a write or a message. */
struct pending {
	enum record_kind kind;
	uint32_t length;
	const uint8_t *data;
	uint64_t offset;
};

enum sealed_state {
	SEALED_WORKING,
	SEALED_FAILING, /* the user has yet to hear */
	SEALED_ENDED,
};

struct sealed_link {
	struct link link;
	struct link *inner;
	struct cipher *cipher;
	uint8_t *inbound;
	size_t inbound_size;
	size_t record_space; /* in one inner message */

	struct loop *loop;
	const struct link_user *user;
	void *context;
	struct task tell_user;
	bool is_user_waiting;
	enum sealed_state state;
	int failure;
	struct error error;

	/* Both are rings. The message buffer after those that are queued is the open one. */
	struct pending queue[QUEUE_LENGTH];
	unsigned queue_first, queue_count;
	uint8_t *messages;
	unsigned message_first, message_count;
};

static struct sealed_link *sealed_of(struct link *link)
{
	return container_of(link, struct sealed_link, link);
}

static void report_broken(struct sealed_link *sealed, int code, const struct error *error)
{
	if (sealed->state == SEALED_ENDED)
		return;
	sealed->state = SEALED_ENDED;
	sealed->user->broken(sealed->context, code, error);
}

/* A task, since no callback may run within a call of the user's. */
static void tell_user(struct task *task)
{
	struct sealed_link *sealed = container_of(task, struct sealed_link, tell_user);

	if (sealed->state == SEALED_WORKING)
		sealed->user->writable(sealed->context);
	else
		report_broken(sealed, sealed->failure, &sealed->error);
}

/* Sending. */

static unsigned sealed_room(struct link *link)
{
	struct sealed_link *sealed = sealed_of(link);

	return WRITES_MAX - (sealed->queue_count - sealed->message_count);
}

static uint8_t *next_message_buffer(struct sealed_link *sealed)
{
	size_t index = (sealed->message_first + sealed->message_count) % MESSAGES_MAX;

	return sealed->messages + index * sealed->link.message_capacity;
}

static void *sealed_open_message(struct link *link)
{
	struct sealed_link *sealed = sealed_of(link);

	return sealed->message_count < MESSAGES_MAX ? next_message_buffer(sealed) : NULL;
}

static void queue_add(struct sealed_link *sealed, struct pending pending)
{
	if (sealed->state != SEALED_WORKING)
		return;
	sealed->queue[(sealed->queue_first + sealed->queue_count++) % QUEUE_LENGTH] = pending;
	if (pending.kind == RECORD_MESSAGE)
		sealed->message_count++;
	if (sealed->message_count == MESSAGES_MAX || sealed_room(&sealed->link) < LINK_ROOM_MIN)
		sealed->is_user_waiting = true;
}

static void queue_remove_first(struct sealed_link *sealed)
{
	if (sealed->queue[sealed->queue_first].kind == RECORD_MESSAGE) {
		sealed->message_first = (sealed->message_first + 1) % MESSAGES_MAX;
		sealed->message_count--;
	}
	sealed->queue_first = (sealed->queue_first + 1) % QUEUE_LENGTH;
	sealed->queue_count--;
	if (sealed->is_user_waiting)
		loop_defer(sealed->loop, &sealed->tell_user);
}

static void sealed_send_message(struct link *link, size_t size)
{
	struct sealed_link *sealed = sealed_of(link);

	assert(size > 0 && size <= link->message_capacity && sealed->message_count < MESSAGES_MAX);
	queue_add(sealed, (struct pending){.kind = RECORD_MESSAGE,
					   .length = (uint32_t)size,
					   .data = next_message_buffer(sealed)});
}

static void sealed_write(struct link *link, const struct link_transfer *transfer)
{
	assert(transfer->length > 0 && !transfer->notify && sealed_room(link) > 0);
	queue_add(sealed_of(link), (struct pending){.kind = RECORD_WRITE,
						    .length = transfer->length,
						    .data = transfer->data,
						    .offset = transfer->peer_address});
}

/* Seals as much of `pending` as fits in `space`. Returns the bytes used, 0 if it has to wait. */
static size_t seal_record(struct cipher *cipher, struct pending *pending, uint8_t *to, size_t space)
{
	static const uint8_t padding[RECORD_ALIGNMENT];
	struct record_header header;

	if (space <= sizeof(header))
		return 0;

	uint32_t length = (uint32_t)min_u64(pending->length, space - sizeof(header));
	size_t padded = round_up(length, RECORD_ALIGNMENT);

	if (pending->kind == RECORD_MESSAGE && length < pending->length)
		return 0;
	header = (struct record_header){htole32(pending->kind), htole32(length),
					htole64(pending->offset)};
	cipher_seal_piece(cipher, &header, sizeof(header), to);
	to += sizeof(header);
	cipher_seal_piece(cipher, pending->data, length, to);
	cipher_seal_piece(cipher, padding, padded - length, to + length);
	pending->data += length;
	pending->offset += length;
	pending->length -= length;
	return sizeof(header) + padded;
}

static void seal_and_send(struct sealed_link *sealed, uint8_t *buffer)
{
	size_t size = 0;

	cipher_seal_begin(sealed->cipher);
	while (sealed->queue_count > 0) {
		struct pending *pending = &sealed->queue[sealed->queue_first];

		size += seal_record(sealed->cipher, pending, buffer + size,
				    sealed->record_space - size);
		if (pending->length > 0)
			break;
		queue_remove_first(sealed);
	}
	sealed->failure = cipher_seal_end(sealed->cipher, buffer + size, &sealed->error);
	if (sealed->failure < 0) {
		sealed->state = SEALED_FAILING;
		loop_defer(sealed->loop, &sealed->tell_user);
		return;
	}
	link_send_message(sealed->inner, size + CIPHER_TAG_BYTES);
}

static void sealed_flush(struct link *link)
{
	struct sealed_link *sealed = sealed_of(link);

	while (sealed->state == SEALED_WORKING && sealed->queue_count > 0) {
		uint8_t *buffer = link_open_message(sealed->inner);

		if (buffer == NULL)
			break;
		seal_and_send(sealed, buffer);
	}
	if (sealed->queue_count == 0)
		sealed->is_user_waiting = false;
	link_flush(sealed->inner);
}

/* Receiving. */

/* Takes verified records. Returns the size of the first, or 0 if it is not a valid one. */
static size_t deliver_record(struct sealed_link *sealed, uint8_t *records, size_t size)
{
	struct record_header header;

	if (size < sizeof(header))
		return 0;
	memcpy(&header, records, sizeof(header));

	uint8_t *payload = records + sizeof(header);
	uint32_t kind = le32toh(header.kind);
	uint32_t length = le32toh(header.length);
	uint64_t offset = le64toh(header.offset);
	uint64_t padded = round_up(length, RECORD_ALIGNMENT);

	if (length == 0 || padded > size - sizeof(header))
		return 0;
	if (kind == RECORD_WRITE && range_fits(offset, length, sealed->inbound_size))
		memcpy(sealed->inbound + offset, payload, length);
	else if (kind == RECORD_MESSAGE && offset == 0)
		sealed->user->received(sealed->context, payload, length);
	else
		return 0;
	return sizeof(header) + padded;
}

static int deliver_records(struct sealed_link *sealed, uint8_t *records, size_t size,
			   struct error *error)
{
	while (size > 0) {
		size_t used = deliver_record(sealed, records, size);

		if (used == 0)
			return error_set(error, -EPROTO,
					 "the peer sent a malformed record, or wrote outside its "
					 "buffer; check that it runs a sound version of rdma-nbd");
		records += used;
		size -= used;
	}
	return 0;
}

static void inner_received(void *context, void *message, size_t size)
{
	struct sealed_link *sealed = context;
	struct error error;

	if (sealed->state != SEALED_WORKING)
		return;

	int code = cipher_open(sealed->cipher, message, &size, &error);

	if (code == 0)
		code = deliver_records(sealed, message, size, &error);
	if (code < 0)
		report_broken(sealed, code, &error);
}

static void inner_writable(void *context)
{
	struct sealed_link *sealed = context;

	if (sealed->queue_count > 0)
		sealed_flush(&sealed->link);
}

static void inner_broken(void *context, int code, const struct error *error)
{
	report_broken(context, code, error);
}

/* Life cycle. */

static void sealed_start(struct link *link, struct loop *loop, const struct link_user *user,
			 void *context)
{
	static const struct link_user inner_user = {
		.received = inner_received,
		.writable = inner_writable,
		.broken = inner_broken,
	};
	struct sealed_link *sealed = sealed_of(link);

	sealed->loop = loop;
	sealed->user = user;
	sealed->context = context;
	link_start(sealed->inner, loop, &inner_user, sealed);
}

static void sealed_stop(struct link *link)
{
	struct sealed_link *sealed = sealed_of(link);

	sealed->state = SEALED_ENDED;
	task_cancel(&sealed->tell_user);
	link_stop(sealed->inner);
}

static void sealed_free(struct sealed_link *sealed)
{
	if (sealed->messages != NULL)
		pages_unmap(sealed->messages, MESSAGES_MAX * sealed->link.message_capacity);
	cipher_destroy(sealed->cipher);
	free(sealed);
}

static void sealed_disconnect(struct link *link)
{
	link_disconnect(sealed_of(link)->inner);
}

static void sealed_destroy(struct link *link, struct wait_group *group)
{
	struct sealed_link *sealed = sealed_of(link);

	link_destroy(sealed->inner, group);
	sealed_free(sealed);
}

static const struct link_ops sealed_ops = {
	.disconnect = sealed_disconnect,
	.destroy = sealed_destroy,
	.start = sealed_start,
	.stop = sealed_stop,
	.room = sealed_room,
	.open_message = sealed_open_message,
	.send_message = sealed_send_message,
	.write = sealed_write,
	.flush = sealed_flush,
};

int link_seal(struct link **link, const struct cipher_keys *keys, void *inbound,
	      size_t inbound_size, struct error *error)
{
	struct link *inner = *link;
	struct sealed_link *sealed = allocate(sizeof(*sealed));

	assert(inner->message_capacity >=
	       CIPHER_TAG_BYTES + sizeof(struct record_header) + RECORD_ALIGNMENT);
	sealed->inner = inner;
	sealed->inbound = inbound;
	sealed->inbound_size = inbound_size;
	sealed->record_space =
		round_down(inner->message_capacity - CIPHER_TAG_BYTES, RECORD_ALIGNMENT);
	sealed->tell_user.run = tell_user;
	sealed->link = *inner;
	sealed->link.ops = &sealed_ops;
	sealed->link.message_capacity = sealed->record_space - sizeof(struct record_header);
	sealed->messages = pages_map(MESSAGES_MAX * sealed->link.message_capacity);

	int code = sealed->messages != NULL
			   ? cipher_create(keys, &sealed->cipher, error)
			   : error_set(error, -ENOMEM,
				       "no memory for an encrypted link; free some, or use fewer "
				       "queues");

	if (code < 0) {
		sealed_free(sealed);
		return code;
	}
	*link = &sealed->link;
	return 0;
}
