/*
 * The user's writes and messages wait in one queue. Draining it packs them, as records, into the
 * inner link's messages, encrypting each straight from where it lies. docs/dev/protocol-security.md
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

enum encrypted_state {
	ENCRYPTED_WORKING,
	ENCRYPTED_FAILING, /* the user has yet to hear */
	ENCRYPTED_ENDED,
};

struct encrypted_link {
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
	enum encrypted_state state;
	int failure;
	struct error error;

	/* Both are rings. The message buffer after those that are queued is the open one. */
	struct pending queue[QUEUE_LENGTH];
	unsigned queue_first, queue_count;
	uint8_t *messages;
	unsigned message_first, message_count;
};

static struct encrypted_link *encrypted_of(struct link *link)
{
	return container_of(link, struct encrypted_link, link);
}

static void report_broken(struct encrypted_link *encrypted, int code, const struct error *error)
{
	if (encrypted->state == ENCRYPTED_ENDED)
		return;
	encrypted->state = ENCRYPTED_ENDED;
	encrypted->user->broken(encrypted->context, code, error);
}

/* A task, since no callback may run within a call of the user's. */
static void tell_user(struct task *task)
{
	struct encrypted_link *encrypted = container_of(task, struct encrypted_link, tell_user);

	if (encrypted->state == ENCRYPTED_WORKING)
		encrypted->user->writable(encrypted->context);
	else
		report_broken(encrypted, encrypted->failure, &encrypted->error);
}

static void begin_failing(struct encrypted_link *encrypted)
{
	encrypted->state = ENCRYPTED_FAILING;
	loop_defer(encrypted->loop, &encrypted->tell_user);
}

/* Sending. */

static unsigned encrypted_room(struct link *link)
{
	struct encrypted_link *encrypted = encrypted_of(link);

	return WRITES_MAX - (encrypted->queue_count - encrypted->message_count);
}

static uint8_t *next_message_buffer(struct encrypted_link *encrypted)
{
	size_t index = (encrypted->message_first + encrypted->message_count) % MESSAGES_MAX;

	return encrypted->messages + index * encrypted->link.message_capacity;
}

static void *encrypted_open_message(struct link *link)
{
	struct encrypted_link *encrypted = encrypted_of(link);

	return encrypted->message_count < MESSAGES_MAX ? next_message_buffer(encrypted) : NULL;
}

static void queue_add(struct encrypted_link *encrypted, struct pending pending)
{
	if (encrypted->state != ENCRYPTED_WORKING)
		return;
	encrypted->queue[(encrypted->queue_first + encrypted->queue_count++) % QUEUE_LENGTH] =
		pending;
	if (pending.kind == RECORD_MESSAGE)
		encrypted->message_count++;
	if (encrypted->message_count == MESSAGES_MAX ||
	    encrypted_room(&encrypted->link) < LINK_ROOM_MIN)
		encrypted->is_user_waiting = true;
}

static void queue_remove_first(struct encrypted_link *encrypted)
{
	if (encrypted->queue[encrypted->queue_first].kind == RECORD_MESSAGE) {
		encrypted->message_first = (encrypted->message_first + 1) % MESSAGES_MAX;
		encrypted->message_count--;
	}
	encrypted->queue_first = (encrypted->queue_first + 1) % QUEUE_LENGTH;
	encrypted->queue_count--;
	if (encrypted->is_user_waiting)
		loop_defer(encrypted->loop, &encrypted->tell_user);
}

static void encrypted_send_message(struct link *link, size_t size)
{
	struct encrypted_link *encrypted = encrypted_of(link);

	assert(size > 0 && size <= link->message_capacity &&
	       encrypted->message_count < MESSAGES_MAX);
	queue_add(encrypted, (struct pending){.kind = RECORD_MESSAGE,
					      .length = (uint32_t)size,
					      .data = next_message_buffer(encrypted)});
}

static void encrypted_write(struct link *link, const struct link_transfer *transfer)
{
	assert(transfer->length > 0 && !transfer->notify && encrypted_room(link) > 0);
	queue_add(encrypted_of(link), (struct pending){.kind = RECORD_WRITE,
						       .length = transfer->length,
						       .data = transfer->data,
						       .offset = transfer->peer_address});
}

/* As on any link whose peer has registered nothing for it to read. */
static void encrypted_read(struct link *link, const struct link_transfer *transfer)
{
	struct encrypted_link *encrypted = encrypted_of(link);

	if (encrypted->state != ENCRYPTED_WORKING)
		return;
	encrypted->failure =
		error_set(&encrypted->error, -EACCES,
			  "an encrypted link gives no access to the peer's memory; use "
			  "the staged path");
	begin_failing(encrypted);
}

/* Encrypts as much of `pending` as fits in `space`. Returns the bytes used, 0 if it has to wait. */
static size_t encrypt_record(struct cipher *cipher, struct pending *pending, uint8_t *to,
			     size_t space)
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
	cipher_encrypt_update(cipher, &header, sizeof(header), to);
	to += sizeof(header);
	cipher_encrypt_update(cipher, pending->data, length, to);
	cipher_encrypt_update(cipher, padding, padded - length, to + length);
	pending->data += length;
	pending->offset += length;
	pending->length -= length;
	return sizeof(header) + padded;
}

static void encrypt_and_send(struct encrypted_link *encrypted, uint8_t *buffer)
{
	size_t size = 0;

	cipher_encrypt_begin(encrypted->cipher);
	while (encrypted->queue_count > 0) {
		struct pending *pending = &encrypted->queue[encrypted->queue_first];

		size += encrypt_record(encrypted->cipher, pending, buffer + size,
				       encrypted->record_space - size);
		if (pending->length > 0)
			break;
		queue_remove_first(encrypted);
	}
	encrypted->failure =
		cipher_encrypt_end(encrypted->cipher, buffer + size, &encrypted->error);
	if (encrypted->failure < 0)
		begin_failing(encrypted);
	else
		link_send_message(encrypted->inner, size + CIPHER_TAG_BYTES);
}

static void encrypted_flush(struct link *link)
{
	struct encrypted_link *encrypted = encrypted_of(link);

	while (encrypted->state == ENCRYPTED_WORKING && encrypted->queue_count > 0) {
		uint8_t *buffer = link_open_message(encrypted->inner);

		if (buffer == NULL)
			break;
		encrypt_and_send(encrypted, buffer);
	}
	if (encrypted->queue_count == 0)
		encrypted->is_user_waiting = false;
	link_flush(encrypted->inner);
}

/* Receiving. */

static void *locate(const struct encrypted_link *encrypted, uint64_t address, uint32_t length)
{
	if (encrypted->inbound == NULL)
		return encrypted->user->locate(encrypted->context, address, length);
	return range_fits(address, length, encrypted->inbound_size) ? encrypted->inbound + address
								    : NULL;
}

/* Takes verified records. Returns the size of the first, or 0 if it is not a valid one. */
static size_t deliver_record(struct encrypted_link *encrypted, uint8_t *records, size_t size)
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

	void *place = kind == RECORD_WRITE ? locate(encrypted, offset, length) : NULL;

	if (place != NULL)
		memcpy(place, payload, length);
	else if (kind == RECORD_MESSAGE && offset == 0)
		encrypted->user->received(encrypted->context, payload, length);
	else
		return 0;
	return sizeof(header) + padded;
}

static int deliver_records(struct encrypted_link *encrypted, uint8_t *records, size_t size,
			   struct error *error)
{
	while (size > 0) {
		size_t used = deliver_record(encrypted, records, size);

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
	struct encrypted_link *encrypted = context;
	struct error error;

	if (encrypted->state != ENCRYPTED_WORKING)
		return;

	int code = cipher_decrypt(encrypted->cipher, message, &size, &error);

	if (code == 0)
		code = deliver_records(encrypted, message, size, &error);
	if (code < 0)
		report_broken(encrypted, code, &error);
}

static void inner_writable(void *context)
{
	struct encrypted_link *encrypted = context;

	if (encrypted->queue_count > 0)
		encrypted_flush(&encrypted->link);
}

static void inner_broken(void *context, int code, const struct error *error)
{
	report_broken(context, code, error);
}

/* Life cycle. */

static void encrypted_start(struct link *link, struct loop *loop, const struct link_user *user,
			    void *context)
{
	static const struct link_user inner_user = {
		.received = inner_received,
		.writable = inner_writable,
		.broken = inner_broken,
	};
	struct encrypted_link *encrypted = encrypted_of(link);

	encrypted->loop = loop;
	encrypted->user = user;
	encrypted->context = context;
	link_start(encrypted->inner, loop, &inner_user, encrypted);
}

static void encrypted_stop(struct link *link)
{
	struct encrypted_link *encrypted = encrypted_of(link);

	encrypted->state = ENCRYPTED_ENDED;
	task_cancel(&encrypted->tell_user);
	link_stop(encrypted->inner);
}

static void encrypted_free(struct encrypted_link *encrypted)
{
	if (encrypted->messages != NULL)
		pages_unmap(encrypted->messages, MESSAGES_MAX * encrypted->link.message_capacity);
	cipher_destroy(encrypted->cipher);
	free(encrypted);
}

static void encrypted_disconnect(struct link *link)
{
	link_disconnect(encrypted_of(link)->inner);
}

static void encrypted_destroy(struct link *link, struct wait_group *group)
{
	struct encrypted_link *encrypted = encrypted_of(link);

	link_destroy(encrypted->inner, group);
	encrypted_free(encrypted);
}

static const struct link_ops encrypted_ops = {
	.disconnect = encrypted_disconnect,
	.destroy = encrypted_destroy,
	.start = encrypted_start,
	.stop = encrypted_stop,
	.room = encrypted_room,
	.open_message = encrypted_open_message,
	.send_message = encrypted_send_message,
	.write = encrypted_write,
	.read = encrypted_read,
	.flush = encrypted_flush,
};

int link_encrypt(struct link **link, const struct cipher_keys *keys, void *inbound,
		 size_t inbound_size, struct error *error)
{
	struct link *inner = *link;
	struct encrypted_link *encrypted = allocate(sizeof(*encrypted));

	assert(inner->message_capacity >=
	       CIPHER_TAG_BYTES + sizeof(struct record_header) + RECORD_ALIGNMENT);
	encrypted->inner = inner;
	encrypted->inbound = inbound;
	encrypted->inbound_size = inbound_size;
	encrypted->record_space =
		round_down(inner->message_capacity - CIPHER_TAG_BYTES, RECORD_ALIGNMENT);
	encrypted->tell_user.run = tell_user;
	encrypted->link = *inner;
	encrypted->link.ops = &encrypted_ops;
	encrypted->link.request_ops = NULL;
	encrypted->link.message_capacity = encrypted->record_space - sizeof(struct record_header);
	encrypted->messages = pages_map(MESSAGES_MAX * encrypted->link.message_capacity);

	int code = encrypted->messages != NULL
			   ? cipher_create(keys, &encrypted->cipher, error)
			   : error_set(error, -ENOMEM,
				       "no memory for an encrypted link; free some, or use fewer "
				       "queues");

	if (code < 0) {
		encrypted_free(encrypted);
		return code;
	}
	*link = &encrypted->link;
	return 0;
}
