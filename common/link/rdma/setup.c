/* The steps that set a link up. They block, and run in the blocking pool. */
#include <endian.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/link/rdma/connection.h"
#include "common/link/rdma/interfaces.h"
#include "common/link/rdma/port.h"
#include "common/link/rdma/port_mapper.h"
#include "common/link/rdma/strerror.h"

enum {
	RESOLVE_TIMEOUT_MS = 3000,
	ACK_TIMEOUT_EXPONENT = 16, /* 4.096 us << 16 is 268 ms */
	RETRY_COUNT = 6,           /* 7 can mean for ever */
	READS_IN_FLIGHT_MAX = 128,
};

static struct rdma_preamble preamble_of(size_t length)
{
	return (struct rdma_preamble){htole32(RDMA_MAGIC), htole16(RDMA_VERSION),
				      htole16((uint16_t)length)};
}

static int learn_device(struct connection *connection, struct error *error)
{
	struct ibv_context *verbs = connection->id->verbs;
	struct link_info *info = &connection->link.info;

	if (verbs == NULL)
		return strerror_zero_guid(error);
	text_copy(info->device, sizeof(info->device), verbs->device->name);
	info->is_iwarp = verbs->device->transport_type == IBV_TRANSPORT_IWARP;
	connection->port_number = connection->id->port_num;
	return 0;
}

static int join_pd(struct connection *connection, struct error *error)
{
	struct rdma_cm_id *id = connection->id;

	if (connection->pd == NULL)
		return pd_create(id->verbs, &connection->pd, error);
	if (connection->pd->pd->context != id->verbs)
		return error_set(error, -EXDEV,
				 "one path's connections use both %s and %s; give each device its "
				 "own subnet, or choose a source address",
				 pd_device(connection->pd), id->verbs->device->name);
	return 0;
}

static int create_buffers(struct connection *connection, struct error *error)
{
	size_t count =
		connection_receive_count(connection) + connection->queue_params.message_count;

	connection->buffer_stride = round_down(connection->queue_params.message_bytes, 8);

	size_t size = round_up(count * connection->buffer_stride +
				       LINK_SPARE_RECEIVES * sizeof(struct rdma_header),
			       4096);
	void *pages = pages_map(size);

	if (pages == NULL)
		return error_set(error, -ENOMEM, "no memory for message buffers; free some");

	int err =
		mr_add(connection->pd, pages, size, RDMA_USE_MESSAGES, &connection->buffers, error);

	if (err < 0)
		pages_unmap(pages, size);
	return err;
}

/* All that must exist before the peer may send. The teardown undoes any part of it. */
static int equip(struct connection *connection, struct error *error)
{
	int err = port_check(connection->id, &connection->link.info.mtu, error);

	if (err == 0)
		err = join_pd(connection, error);
	if (err == 0)
		err = create_buffers(connection, error);
	if (err == 0)
		err = queues_create(&connection->queues, &connection->device_user, connection->id,
				    connection->pd, &connection->queue_params, error);
	if (err < 0)
		return err;
	connection->is_soft_roce = connection->pd->limits.vendor_id == VENDOR_SOFT_ROCE;
	connection->is_soft_iwarp = connection->pd->limits.vendor_id == VENDOR_SOFT_IWARP;
	/*
	 * A stale acknowledgement amid a READ's answer makes Soft-RoCE fail the queue pair, and
	 * report that READ as a success with only part of its data. Lost packets bring this about.
	 */
	connection->link.info.has_unsure_reads = connection->is_soft_roce;
	sender_init(connection);
	return receiver_init(connection, error);
}

static void set_ack_timeout(struct connection *connection)
{
	uint8_t exponent = ACK_TIMEOUT_EXPONENT;

	if (rdma_set_option(connection->id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &exponent,
			    sizeof(exponent)) != 0)
		log_limited(
			LOG_LEVEL_WARNING,
			"cannot set the RDMA retransmission time-out (%s), so lost packets cost "
			"more time; use Linux 5.1 or later",
			strerror(errno));
}

/* A power of two, since ConnectX rounds any other number up, and would overrun its peer. */
static uint8_t reads_in_flight(int device_limit, uint8_t peer_limit)
{
	uint64_t limit = min_u64((unsigned)device_limit, peer_limit);
	uint8_t count = READS_IN_FLIGHT_MAX;

	while (count > 1 && count > limit)
		count /= 2;
	return count;
}

static struct rdma_conn_param parameters(const struct connection *connection, const void *data,
					 uint8_t size)
{
	const struct ibv_device_attr *limits = &connection->pd->limits;

	return (struct rdma_conn_param){
		.private_data = data,
		.private_data_len = size,
		.initiator_depth =
			reads_in_flight(limits->max_qp_init_rd_atom, connection->initiator_depth),
		.responder_resources =
			reads_in_flight(limits->max_qp_rd_atom, connection->responder_resources),
		.retry_count = RETRY_COUNT,
		.rnr_retry_count = RETRY_COUNT,
	};
}

/* The connector. */

/* Before rdma-core 56, resolving an address through such a device crashes inside librdmacm. */
static bool source_has_zero_guid(const struct link_route *route)
{
	struct sockaddr_storage source = route->source;
	struct device_port port;

	return (source.ss_family != AF_UNSPEC || source_towards(&route->peer, &source)) &&
	       cm_find_port(&source, &port) == -ENXIO;
}

int setup_resolve(struct connection *connection, struct error *error)
{
	struct link_route *route = &connection->route;
	struct sockaddr *source = (struct sockaddr *)&route->source;
	uint8_t tos = (uint8_t)route->tos;
	int err = cm_create(&connection->id, error);

	if (err < 0)
		return err;
	if (source_has_zero_guid(route))
		return strerror_zero_guid(error);
	if (route->tos >= 0 &&
	    rdma_set_option(connection->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &tos, sizeof(tos)))
		return strerror_call(verbs_errno(), "set the type of service", error);
	if (rdma_resolve_addr(connection->id, source->sa_family != AF_UNSPEC ? source : NULL,
			      (struct sockaddr *)&route->peer, RESOLVE_TIMEOUT_MS) != 0)
		return strerror_resolution(verbs_errno(), route, error);
	return 0;
}

static int resolve_route(struct connection *connection, struct error *error)
{
	int err = learn_device(connection, error);

	if (err < 0)
		return err;
	connection->has_port_mapper = connection->link.info.is_iwarp && port_mapper_runs();
	set_ack_timeout(connection);
	if (rdma_resolve_route(connection->id, RESOLVE_TIMEOUT_MS) == 0)
		return 0;
	err = verbs_errno();
	if (socket_is_loopback(&connection->route.peer))
		return strerror_resolution(err, &connection->route, error);
	return strerror_call(err, "find an RDMA route to the server", error);
}

static void warn_of_port_mapper(const struct connection *connection, uint64_t connect_time)
{
	if (connection->has_port_mapper && connect_time >= PORT_MAPPER_WAIT)
		log_limited(LOG_LEVEL_WARNING,
			    "connecting to %s takes 10s more if its iwpmd does not answer "
			    "ours; " PORT_MAPPER_ADVICE,
			    address_of_socket(LINK_RDMA, &connection->route.peer).host);
}

int setup_connect(struct connection *connection, struct error *error)
{
	struct rdma_request *request = &connection->request;
	int err = equip(connection, error);

	if (err < 0)
		return err;
	request->preamble = preamble_of(sizeof(*request));
	request->message_bytes = htole32(connection->queue_params.message_bytes);
	request->message_count = htole32(connection->queue_params.message_count);
	connection->initiator_depth = connection->responder_resources = READS_IN_FLIGHT_MAX;
	connection->sender.must_speak_first = true;

	struct rdma_conn_param offer = parameters(connection, request, sizeof(*request));
	uint64_t started = clock_now();

	/* Soft-iWARP returns only once its TCP connection is made, or has failed. */
	if (rdma_connect(connection->id, &offer) != 0)
		return strerror_connect(verbs_errno(), &connection->link.info, error);
	warn_of_port_mapper(connection, clock_now() - started);
	return 0;
}

static int check_acceptance(struct connection *connection, const struct cm_event *event,
			    struct error *error)
{
	struct rdma_preamble preamble;

	/* The acceptor's event may repeat the request, or carry anything. */
	if (connection->is_connected)
		return 0;
	connection->is_connected = true;
	memcpy(&preamble, event->data, sizeof(preamble));
	/* iWARP may drop the private data. */
	if (event->data_size > 0 && le32toh(preamble.magic) != RDMA_MAGIC)
		return error_set(error, -EPROTO,
				 "what listens there is not an rdma-nbd server; check the port");
	return 0;
}

/* The acceptor. */

void setup_reject(struct rdma_cm_id *id, const char *reason)
{
	struct rdma_rejection rejection = {.preamble = preamble_of(sizeof(rejection))};

	memcpy(rejection.reason, reason, strnlen(reason, sizeof(rejection.reason)));
	/* If this fails, destroying the id rejects without a reason. */
	rdma_reject(id, &rejection, sizeof(rejection));
}

static void reject_for_our_fault(struct rdma_cm_id *id, const struct error *error)
{
	struct error reason;

	text_format(reason.text, sizeof(reason.text), "on the server, %s", error->text);
	setup_reject(id, reason.text);
}

static const char *fault_in_request(const struct rdma_request *request, size_t size)
{
	if (le32toh(request->preamble.magic) != RDMA_MAGIC)
		return "this port belongs to an rdma-nbd server; check the port";
	if (le16toh(request->preamble.version) != RDMA_VERSION || size < sizeof(*request))
		return "the server speaks another version of the RDMA link; run the same on both "
		       "ends";
	return NULL;
}

static bool take_request(struct connection *connection, const struct cm_event *event)
{
	struct error error;

	memcpy(&connection->request, event->data, sizeof(connection->request));
	connection->id = event->id;
	connection->initiator_depth = event->initiator_depth;
	connection->responder_resources = event->responder_resources;
	connection->link.info.peer = socket_copy(rdma_get_peer_addr(event->id));

	const char *fault = fault_in_request(&connection->request, event->data_size);

	if (fault != NULL) {
		setup_reject(event->id, fault);
		return false;
	}

	int err = learn_device(connection, &error);

	if (err == 0)
		err = cm_adopt(event->id, &error);
	if (err < 0) {
		log_limited(LOG_LEVEL_WARNING, "refused %s: %s",
			    address_of_socket(LINK_RDMA, &connection->link.info.peer).host,
			    error.text);
		reject_for_our_fault(event->id, &error);
	}
	return err == 0;
}

struct connection *setup_take_request(struct loop *main_loop, const struct cm_event *event)
{
	struct connection *connection = connection_create(main_loop, CONNECTION_REQUESTED);

	if (take_request(connection, event))
		return connection;
	rdma_destroy_id(event->id);
	free(connection);
	return NULL;
}

static int open_to_peer(struct connection *connection, struct error *error)
{
	struct rdma_preamble acceptance = preamble_of(sizeof(acceptance));

	if (le32toh(connection->request.message_bytes) != connection->queue_params.message_bytes ||
	    le32toh(connection->request.message_count) != connection->queue_params.message_count)
		return error_set(
			error, -EPROTO,
			"the two ends disagree about message buffers; run the same version "
			"on both");

	int err = equip(connection, error);

	if (err < 0)
		return err;

	struct rdma_conn_param answer = parameters(connection, &acceptance, sizeof(acceptance));

	connection->sender.must_listen_first = true;
	set_ack_timeout(connection);
	if (rdma_accept(connection->id, &answer) != 0)
		return strerror_call(verbs_errno(), "accept an RDMA connection", error);
	return 0;
}

int setup_accept(struct connection *connection, struct error *error)
{
	int err = open_to_peer(connection, error);

	if (err < 0)
		reject_for_our_fault(connection->id, error);
	connection->is_connected = err == 0;
	return err;
}

int setup_notify(struct connection *connection, struct error *error)
{
	/* It fails if the handshake has ended by itself meanwhile. */
	rdma_notify(connection->id, IBV_EVENT_COMM_EST);
	return 0;
}

/* Both. */

int setup_take_event(struct connection *connection, struct error *error)
{
	struct cm_event event = {
		.type = RDMA_CM_EVENT_TIMEWAIT_EXIT}; /* which means nothing to us */
	int err = cm_fetch_event(connection->id, 0, &event);

	if (err < 0 && err != -EAGAIN)
		return strerror_call(err, "read RDMA connection events", error);
	connection->event = event.type;
	switch (event.type) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return resolve_route(connection, error);
	case RDMA_CM_EVENT_ADDR_ERROR:
		return strerror_address_error(event.status, &connection->route, error);
	case RDMA_CM_EVENT_ESTABLISHED:
		return check_acceptance(connection, &event, error);
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
	case RDMA_CM_EVENT_TIMEWAIT_EXIT:
		return 0;
	default:
		return strerror_cm_event(&event, &connection->link.info, error);
	}
}
