/* One end of a connection. Like a card, it places data whatever its process does, until destroyed.
 */
#include <stdlib.h>
#include <string.h>

#include "tests/sim/world/connection.h"

enum {
	ROOM_MAX = 64
};

enum link_state {
	STATE_DIALLING,
	STATE_REQUESTED,
	STATE_READY,
	STATE_RUNNING,
	STATE_STOPPED,
};

struct sim_transfer {
	struct link_transfer transfer;
	bool is_read, is_done;
};

struct sim_link {
	struct link link;
	struct holding holding;
	struct connection *connection;
	struct stream *in, *out;
	struct sim_pd *pd;
	bool owns_pd;
	enum link_state state;

	struct loop *main_loop, *loop;
	struct link_setup setup;
	const struct link_user *user;
	void *user_context;
	struct task owner_task, user_task;
	struct job teardown;
	struct wait_group *destroying;
	bool is_disconnected;
	bool is_accepted, owner_hears_failure, has_told_user, is_in_callback;
	int failure;
	struct error error;

	struct list unflushed, inbox;
	void *open_message;
	unsigned credit_count;
	struct sim_transfer transfers[ROOM_MAX];
	unsigned room_limit;
	uint64_t retired, flushed, queued;
	bool owes_writable;
};

static struct sim_link *sim_of(struct link *link)
{
	return container_of(link, struct sim_link, link);
}

static struct sim_link *as_owner(struct link *link)
{
	require(loop_is_current(sim_of(link)->main_loop), "a link's owner is not on the main loop");
	return sim_of(link);
}

static struct sim_link *as_user(struct link *link)
{
	require(sim_of(link)->state == STATE_RUNNING && loop_is_current(sim_of(link)->loop),
		"a link is used while not running, or from another thread");
	return sim_of(link);
}

static void signal_user(struct sim_link *sim)
{
	if (sim->state == STATE_RUNNING)
		loop_signal(sim->loop, &sim->user_task);
}

/* What arrives. */

void sim_link_break(struct sim_link *sim, int code, const char *why)
{
	if (sim->failure < 0)
		return;
	trace("network", "link %u breaks at the %s: %s", sim->connection->number,
	      sim->in == &sim->connection->to_server ? "server" : "client", why);
	sim->failure = error_set(&sim->error, code, "%s", why);
	if (!sim->is_accepted || sim->owner_hears_failure)
		loop_signal(sim->main_loop, &sim->owner_task);
	signal_user(sim);
}

static void *reach(struct sim_link *sim, const struct link_transfer *transfer, enum link_use use)
{
	void *data = sim_pd_reach(sim->pd, transfer->peer_key, transfer->peer_address,
				  transfer->length, use);

	/* A peer that is being closed may have lost its regions already. */
	require(data != NULL || sim->state == STATE_STOPPED || sim->is_disconnected,
		"promise 6: link %u reaches for memory that is not granted",
		sim->connection->number);
	if (data == NULL)
		sim_link_break(sim, -EACCES, "a remote access error");
	return data;
}

static void *own_memory(struct sim_link *sim, const struct link_transfer *transfer,
			enum link_use use)
{
	const struct link_mr *mr = transfer->mr;

	return sim_pd_reach(sim->pd, mr->key, link_address_of(mr, transfer->data), transfer->length,
			    use);
}

static void reply(struct sim_link *sim, enum packet_type type, const void *bytes, size_t size)
{
	if (sim->failure == 0)
		stream_send_one(sim->out, packet_create(type, bytes, size));
}

static void place_write(struct sim_link *sim, const struct packet *packet)
{
	void *data = reach(sim, &packet->transfer, LINK_USE_PEER_WRITES);

	if (data == NULL)
		return;
	memcpy(data, packet->bytes, packet->size);
	network_note_write(data, packet->size);
	if (sim->connection->kind == LINK_RDMA)
		reply(sim, PACKET_COMPLETION, NULL, 0);
}

static void answer_read(struct sim_link *sim, const struct packet *packet)
{
	const void *data = reach(sim, &packet->transfer, LINK_USE_PEER_READS);

	if (data != NULL)
		reply(sim, PACKET_COMPLETION, data, packet->transfer.length);
}

static void complete_transfer(struct sim_link *sim, const struct packet *packet)
{
	uint64_t oldest = sim->retired;

	while (sim->transfers[oldest % ROOM_MAX].is_done)
		oldest++;
	assert(oldest < sim->flushed);
	sim->transfers[oldest % ROOM_MAX].is_done = true;
	if (packet->size > 0)
		memcpy(sim->transfers[oldest % ROOM_MAX].transfer.data, packet->bytes,
		       packet->size);
	signal_user(sim);
}

static void take_rejection(struct sim_link *sim, const struct packet *packet)
{
	if (packet->size > 0)
		sim_link_break(sim, -ECONNABORTED, packet->bytes);
	else
		sim_link_break(sim, -ECONNREFUSED, "nobody listens");
}

void sim_link_receive(struct sim_link *sim, struct packet *packet)
{
	switch (packet->type) {
	case PACKET_ACCEPT:
		sim->is_accepted = sim->failure == 0;
		if (sim->is_accepted)
			loop_signal(sim->main_loop, &sim->owner_task);
		break;
	case PACKET_REJECT:
		take_rejection(sim, packet);
		break;
	case PACKET_MESSAGE:
		if (sim->failure < 0)
			break;
		list_append(&sim->inbox, &packet->node);
		signal_user(sim);
		return;
	case PACKET_CREDIT:
		if (sim->credit_count++ == 0) {
			sim->owes_writable = true;
			signal_user(sim);
		}
		break;
	case PACKET_WRITE:
		place_write(sim, packet);
		break;
	case PACKET_READ:
		answer_read(sim, packet);
		break;
	case PACKET_COMPLETION:
		complete_transfer(sim, packet);
		break;
	default:
		sim_link_break(sim, -ECONNRESET, "the peer has closed the link");
	}
	packet_destroy(packet);
}

/* What the owner and the user hear. */

static void tell_owner(struct task *task)
{
	struct sim_link *sim = container_of(task, struct sim_link, owner_task);
	struct error error = sim->error;

	if (sim->is_disconnected)
		return;
	if (sim->state == STATE_DIALLING && sim->is_accepted) {
		sim->state = STATE_READY;
		if (sim->failure < 0 && sim->owner_hears_failure)
			loop_signal(sim->main_loop, task);
		sim->setup.owner->connected(sim->setup.context);
	} else {
		sim->setup.owner->failed(sim->setup.context, sim->failure, &error);
	}
}

static unsigned room_of(const struct sim_link *sim)
{
	return sim->room_limit - (unsigned)(sim->queued - sim->retired);
}

static void report_transfers(struct sim_link *sim)
{
	while (sim->retired < sim->flushed && sim->transfers[sim->retired % ROOM_MAX].is_done) {
		sim->owes_writable |= room_of(sim) < LINK_ROOM_MIN;
		if (sim->transfers[sim->retired++ % ROOM_MAX].transfer.notify)
			sim->user->transferred(sim->user_context);
	}
}

static void tell_user(struct task *task)
{
	struct sim_link *sim = container_of(task, struct sim_link, user_task);

	if (sim->has_told_user)
		return;
	sim->is_in_callback = true;
	list_for_each(packet, &sim->inbox, struct packet, node) {
		sim->user->received(sim->user_context, packet->bytes, packet->size);
		packet_destroy(packet);
		reply(sim, PACKET_CREDIT, NULL, 0);
	}
	report_transfers(sim);
	if (sim->owes_writable) {
		sim->owes_writable = false;
		sim->user->writable(sim->user_context);
	}
	sim->has_told_user = sim->failure < 0;
	if (sim->has_told_user)
		sim->user->broken(sim->user_context, sim->failure, &sim->error);
	sim->is_in_callback = false;
}

/* The user's calls. */

static void sim_start(struct link *link, struct loop *loop, const struct link_user *user,
		      void *context)
{
	struct sim_link *sim = sim_of(link);

	require(sim->state == STATE_READY && loop_is_current(loop),
		"a link is started out of turn");
	sim->state = STATE_RUNNING;
	sim->loop = loop;
	sim->user = user;
	sim->user_context = context;
	signal_user(sim);
}

static void sim_stop(struct link *link)
{
	struct sim_link *sim = as_user(link);

	require(!sim->is_in_callback, "a link is stopped within its own callback");
	sim->state = STATE_STOPPED;
	task_cancel(&sim->user_task);
}

static unsigned sim_room(struct link *link)
{
	return room_of(as_user(link));
}

static void *sim_open_message(struct link *link)
{
	struct sim_link *sim = as_user(link);

	return sim->credit_count > 0 ? sim->open_message : NULL;
}

static void sim_send_message(struct link *link, size_t size)
{
	struct sim_link *sim = as_user(link);

	require(sim->credit_count > 0 && size > 0 && size <= link->message_capacity,
		"a message is sent that is not open, or of a wrong size");
	sim->credit_count--;
	list_append(&sim->unflushed, &packet_create(PACKET_MESSAGE, sim->open_message, size)->node);
}

static void queue_transfer(struct sim_link *sim, const struct link_transfer *transfer, bool is_read)
{
	struct packet *packet =
		is_read ? packet_create(PACKET_READ, NULL, 0)
			: packet_create(PACKET_WRITE, transfer->data, transfer->length);

	require(room_of(sim) > 0, "a transfer is queued without room");
	require(transfer->length > 0 &&
			own_memory(sim, transfer, is_read ? LINK_USE_DESTINATION : LINK_USE_SOURCE),
		"a transfer is empty, or its memory is not registered for it");
	packet->transfer = *transfer;
	list_append(&sim->unflushed, &packet->node);
	sim->transfers[sim->queued++ % ROOM_MAX] =
		(struct sim_transfer){.transfer = *transfer, .is_read = is_read};
}

static void sim_write(struct link *link, const struct link_transfer *transfer)
{
	queue_transfer(as_user(link), transfer, false);
}

static void sim_read(struct link *link, const struct link_transfer *transfer)
{
	queue_transfer(as_user(link), transfer, true);
}

/* A socket takes a copy, and with that a write is complete. */
static void complete_writes_early(struct sim_link *sim)
{
	list_for_each(packet, &sim->unflushed, struct packet, node)
		packet_own_bytes(packet);
	for (uint64_t i = sim->flushed; i < sim->queued; i++) {
		sim->transfers[i % ROOM_MAX].is_done = !sim->transfers[i % ROOM_MAX].is_read;
		signal_user(sim);
	}
}

static void sim_flush(struct link *link)
{
	struct sim_link *sim = as_user(link);

	if (sim->failure < 0)
		return;
	if (sim->connection->kind == LINK_TCP)
		complete_writes_early(sim);
	sim->flushed = sim->queued;
	stream_send(sim->out, &sim->unflushed);
}

/* The owner's calls. */

static void equip(struct sim_link *sim, const struct link_setup *setup)
{
	sim->setup = *setup;
	sim->owns_pd = setup->pd == NULL;
	sim->pd = sim->owns_pd ? sim_pd_create() : container_of(setup->pd, struct sim_pd, pd);
	sim->pd->link_count++;
	sim->link.pd = &sim->pd->pd;
	sim->link.message_capacity = setup->queue_params.message_bytes - LINK_MESSAGE_OVERHEAD;
	sim->open_message = malloc(sim->link.message_capacity);
	sim->credit_count = (unsigned)CHANCE_PICK(1, 2, setup->queue_params.message_count);
	sim->room_limit = (unsigned)CHANCE_PICK(LINK_ROOM_MIN, LINK_ROOM_MIN + 1, ROOM_MAX);
	sim->owner_hears_failure = chance_one_in(2);
}

static void sim_reject(struct link *link, const char *reason)
{
	char text[LINK_REJECTION_BYTES + 1];

	text_copy(text, sizeof(text), reason);
	reply(as_owner(link), PACKET_REJECT, text, strlen(text) + 1);
}

static int sim_accept(struct link *link, const struct link_setup *setup, struct error *error)
{
	struct sim_link *sim = as_owner(link);
	const struct queue_params *theirs = &sim->connection->queue_params;

	require(sim->state == STATE_REQUESTED, "a link is accepted out of turn");
	require(setup->queue_params.message_bytes == theirs->message_bytes &&
			setup->queue_params.message_count == theirs->message_count,
		"the ends of a link differ in shape");

	int err = shortage_strikes("accept", error);

	if (err < 0) {
		sim_reject(link, error->text);
		return err;
	}
	equip(sim, setup);
	sim->is_accepted = true;
	reply(sim, PACKET_ACCEPT, NULL, 0);
	if (sim->connection->kind == LINK_TCP) {
		sim->state = STATE_READY;
		return 0;
	}
	/* The peer may act on the acceptance before our owner hears of it. */
	sim->state = STATE_DIALLING;
	loop_signal(sim->main_loop, &sim->owner_task);
	return -EINPROGRESS;
}

static void reclaim_link(struct holding *holding, enum ending ending)
{
	struct sim_link *sim = container_of(holding, struct sim_link, holding);

	stream_abandon(sim->out, ending == ENDING_POWER_LOSS);
	sim->in->receiver = NULL;
	connection_collect(sim->connection);
	if (sim->pd != NULL)
		sim->pd->link_count--;
	if (sim->owns_pd)
		sim_pd_destroy(sim->pd, ending);
	packets_destroy(&sim->unflushed);
	packets_destroy(&sim->inbox);
	task_cancel(&sim->owner_task);
	task_cancel(&sim->user_task);
	list_remove(&holding->node);
	free(sim->open_message);
	free(sim);
}

/* It goes on placing data, which a card may do until it is destroyed. */
static void sim_disconnect(struct link *link)
{
	struct sim_link *sim = as_owner(link);

	if (sim->is_disconnected)
		return;
	sim->is_disconnected = true;
	if (sim->is_accepted && chance_one_in(2)) {
		reply(sim, PACKET_CLOSE, NULL, 0);
		sim_link_break(sim, -ECONNRESET, "the link was disconnected");
	}
}

static void take_time(struct job *job)
{
}

static void finish_destroying(struct job *job)
{
	struct sim_link *sim = container_of(job, struct sim_link, teardown);

	wait_group_done(sim->destroying, sim->main_loop);
	reclaim_link(&sim->holding, ENDING_EXIT);
}

static void sim_destroy(struct link *link, struct wait_group *group)
{
	struct sim_link *sim = as_owner(link);

	require(sim->state != STATE_RUNNING, "a running link is destroyed");
	trace(current_process->name, "destroys link %u", sim->connection->number);
	if (sim->connection->kind == LINK_TCP) {
		reclaim_link(&sim->holding, ENDING_EXIT);
		return;
	}
	sim->is_disconnected = true;
	sim->destroying = group;
	wait_group_add(group);
	sim->teardown = (struct job){.work = take_time, .done = finish_destroying};
	loop_offload(sim->main_loop, &sim->teardown);
}

static struct sim_link *create(struct connection *connection, struct loop *main_loop,
			       bool is_server)
{
	static const struct link_request_ops request_ops = {sim_accept, sim_reject};
	static const struct link_ops ops = {
		sim_disconnect,   sim_destroy, sim_start, sim_stop,  sim_room, sim_open_message,
		sim_send_message, sim_write,   sim_read,  sim_flush, NULL,
	};
	struct sim_link *sim = world_allocate(sizeof(*sim));

	sim->link.ops = &ops;
	sim->link.request_ops = &request_ops;
	sim->link.info = (struct link_info){.kind = connection->kind, .peer = connection->address};
	sim->connection = connection;
	sim->in = is_server ? &connection->to_server : &connection->to_client;
	sim->out = is_server ? &connection->to_client : &connection->to_server;
	sim->in->receiver = sim;
	sim->state = is_server ? STATE_REQUESTED : STATE_DIALLING;
	sim->main_loop = main_loop;
	sim->owner_task.run = tell_owner;
	sim->user_task.run = tell_user;
	list_init(&sim->unflushed);
	list_init(&sim->inbox);
	process_hold(&sim->holding, "a link", reclaim_link);
	return sim;
}

struct link *sim_link_connect(struct connection *connection, struct loop *main_loop,
			      const struct link_setup *setup)
{
	struct sim_link *sim = create(connection, main_loop, false);

	equip(sim, setup);
	return &sim->link;
}

struct link *sim_link_requested(struct connection *connection, struct loop *main_loop)
{
	return &create(connection, main_loop, true)->link;
}
