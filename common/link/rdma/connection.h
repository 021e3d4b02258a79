/* One RDMA link. connection.c is its owner's side, and transfer.c its user's. */
#pragma once

#include "common/link/rdma/cm.h"
#include "common/link/rdma/queues.h"
#include "common/link/rdma/wire.h"
#include "common/loop/loop.h"

/*
 * Soft-iWARP answers a connect before it starts to watch the socket. A first message that arrives
 * in between lies unread until more data comes. So a connector that hears nothing sends an empty
 * RDMA WRITE, which takes no receive and touches no memory.
 */

struct nudge {
	struct timer timer;
	uint64_t delay;
};

struct connection;

enum connection_state {
	CONNECTION_RESOLVING,  /* connector: waits for the peer's address, then for a route */
	CONNECTION_CONNECTING, /* connector: waits for the answer */
	CONNECTION_REQUESTED,  /* acceptor: waits for link_accept() or link_reject() */
	CONNECTION_ACCEPTING,  /* acceptor: waits for its queues */
	CONNECTION_OPEN,
	CONNECTION_ENDED, /* waits for link_destroy() */
};

enum traffic_state {
	TRAFFIC_STOPPED,
	TRAFFIC_RUNNING,
	TRAFFIC_BREAKING, /* the user has yet to hear */
	TRAFFIC_BROKEN,
};

/* Set in the wr_id of a receive, beside its buffer's index. That of a send is its sequence number.
 */
#define RECEIVE_ID_FLAG ((uint64_t)1 << 63)

/* A place in the send queue, held until this request or a later one has completed. */
struct send_slot {
	struct ibv_send_wr request;
	bool should_notify;
	uint32_t length; /* of all spans */
	struct ibv_sge spans[SEND_SPANS_MAX];
};

struct slot_counts {
	uint32_t messages; /* with bare headers */
	uint32_t transfers;
};

struct sender {
	struct send_slot *slots; /* a ring, indexed by sequence number */
	uint64_t slot_mask;
	uint64_t retired, posted, queued;    /* sequence numbers, in this order */
	uint64_t completed, reads_completed; /* just past the latest request, and READ, to do so */
	uint64_t signalled; /* just past the latest request that signal_newest() has marked */
	uint64_t drain_end; /* just past the write that sender_drain() waits for; or 0 */
	struct slot_counts held;
	struct slot_counts unsignalled; /* since the last signalled request */
	uint64_t unsignalled_bytes;
	struct send_slot *last_to_notify;  /* among those not posted yet */
	struct rdma_header *queued_header; /* the first among those, which will carry the credits */
	uint32_t credits, spares;          /* the peer's receives that we may fill */
	uint32_t next_message, next_bare_header;
	bool must_speak_first, must_listen_first; /* on iWARP the connector sends first */
};

struct receive_slot {
	struct ibv_recv_wr request;
	struct ibv_sge span;
};

struct receiver {
	struct receive_slot *slots;
	struct ibv_recv_wr *emptied;        /* a chain, to be posted again */
	uint32_t owed_credits, owed_spares; /* to return once that chain is posted */
	bool is_armed;
	unsigned unacknowledged_events;
};

struct failure {
	int code;
	struct error error;
};

struct connection {
	struct link link;
	struct queue_params queue_params;
	struct queues queues;
	/* The receive buffers, then the send buffers, then the bare headers. */
	struct link_mr *buffers;
	size_t buffer_stride;

	/* The owner's, on the main loop. */
	enum connection_state state;
	struct loop *main_loop;
	const struct link_owner *owner;
	void *owner_context;
	struct watch cm_watch;
	struct device_user device_user;
	struct timer backoff;
	const struct step *step, *next_step; /* under way, and due; or NULL */
	struct failure end;
	struct task report_end;
	bool awaits_answer; /* to its connect */
	bool is_destroyed;
	struct wait_group *destroying; /* NULL if the link is abandoned instead */
	struct abandoned abandoned;

	/* The step's, while one is under way. */
	struct job job;
	struct failure outcome;
	struct rdma_cm_id *id;
	enum rdma_cm_event_type event; /* the latest */
	struct rdma_pd *pd;
	struct link_route route;
	struct rdma_request request;
	char rejection[LINK_REJECTION_BYTES + 1];
	uint8_t port_number;
	uint8_t initiator_depth, responder_resources; /* the most that the peer can match */
	bool is_soft_roce, is_soft_iwarp;
	bool has_port_mapper;
	bool is_connected; /* and has not hung up */
	struct task report_stopped;

	/* The user's, on its loop. */
	enum traffic_state traffic;
	struct loop *loop;
	const struct link_user *user;
	void *user_context;
	struct sender sender;
	struct receiver receiver;
	struct nudge nudge;
	struct watch watch;
	struct task settle;
	struct failure breakage;
};

static inline struct connection *connection_of(struct link *link)
{
	return container_of(link, struct connection, link);
}

static inline uint32_t connection_receive_count(const struct connection *connection)
{
	return connection->queue_params.message_count + LINK_SPARE_RECEIVES;
}

static inline void *connection_buffer(const struct connection *connection, size_t index)
{
	return (char *)connection->buffers->base + index * connection->buffer_stride;
}

/* connection.c */

int connection_connect(struct loop *main_loop, const struct link_route *route,
		       const uint8_t private_data[LINK_PRIVATE_DATA_BYTES],
		       const struct link_setup *setup, struct link **link, struct error *error);

/* Blocks. Takes the event's id. Gives NULL if it has rejected the request. */
struct connection *setup_take_request(struct loop *main_loop, const struct cm_event *event);

/* transfer.c */

/* Posts all receives. */
int receiver_init(struct connection *connection, struct error *error);
void traffic_start(struct link *link, struct loop *loop, const struct link_user *user,
		   void *context);
void traffic_stop(struct link *link);

void sender_init(struct connection *connection);
unsigned sender_room(struct link *link);
void *sender_open_message(struct link *link);
void sender_send_message(struct link *link, size_t size);
void sender_write(struct link *link, const struct link_transfer *transfer);
void sender_read(struct link *link, const struct link_transfer *transfer);
void sender_flush(struct link *link);
bool sender_drain(struct link *link);
