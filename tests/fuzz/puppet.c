#include "tests/fuzz/puppet.h"

#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "common/wire/wire.h"

static int reg_mr(struct link_pd *pd, void *base, uint64_t size, unsigned uses, struct link_mr **mr,
		  struct error *error)
{
	*mr = allocate(sizeof(**mr));
	**mr = (struct link_mr){base, size, 1, (uintptr_t)base};
	return 0;
}

static void dereg_mr(struct link_pd *pd, struct link_mr *mr)
{
	free(mr);
}

static struct puppet *puppet_of(struct link *link)
{
	return container_of(link, struct puppet, link);
}

static int puppet_accept(struct link *link, const struct link_setup *setup, struct error *error)
{
	static struct link_pd pd = {reg_mr, dereg_mr};
	struct puppet *puppet = puppet_of(link);

	link->pd = &pd;
	link->message_capacity = setup->queue_params.message_bytes - LINK_MESSAGE_OVERHEAD;
	puppet->setup = *setup;
	puppet->sent = allocate(link->message_capacity);
	puppet->state = PUPPET_CONNECTED;
	return 0;
}

static void puppet_reject(struct link *link, const char *reason)
{
	assert(reason[0] != '\0');
}

static void puppet_disconnect(struct link *link)
{
	puppet_of(link)->has_hung_up = true;
}

static void puppet_destroy(struct link *link, struct wait_group *group)
{
	struct puppet *puppet = puppet_of(link);

	assert(puppet->state != PUPPET_RUNNING && puppet->state != PUPPET_DESTROYED);
	free(puppet->sent);
	puppet->state = PUPPET_DESTROYED;
}

static void puppet_start(struct link *link, struct loop *loop, const struct link_user *user,
			 void *context)
{
	struct puppet *puppet = puppet_of(link);

	assert(puppet->state == PUPPET_CONNECTED);
	puppet->user = user;
	puppet->user_context = context;
	puppet->state = PUPPET_RUNNING;
}

static void puppet_stop(struct link *link)
{
	puppet_of(link)->state = PUPPET_STOPPED;
}

static unsigned puppet_room(struct link *link)
{
	return LINK_ROOM_MIN;
}

static void *puppet_open_message(struct link *link)
{
	return puppet_of(link)->sent;
}

static void puppet_send_message(struct link *link, size_t size)
{
	struct puppet *puppet = puppet_of(link);
	struct wire_header refusal = wire_header(WIRE_REFUSAL, 0);

	assert(size > 0 && size <= link->message_capacity);
	puppet->sent_bytes = size;
	puppet->is_refused |= size == sizeof(struct wire_refusal) &&
			      memcmp(puppet->sent, &refusal, sizeof(refusal)) == 0;
}

static void puppet_transfer(struct link *link, const struct link_transfer *transfer)
{
	uint64_t offset = (uintptr_t)transfer->data - (uintptr_t)transfer->mr->base;

	assert(transfer->length > 0 && range_fits(offset, transfer->length, transfer->mr->size));
	if (transfer->notify)
		puppet_of(link)->notice_count++;
}

static void puppet_flush(struct link *link)
{
}

void puppet_init(struct puppet *puppet)
{
	static const struct link_request_ops request_ops = {puppet_accept, puppet_reject};
	static const struct link_ops ops = {
		.disconnect = puppet_disconnect,
		.destroy = puppet_destroy,
		.start = puppet_start,
		.stop = puppet_stop,
		.room = puppet_room,
		.open_message = puppet_open_message,
		.send_message = puppet_send_message,
		.write = puppet_transfer,
		.read = puppet_transfer,
		.flush = puppet_flush,
	};

	*puppet = (struct puppet){.link = {.ops = &ops,
					   .request_ops = &request_ops,
					   .info = {.kind = LINK_TCP, .peer.ss_family = AF_INET}}};
}

void puppet_deliver(struct puppet *puppet, struct input message)
{
	bool is_open = puppet->state == PUPPET_RUNNING && !puppet->has_hung_up;

	fuzz_unheard_count += !is_open || puppet->is_refused;
	if (!is_open || message.size == 0 || message.size > puppet->link.message_capacity)
		return;

	void *copy = memcpy(allocate(message.size), message.data, message.size);

	puppet->user->received(puppet->user_context, copy, message.size);
	free(copy);
	fuzz_loop_settle();
	while (puppet->state == PUPPET_RUNNING && puppet->notice_count > 0) {
		puppet->notice_count--;
		puppet->user->transferred(puppet->user_context);
		fuzz_loop_settle();
	}
}

static void puppet_hang_up(struct puppet *puppet)
{
	static const struct error error = {.text = "the peer hung up"};

	if (puppet->has_hung_up)
		return;
	puppet->has_hung_up = true;
	if (puppet->state == PUPPET_RUNNING)
		puppet->user->broken(puppet->user_context, -ECONNRESET, &error);
	else if (puppet->state == PUPPET_CONNECTED)
		puppet->setup.owner->failed(puppet->setup.context, -ECONNRESET, &error);
	fuzz_loop_settle();
}

struct puppet *troupe_add(struct troupe *troupe)
{
	if (troupe->count == TROUPE_SIZE)
		return NULL;
	puppet_init(&troupe->puppets[troupe->count]);
	return &troupe->puppets[troupe->count++];
}

void troupe_step(struct troupe *troupe, struct input *input, void (*connect)(unsigned number))
{
	enum troupe_action action = input_byte(input) % TROUPE_ACTION_COUNT;
	unsigned number = input_byte(input);
	struct input chunk = input_chunk(input);
	struct puppet *puppet = &troupe->puppets[troupe->count > 0 ? number % troupe->count : 0];

	if (action == TROUPE_SEND)
		puppet_deliver(puppet, chunk);
	else if (action == TROUPE_REFLECT)
		puppet_deliver(puppet, (struct input){puppet->sent, puppet->sent_bytes});
	else if (action == TROUPE_HANG_UP)
		puppet_hang_up(puppet);
	else if (action == TROUPE_WAIT)
		fuzz_loop_wait(number * SECOND / 10);
	else if (connect != NULL)
		connect(number);
	fuzz_loop_settle();
}

void troupe_hang_up(struct troupe *troupe)
{
	for (unsigned i = 0; i < troupe->count; i++)
		puppet_hang_up(&troupe->puppets[i]);
}
