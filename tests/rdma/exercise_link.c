/*
 * exercise_link ADDRESS: both ends of an RDMA link in one process, each on a thread of its own.
 * The connector plays ping-pong, floods a silent peer, then writes and reads back through it.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/cli/service.h"
#include "common/link/link.h"

enum {
	PING_COUNT = 200,
	FLOOD_COUNT = 500,
	PIECE_COUNT = 600, /* more than the send queue holds */
	PIECE_BYTES = 2048,
	AREA_BYTES = PIECE_COUNT * PIECE_BYTES,
	MR_BYTES = 2 * AREA_BYTES, /* what is written, then what is read back */
};

struct end {
	struct loop *loop;
	pthread_t thread;
	const struct link_user *user;
	struct link *link;
	struct link_mr *mr;
	struct task start;
	uint32_t peer_key;
	uint64_t peer_address;
	unsigned sent, received, queued, notified;
};

struct message {
	uint32_t number;
	uint32_t key;
	uint64_t address;
};

static struct loop *main_loop;
static struct end connector, acceptor;
static struct wait_group destroying;
static struct error failure;

static void require(bool condition, const char *what)
{
	if (condition)
		return;
	fprintf(stderr, "exercise_link: %s\n", what);
	_Exit(1);
}

static void check(int err)
{
	require(err == 0, failure.text);
}

static void on_failed(void *context, int code, const struct error *error)
{
	require(false, error->text);
}

static size_t message_size(const struct end *end, unsigned number)
{
	return number % 7 == 0 ? end->link->message_capacity
			       : sizeof(struct message) + number % 300;
}

static bool send_next(struct end *end)
{
	struct message *message = link_open_message(end->link);
	size_t size = message_size(end, end->sent);

	if (message == NULL)
		return false;
	memset(message, (int)end->sent, size);
	*message = (struct message){end->sent++, end->mr->key, end->mr->address};
	link_send_message(end->link, size);
	return true;
}

static void on_received(void *context, void *bytes, size_t size)
{
	struct end *end = context;
	const struct message *message = bytes;

	require(message->number == end->received++, "a message is out of order");
	require(size == message_size(end, message->number), "a message has the wrong size");
	for (size_t i = sizeof(*message); i < size; i++)
		require(((uint8_t *)bytes)[i] == (uint8_t)message->number, "a message is damaged");
	end->peer_key = message->key;
	end->peer_address = message->address;
}

/* The first third of the pieces are swapped in pairs, so merging them takes gather lists. */
static unsigned place_at_peer(unsigned piece)
{
	return piece < PIECE_COUNT / 3 ? piece ^ 1 : piece;
}

/* The last third are written backwards, so that each takes a place in the send queue. */
static unsigned piece_to_write(unsigned count)
{
	unsigned forwards = PIECE_COUNT / 3 * 2;

	return count < forwards ? place_at_peer(count) : PIECE_COUNT - 1 - (count - forwards);
}

static void queue_piece(struct end *end)
{
	bool is_read = end->queued >= PIECE_COUNT;
	unsigned piece = is_read ? end->queued : piece_to_write(end->queued);
	struct link_transfer transfer = {
		.mr = end->mr,
		.data = (char *)end->mr->base + (size_t)piece * PIECE_BYTES,
		.length = PIECE_BYTES,
		.peer_key = end->peer_key,
		.peer_address = end->peer_address +
				(uint64_t)place_at_peer(piece % PIECE_COUNT) * PIECE_BYTES,
		.notify = is_read,
	};

	end->queued++;
	(is_read ? link_read : link_write)(end->link, &transfer);
}

static void advance_connector(void *context)
{
	struct end *end = context;
	unsigned total = PING_COUNT + FLOOD_COUNT;

	while (end->sent < (end->received < PING_COUNT ? end->received + 1 : total))
		if (!send_next(end))
			break;
	while (end->sent == total && end->queued < 2 * PIECE_COUNT && link_room(end->link) > 0)
		queue_piece(end);
	link_flush(end->link);
}

static void advance_acceptor(void *context)
{
	struct end *end = context;

	if (end->sent < min_u64(end->received, PING_COUNT) && send_next(end))
		link_flush(end->link);
}

static void on_transferred(void *context)
{
	struct end *end = context;
	const char *piece = (char *)end->mr->base + (size_t)end->notified * PIECE_BYTES;

	require(memcmp(piece, piece + AREA_BYTES, PIECE_BYTES) == 0, "a piece is damaged");
	if (++end->notified == PIECE_COUNT)
		loop_stop(main_loop);
}

static void start_on_worker(struct task *task)
{
	struct end *end = container_of(task, struct end, start);

	link_start(end->link, end->loop, end->user, end);
	end->user->writable(end);
}

static void hand_to_worker(void *context)
{
	struct end *end = context;
	struct link_pd *pd = end->link->pd;
	uint32_t *words = pages_map(MR_BYTES);
	unsigned uses = end == &connector ? LINK_USE_SOURCE | LINK_USE_DESTINATION
					  : LINK_USE_PEER_READS | LINK_USE_PEER_WRITES;

	for (uint32_t i = 0; end == &connector && i < AREA_BYTES / sizeof(*words); i++)
		words[i] = i;
	check(pd->reg_mr(pd, words, MR_BYTES, uses, &end->mr, &failure));
	end->start.run = start_on_worker;
	loop_post(end->loop, &end->start);
}

static struct link_setup setup_of(struct end *end)
{
	static const struct link_owner owner = {hand_to_worker, on_failed};

	return (struct link_setup){
		.queue_params = {16384, 8, 256}, .owner = &owner, .context = end};
}

static void on_requested(void *context, struct link *link,
			 const uint8_t private_data[LINK_PRIVATE_DATA_BYTES])
{
	struct link_setup setup = setup_of(&acceptor);

	require(private_data[LINK_PRIVATE_DATA_BYTES - 1] == 7, "the greeting is damaged");
	acceptor.link = link;
	require(link_accept(link, &setup, &failure) == -EINPROGRESS, "the accept has not begun");
}

static void *run_worker(void *context)
{
	struct end *end = context;

	loop_run(end->loop);
	link_stop(end->link);
	return NULL;
}

static void begin(struct end *end, const struct link_user *user)
{
	end->user = user;
	check(loop_create(&end->loop, &failure));
	require(pthread_create(&end->thread, NULL, run_worker, end) == 0, "no thread");
}

static void halt(struct end *end)
{
	loop_stop(end->loop);
	pthread_join(end->thread, NULL);
	loop_destroy(end->loop);
}

static void release(struct end *end)
{
	end->link->pd->dereg_mr(end->link->pd, end->mr);
	link_destroy(end->link, &destroying);
}

int main(int argc, char **argv)
{
	static const struct link_user users[] = {
		{on_received, on_transferred, advance_connector, on_failed, NULL},
		{on_received, NULL, advance_acceptor, on_failed, NULL},
	};
	uint8_t private_data[LINK_PRIVATE_DATA_BYTES] = {[LINK_PRIVATE_DATA_BYTES - 1] = 7};
	struct link_setup setup = setup_of(&connector);
	struct link_route route = {.tos = -1};
	struct link_listener *listener;
	struct address address = {0};

	program_init();
	require(argc == 2, "give an address of this host");
	check(loop_create(&main_loop, &failure));
	begin(&connector, &users[0]);
	begin(&acceptor, &users[1]);
	check(address_resolve(&address, &route.peer, &failure));
	check(rdma_transport.listen(main_loop, &route.peer, on_requested, NULL, &listener,
				    &failure));
	check(address_parse(argv[1], &address, &failure));
	address.port = address_of_socket(LINK_RDMA, &listener->bound).port;
	check(address_resolve(&address, &route.peer, &failure));
	check(rdma_transport.connect(main_loop, &route, private_data, &setup, &connector.link,
				     &failure));
	loop_run(main_loop);

	halt(&connector);
	halt(&acceptor);
	release(&connector);
	release(&acceptor);
	listener->destroy(listener, &destroying);
	wait_group_await(&destroying, main_loop);
	loop_destroy(main_loop);
	printf("%u messages, %u pieces verified\n", acceptor.received, connector.notified);
	return 0;
}
