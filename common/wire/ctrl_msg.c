#include "common/wire/ctrl_msg.h"

#include <stdlib.h>
#include <string.h>

#include "common/link/encrypted.h"

enum {
	OUTBOX_MAX = 64,
	CONTROL_STREAM = 0,
	FIRST_LANE_STREAM = 1,
};

struct letter {
	struct list node;
	size_t size;
	uint8_t bytes[];
};

void channel_fail(struct channel *channel, int code, const struct error *error)
{
	assert(code < 0);
	if (channel->failure != 0)
		return;
	channel->failure = code;
	channel->error = *error;
	loop_defer(channel->home, &channel->report_task);
}

static void report_failure(struct task *task)
{
	struct channel *channel = container_of(task, struct channel, report_task);
	struct error error = channel->error;

	channel->events->failed(channel, channel->failure, &error);
}

void channel_flush(struct channel *channel)
{
	if (!channel->is_running)
		return;
	list_for_each(letter, &channel->outbox, struct letter, node) {
		void *buffer = link_open_message(channel->link);

		if (buffer == NULL)
			break;
		memcpy(buffer, letter->bytes, letter->size);
		link_send_message(channel->link, letter->size);
		list_remove(&letter->node);
		channel->outbox_count--;
		free(letter);
	}
	link_flush(channel->link);
}

static void send_outbox(struct task *task)
{
	channel_flush(container_of(task, struct channel, send_task));
}

static int post_letter(struct channel *channel, const void *message, size_t size,
		       struct error *error)
{
	size_t sent_size = size + (channel->cipher != NULL ? CIPHER_TAG_BYTES : 0);

	if (channel->outbox_count == OUTBOX_MAX)
		return wire_violation(error, "many questions, taking none of the answers");
	if (sent_size > channel->link->message_capacity)
		return wire_violation(error, "a message too long to answer");

	struct letter *letter = allocate(sizeof(*letter) + sent_size);

	letter->size = sent_size;
	memcpy(letter->bytes, message, size);
	if (channel->cipher != NULL) {
		int err = cipher_seal(channel->cipher, letter->bytes, size, letter->bytes, error);

		if (err < 0) {
			free(letter);
			return err;
		}
	}
	list_append(&channel->outbox, &letter->node);
	channel->outbox_count++;
	loop_defer(channel->home, &channel->send_task);
	return 0;
}

void channel_send(struct channel *channel, const void *message, size_t size)
{
	struct error error;

	if (channel->failure != 0)
		return;

	int err = post_letter(channel, message, size, &error);

	if (err < 0)
		channel_fail(channel, err, &error);
}

void channel_send_number(struct channel *channel, enum wire_type type, uint64_t value)
{
	struct wire_number message = {wire_header(type, 0), to_le64(value)};

	channel_send(channel, &message, sizeof(message));
}

static void on_received(void *context, void *message, size_t size)
{
	struct channel *channel = context;
	const struct wire_header *header = message;
	struct error error;
	int err = 0;

	if (channel->failure != 0)
		return;
	if (channel->cipher != NULL)
		err = cipher_open(channel->cipher, message, &size, &error);
	if (err == 0)
		err = wire_check_control(message, size, &error);
	if (err == 0)
		err = channel->events->received(channel, from_le32(header->type), message, size,
						&error);
	if (err < 0)
		channel_fail(channel, err, &error);
}

static void on_writable(void *context)
{
	struct channel *channel = context;

	if (channel->outbox_count > 0)
		loop_defer(channel->home, &channel->send_task);
	if (channel->progress != NULL)
		loop_defer(channel->home, channel->progress);
}

static void on_transferred(void *context)
{
	struct channel *channel = context;

	channel->transferred_count++;
	on_writable(channel);
}

static void on_broken(void *context, int code, const struct error *error)
{
	channel_fail(context, code, error);
}

void channel_init(struct channel *channel, struct loop *home, const struct channel_events *events)
{
	*channel = (struct channel){
		.home = home,
		.events = events,
		.send_task.run = send_outbox,
		.report_task.run = report_failure,
	};
	list_init(&channel->outbox);
}

void channel_start(struct channel *channel)
{
	static const struct link_user user = {
		.received = on_received,
		.transferred = on_transferred,
		.writable = on_writable,
		.broken = on_broken,
	};

	channel->is_running = true;
	link_start(channel->link, channel->home, &user, channel);
}

void channel_stop(struct channel *channel)
{
	if (channel->is_running)
		link_stop(channel->link);
	channel->is_running = false;
	if (channel->failure == 0)
		channel->failure = -ECANCELED;
	task_cancel(&channel->send_task);
	task_cancel(&channel->report_task);
}

void channel_close(struct channel *channel, struct wait_group *group)
{
	channel_stop(channel);
	link_destroy(channel->link, group);
	channel->link = NULL;
	list_for_each(letter, &channel->outbox, struct letter, node)
		free(letter);
	if (channel->cipher != NULL)
		cipher_destroy(channel->cipher);
	handshake_destroy(channel->handshake);
}

static int begin_sealing(struct channel *channel, struct error *error)
{
	struct cipher_keys keys;
	int err = handshake_derive(channel->handshake, CONTROL_STREAM, &keys, error);

	if (err == 0)
		err = cipher_create(&keys, &channel->cipher, error);
	explicit_bzero(&keys, sizeof(keys));
	return err;
}

int channel_authenticate(struct channel *channel, const void *message, size_t size,
			 struct error *error)
{
	struct {
		struct wire_header header;
		struct handshake_flight flight;
	} answer = {.header = wire_header(WIRE_TLS, 0)};
	size_t skipped = message != NULL ? sizeof(struct wire_header) : 0;
	const void *input = message != NULL ? (const uint8_t *)message + skipped : NULL;
	int err = handshake_step(channel->handshake, input, size - skipped, &answer.flight, error);

	if (answer.flight.size > 0)
		channel_send(channel, &answer, sizeof(answer.header) + answer.flight.size);
	if (err == 0 && handshake_is_done(channel->handshake))
		err = begin_sealing(channel, error);
	return err;
}

int channel_seal_lane(struct channel *channel, unsigned lane_index, struct link **link,
		      void *inbound, size_t inbound_size, struct error *error)
{
	struct cipher_keys keys;
	int err =
		handshake_derive(channel->handshake, FIRST_LANE_STREAM + lane_index, &keys, error);

	if (err == 0)
		err = link_seal(link, &keys, inbound, inbound_size, error);
	explicit_bzero(&keys, sizeof(keys));
	return err;
}
