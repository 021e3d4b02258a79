#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "tests/sim/world/connection.h"

struct sim_listener {
	struct link_listener listener;
	struct holding holding;
	enum link_kind kind;
	struct loop *main_loop;
	link_request_fn *requested;
	void *context;
	struct list requests;
	struct task task;
};

/* Waits for the server's loop, and keeps its connection alive until then. */
struct request {
	struct list node;
	struct connection *connection;
	struct packet *packet;
};

static struct {
	struct list connections;
	unsigned connection_count;
	struct sim_listener *listeners[2]; /* by kind */
	uint64_t cut_until[HOSTS_MAX][CABLES_MAX];
	uint64_t latency[CABLES_MAX];
	void (*written)(void *data, size_t size);
} network;

/* Packets. */

struct packet *packet_create(enum packet_type type, const void *bytes, size_t size)
{
	struct packet *packet = world_allocate(sizeof(*packet));

	packet->type = type;
	packet->bytes = (void *)bytes;
	packet->size = size;
	if (type != PACKET_WRITE)
		packet_own_bytes(packet);
	return packet;
}

void packet_own_bytes(struct packet *packet)
{
	if (packet->owns_bytes || packet->size == 0)
		return;
	packet->bytes = memcpy(world_allocate(packet->size), packet->bytes, packet->size);
	packet->owns_bytes = true;
}

void packet_destroy(struct packet *packet)
{
	list_remove(&packet->node);
	if (packet->owns_bytes)
		free(packet->bytes);
	free(packet);
}

void packets_destroy(struct list *packets)
{
	list_for_each(packet, packets, struct packet, node)
		packet_destroy(packet);
}

/* Streams. */

static uint64_t cut_until(const struct connection *connection)
{
	return network.cut_until[connection->host][connection->cable];
}

static uint64_t next_arrival(const struct stream *stream)
{
	const struct packet *first = list_first(&stream->packets, struct packet, node);

	if (first == NULL)
		return FOREVER;
	return max_u64(first->due, max_u64(stream->held_until, cut_until(stream->connection)));
}

static void schedule_arrival(struct stream *stream)
{
	uint64_t arrival = next_arrival(stream);

	if (arrival == FOREVER)
		timer_stop(&stream->timer);
	else if (!timer_is_running(&stream->timer))
		world_schedule(&stream->timer, arrival - min_u64(arrival, world_now()));
}

void stream_send(struct stream *stream, struct list *packets)
{
	uint64_t latency = network.latency[stream->connection->cable];
	uint64_t due = world_now() + latency;

	list_for_each(packet, packets, struct packet, node) {
		if (chance_one_in(3))
			due += chance_scale(MICROSECOND, 8 * latency);
		packet->due = due;
	}
	list_splice(&stream->packets, packets);
	schedule_arrival(stream);
}

void stream_send_one(struct stream *stream, struct packet *packet)
{
	struct list packets;

	list_init(&packets);
	list_append(&packets, &packet->node);
	stream_send(stream, &packets);
}

void stream_abandon(struct stream *stream, bool is_silent)
{
	struct connection *connection = stream->connection;
	struct list lost;

	list_init(&lost);
	list_splice(&lost, &stream->packets);
	while (!list_is_empty(&lost) && !chance_one_in(8)) {
		struct packet *survivor = list_pop(&lost, struct packet, node);

		packet_own_bytes(survivor);
		list_append(&stream->packets, &survivor->node);
	}
	packets_destroy(&lost);
	if (!is_silent && (cut_until(connection) <= world_now() || chance_one_in(2)))
		stream_send_one(stream, packet_create(PACKET_CLOSE, NULL, 0));
	schedule_arrival(stream);
}

static void refuse(struct connection *connection)
{
	stream_send_one(&connection->to_client, packet_create(PACKET_REJECT, NULL, 0));
}

static void take_request(struct connection *connection, struct packet *packet)
{
	struct sim_listener *listener = network.listeners[connection->kind];

	if (listener == NULL) {
		packet_destroy(packet);
		refuse(connection);
		return;
	}

	struct request *request = world_allocate(sizeof(*request));

	*request = (struct request){.connection = connection, .packet = packet};
	connection->is_requesting = true;
	list_append(&listener->requests, &request->node);
	loop_signal(listener->main_loop, &listener->task);
}

static void on_arrival(struct timer *timer)
{
	struct stream *stream = container_of(timer, struct stream, timer);
	struct connection *connection = stream->connection;

	while (next_arrival(stream) <= world_now()) {
		if (stream == &connection->to_server && connection->is_requesting)
			return; /* the rest follows once the server has taken the request */

		struct packet *packet = list_pop(&stream->packets, struct packet, node);

		assert(stream->packets.next != &packet->node); /* for the static analyser */
		if (packet->type == PACKET_REQUEST)
			take_request(connection, packet);
		else if (stream->receiver != NULL)
			sim_link_receive(stream->receiver, packet);
		else
			packet_destroy(packet);
	}
	schedule_arrival(stream);
	connection_collect(connection);
}

/* Connections. */

static void stream_init(struct stream *stream, struct connection *connection)
{
	stream->connection = connection;
	stream->timer.expired = on_arrival;
	list_init(&stream->packets);
}

static void connection_destroy(struct connection *connection)
{
	timer_stop(&connection->to_server.timer);
	timer_stop(&connection->to_client.timer);
	packets_destroy(&connection->to_server.packets);
	packets_destroy(&connection->to_client.packets);
	list_remove(&connection->node);
	free(connection);
}

void connection_collect(struct connection *connection)
{
	if (connection->to_server.receiver == NULL && connection->to_client.receiver == NULL &&
	    list_is_empty(&connection->to_server.packets) && !connection->is_requesting)
		connection_destroy(connection);
}

struct address network_address(enum link_kind kind, unsigned cable)
{
	struct address address = {.kind = kind, .port = DEFAULT_PORT};

	text_format(address.host, sizeof(address.host), "127.0.%u.1", cable);
	return address;
}

static int sim_resolve(const struct address *address, struct resolved *resolved,
		       struct error *error)
{
	struct sockaddr_in *ipv4 = (struct sockaddr_in *)resolved->sockets;

	*resolved = (struct resolved){1, {{.ss_family = AF_INET}}};
	ipv4->sin_port = htons(address->port);
	require(inet_pton(AF_INET, address->host, &ipv4->sin_addr) == 1, "an unknown host");
	return 0;
}

static struct link *connect_as(enum link_kind kind, struct loop *main_loop,
			       const struct link_route *route, const uint8_t *private_data,
			       const struct link_setup *setup)
{
	const struct sockaddr_in *peer = (const struct sockaddr_in *)&route->peer;
	struct connection *connection = world_allocate(sizeof(*connection));

	connection->number = ++network.connection_count;
	connection->kind = kind;
	connection->host = current_process->host;
	connection->cable = ntohl(peer->sin_addr.s_addr) >> 8 & 0xff;
	connection->queue_params = setup->queue_params;
	connection->address = route->peer;
	stream_init(&connection->to_server, connection);
	stream_init(&connection->to_client, connection);
	list_append(&network.connections, &connection->node);
	trace(current_process->name, "dials %s link %u on cable %u",
	      setup->pd == NULL ? "control" : "data", connection->number, connection->cable);
	if (cut_until(connection) <= world_now() || chance_one_in(2))
		stream_send_one(&connection->to_server, packet_create(PACKET_REQUEST, private_data,
								      LINK_PRIVATE_DATA_BYTES));
	return sim_link_connect(connection, main_loop, setup);
}

/* Listeners. */

static void request_destroy(struct request *request)
{
	request->connection->is_requesting = false;
	schedule_arrival(&request->connection->to_server);
	connection_collect(request->connection);
	packet_destroy(request->packet);
	list_remove(&request->node);
	free(request);
}

static void hand_over_requests(struct task *task)
{
	struct sim_listener *listener = container_of(task, struct sim_listener, task);

	list_for_each(request, &listener->requests, struct request, node) {
		listener->requested(listener->context,
				    sim_link_requested(request->connection, listener->main_loop),
				    request->packet->bytes);
		request_destroy(request);
	}
}

static void reclaim_listener(struct holding *holding, enum ending ending)
{
	struct sim_listener *listener = container_of(holding, struct sim_listener, holding);

	list_for_each(request, &listener->requests, struct request, node) {
		if (ending != ENDING_POWER_LOSS)
			refuse(request->connection);
		request_destroy(request);
	}
	network.listeners[listener->kind] = NULL;
	task_cancel(&listener->task);
	list_remove(&holding->node);
	free(listener);
}

static void destroy_listener(struct link_listener *listener, struct wait_group *group)
{
	reclaim_listener(&container_of(listener, struct sim_listener, listener)->holding,
			 ENDING_EXIT);
}

static struct link_listener *listen_as(enum link_kind kind, struct loop *main_loop,
				       const struct sockaddr_storage *socket,
				       link_request_fn *requested, void *context)
{
	struct sim_listener *listener = world_allocate(sizeof(*listener));

	*listener = (struct sim_listener){
		.listener = {.destroy = destroy_listener, .bound = *socket},
		.kind = kind,
		.main_loop = main_loop,
		.requested = requested,
		.context = context,
		.task.run = hand_over_requests,
	};
	list_init(&listener->requests);
	process_hold(&listener->holding, "a listener", reclaim_listener);
	network.listeners[kind] = listener;
	return &listener->listener;
}

#define DEFINE_TRANSPORT(name, kind)                                                               \
	static int name##_connect(struct loop *main_loop, const struct link_route *route,          \
				  const uint8_t private_data[LINK_PRIVATE_DATA_BYTES],             \
				  const struct link_setup *setup, struct link **link,              \
				  struct error *error)                                             \
	{                                                                                          \
		int err = shortage_strikes("connect", error);                                      \
                                                                                                   \
		if (err == 0)                                                                      \
			*link = connect_as(kind, main_loop, route, private_data, setup);           \
		return err;                                                                        \
	}                                                                                          \
	static int name##_listen(struct loop *main_loop, const struct sockaddr_storage *socket,    \
				 link_request_fn *requested, void *context,                        \
				 struct link_listener **listener, struct error *error)             \
	{                                                                                          \
		*listener = listen_as(kind, main_loop, socket, requested, context);                \
		return 0;                                                                          \
	}                                                                                          \
	const struct transport name = {                                                            \
		.pins_memory = (kind) == LINK_RDMA,                                                \
		.resolve = sim_resolve,                                                            \
		.connect = name##_connect,                                                         \
		.listen = name##_listen,                                                           \
	}

DEFINE_TRANSPORT(sim_rdma_transport, LINK_RDMA);
DEFINE_TRANSPORT(sim_tcp_transport, LINK_TCP);

/* The whole, and its faults. */

void network_begin(void (*written)(void *data, size_t size))
{
	memset(&network, 0, sizeof(network));
	list_init(&network.connections);
	network.written = written;
	for (unsigned i = 0; i < CABLES_MAX; i++)
		network.latency[i] = chance_scale(2 * MICROSECOND, 4 * MILLISECOND);
}

void network_end(void)
{
	list_for_each(connection, &network.connections, struct connection, node)
		connection_destroy(connection);
}

void network_note_write(void *data, size_t size)
{
	network.written(data, size);
}

void network_cut(unsigned host, unsigned cable, uint64_t duration)
{
	network.cut_until[host][cable] =
		max_u64(network.cut_until[host][cable], world_now() + duration);
}

/* One that has something in flight is the likelier. */
static struct stream *pick_stream(void)
{
	struct stream *picked = NULL;
	unsigned total = 0;

	list_for_each(connection, &network.connections, struct connection, node) {
		struct stream *streams[] = {&connection->to_server, &connection->to_client};

		for (size_t i = 0; i < ARRAY_LENGTH(streams); i++) {
			unsigned weight = list_is_empty(&streams[i]->packets) ? 1 : 16;

			total += weight;
			if (chance_below(total) < weight)
				picked = streams[i];
		}
	}
	return picked;
}

static struct stream *hold_one(uint64_t duration)
{
	struct stream *stream = pick_stream();

	if (stream != NULL) {
		trace("network", "holds link %u towards the %s", stream->connection->number,
		      stream == &stream->connection->to_server ? "server" : "client");
		stream->held_until = world_now() + duration;
	}
	return stream;
}

void network_delay_one(uint64_t duration)
{
	hold_one(duration);
}

void network_break_one(uint64_t duration)
{
	struct stream *stream = hold_one(duration);

	if (stream == NULL)
		return;

	struct connection *connection = stream->connection;
	struct sim_link *sender = stream == &connection->to_server ? connection->to_client.receiver
								   : connection->to_server.receiver;

	if (sender != NULL)
		sim_link_break(sender, -ETIMEDOUT, "the link ran out of retries");
}
