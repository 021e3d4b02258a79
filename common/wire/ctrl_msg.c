#include "common/wire/ctrl_msg.h"

#include <stdlib.h>
#include <string.h>

#include "common/link/encrypted.h"

enum {
	OUTBOX_MAX = 64,
	CONTROL_STREAM = 0,
	FIRST_IO_QUEUE_STREAM = 1,
};

struct ctrl_msg {
	struct list node;
	size_t size;
	uint8_t bytes[];
};

void ctrl_msg_fail(struct ctrl_msgs *msgs, int code, const struct error *error)
{
	assert(code < 0);
	if (msgs->failure != 0)
		return;
	msgs->failure = code;
	msgs->error = *error;
	loop_defer(msgs->main_loop, &msgs->report_task);
}

static void report_failure(struct task *task)
{
	struct ctrl_msgs *msgs = container_of(task, struct ctrl_msgs, report_task);
	struct error error = msgs->error;

	msgs->events->failed(msgs, msgs->failure, &error);
}

void ctrl_msg_flush(struct ctrl_msgs *msgs)
{
	if (!msgs->is_running)
		return;
	list_for_each(msg, &msgs->outbox, struct ctrl_msg, node) {
		void *buffer = link_open_message(msgs->link);

		if (buffer == NULL)
			break;
		memcpy(buffer, msg->bytes, msg->size);
		link_send_message(msgs->link, msg->size);
		list_remove(&msg->node);
		msgs->outbox_count--;
		free(msg);
	}
	link_flush(msgs->link);
}

static void send_outbox(struct task *task)
{
	ctrl_msg_flush(container_of(task, struct ctrl_msgs, send_task));
}

static int queue_msg(struct ctrl_msgs *msgs, const void *message, size_t size, struct error *error)
{
	size_t sent_size = size + (msgs->cipher != NULL ? CIPHER_TAG_BYTES : 0);

	if (msgs->outbox_count == OUTBOX_MAX)
		return wire_violation(error, "many questions, taking none of the answers");
	if (sent_size > msgs->link->message_capacity)
		return wire_violation(error, "a message too long to answer");

	struct ctrl_msg *msg = allocate(sizeof(*msg) + sent_size);

	msg->size = sent_size;
	memcpy(msg->bytes, message, size);
	if (msgs->cipher != NULL) {
		int err = cipher_encrypt(msgs->cipher, msg->bytes, size, msg->bytes, error);

		if (err < 0) {
			free(msg);
			return err;
		}
	}
	list_append(&msgs->outbox, &msg->node);
	msgs->outbox_count++;
	loop_defer(msgs->main_loop, &msgs->send_task);
	return 0;
}

void ctrl_msg_send(struct ctrl_msgs *msgs, const void *message, size_t size)
{
	struct error error;

	if (msgs->failure != 0)
		return;

	int err = queue_msg(msgs, message, size, &error);

	if (err < 0)
		ctrl_msg_fail(msgs, err, &error);
}

void ctrl_msg_send_number(struct ctrl_msgs *msgs, enum wire_type type, uint64_t value)
{
	struct wire_number message = {wire_header(type, 0), to_le64(value)};

	ctrl_msg_send(msgs, &message, sizeof(message));
}

static void on_received(void *context, void *message, size_t size)
{
	struct ctrl_msgs *msgs = context;
	const struct wire_header *header = message;
	struct error error;
	int err = 0;

	if (msgs->failure != 0)
		return;
	if (msgs->cipher != NULL)
		err = cipher_decrypt(msgs->cipher, message, &size, &error);
	if (err == 0)
		err = wire_check_control(message, size, &error);
	if (err == 0)
		err = msgs->events->received(msgs, from_le32(header->type), message, size, &error);
	if (err < 0)
		ctrl_msg_fail(msgs, err, &error);
}

static void on_writable(void *context)
{
	struct ctrl_msgs *msgs = context;

	if (msgs->outbox_count > 0)
		loop_defer(msgs->main_loop, &msgs->send_task);
	if (msgs->progress != NULL)
		loop_defer(msgs->main_loop, msgs->progress);
}

static void on_transferred(void *context)
{
	struct ctrl_msgs *msgs = context;

	msgs->transferred_count++;
	on_writable(msgs);
}

static void on_broken(void *context, int code, const struct error *error)
{
	ctrl_msg_fail(context, code, error);
}

void ctrl_msg_init(struct ctrl_msgs *msgs, struct loop *main_loop,
		   const struct ctrl_msg_events *events)
{
	*msgs = (struct ctrl_msgs){
		.main_loop = main_loop,
		.events = events,
		.send_task.run = send_outbox,
		.report_task.run = report_failure,
	};
	list_init(&msgs->outbox);
}

void ctrl_msg_start(struct ctrl_msgs *msgs)
{
	static const struct link_user user = {
		.received = on_received,
		.transferred = on_transferred,
		.writable = on_writable,
		.broken = on_broken,
	};

	msgs->is_running = true;
	link_start(msgs->link, msgs->main_loop, &user, msgs);
}

void ctrl_msg_stop(struct ctrl_msgs *msgs)
{
	if (msgs->is_running)
		link_stop(msgs->link);
	msgs->is_running = false;
	if (msgs->failure == 0)
		msgs->failure = -ECANCELED;
	task_cancel(&msgs->send_task);
	task_cancel(&msgs->report_task);
}

void ctrl_msg_close(struct ctrl_msgs *msgs, struct wait_group *group)
{
	ctrl_msg_stop(msgs);
	link_destroy(msgs->link, group);
	msgs->link = NULL;
	list_for_each(msg, &msgs->outbox, struct ctrl_msg, node)
		free(msg);
	if (msgs->cipher != NULL)
		cipher_destroy(msgs->cipher);
	handshake_destroy(msgs->handshake);
}

static int begin_encrypting(struct ctrl_msgs *msgs, struct error *error)
{
	struct cipher_keys keys;
	int err = handshake_derive(msgs->handshake, CONTROL_STREAM, &keys, error);

	if (err == 0)
		err = cipher_create(&keys, &msgs->cipher, error);
	explicit_bzero(&keys, sizeof(keys));
	return err;
}

int ctrl_msg_authenticate(struct ctrl_msgs *msgs, const void *message, size_t size,
			  struct error *error)
{
	struct {
		struct wire_header header;
		struct handshake_flight flight;
	} answer = {.header = wire_header(WIRE_TLS, 0)};
	size_t skipped = message != NULL ? sizeof(struct wire_header) : 0;
	const void *input = message != NULL ? (const uint8_t *)message + skipped : NULL;
	int err = handshake_step(msgs->handshake, input, size - skipped, &answer.flight, error);

	if (answer.flight.size > 0)
		ctrl_msg_send(msgs, &answer, sizeof(answer.header) + answer.flight.size);
	if (err == 0 && handshake_is_done(msgs->handshake))
		err = begin_encrypting(msgs, error);
	return err;
}

int ctrl_msg_encrypt_io_queue(struct ctrl_msgs *msgs, unsigned io_queue_index, struct link **link,
			      void *inbound, size_t inbound_size, struct error *error)
{
	struct cipher_keys keys;
	int err = handshake_derive(msgs->handshake, FIRST_IO_QUEUE_STREAM + io_queue_index, &keys,
				   error);

	if (err == 0)
		err = link_encrypt(link, &keys, inbound, inbound_size, error);
	explicit_bzero(&keys, sizeof(keys));
	return err;
}
