/* The inside of the simulated network: network.c moves packets, and link.c is the two ends. */
#pragma once

#include "tests/sim/world/medium.h"
#include "tests/sim/world/network.h"

enum packet_type {
	PACKET_REQUEST,
	PACKET_ACCEPT,
	PACKET_REJECT,
	PACKET_MESSAGE,
	PACKET_CREDIT,
	PACKET_WRITE,
	PACKET_READ,
	PACKET_COMPLETION, /* of the oldest transfer; with the data, for a read */
	PACKET_CLOSE,
};

struct packet {
	struct list node;
	enum packet_type type;
	uint64_t due;
	struct link_transfer transfer;
	/* A card fetches a write's data at the last moment, so until it must, this is no copy. */
	void *bytes;
	size_t size;
	bool owns_bytes;
};

struct sim_link;

/* One direction of a connection. */
struct stream {
	struct connection *connection;
	struct sim_link *receiver; /* NULL before the request and after link_destroy() */
	struct list packets;
	struct timer timer;
	uint64_t held_until;
};

struct connection {
	struct list node;
	unsigned number;
	enum link_kind kind;
	unsigned host, cable;
	struct queue_params queue_params; /* the client's */
	struct sockaddr_storage address;
	bool is_requesting; /* the request waits for the listener's loop */
	struct stream to_server, to_client;
};

struct sim_mr {
	struct link_mr mr;
	struct list node;
	unsigned uses;
	struct list medium_node; /* if it is a part of the export */
	bool is_orphaned;        /* the export has dropped its pages */
	moment orphaned;
	uint8_t *old_bytes; /* what they hold then, unless the peer may write to them */
};

struct sim_pd {
	struct link_pd pd;
	struct list mrs;
	unsigned link_count;
};

/* network.c */

struct packet *packet_create(enum packet_type type, const void *bytes, size_t size);
void packet_own_bytes(struct packet *packet);
void packets_destroy(struct list *packets);
void packet_destroy(struct packet *packet);

/* Takes all of them. */
void stream_send(struct stream *stream, struct list *packets);
void stream_send_one(struct stream *stream, struct packet *packet);
/* The sender is gone: some of what it sent may yet arrive, and perhaps word of its end. */
void stream_abandon(struct stream *stream, bool is_silent);
/* Frees a connection that has no ends and nothing in flight. */
void connection_collect(struct connection *connection);
void network_note_write(void *data, size_t size);

/* link.c */

struct link *sim_link_connect(struct connection *connection, struct loop *main_loop,
			      const struct link_setup *setup);
/* On the listener's loop. */
struct link *sim_link_requested(struct connection *connection, struct loop *main_loop);
/* Takes the packet. */
void sim_link_receive(struct sim_link *sim, struct packet *packet);
void sim_link_break(struct sim_link *sim, int code, const char *why);

/* domain.c */

struct sim_pd *sim_pd_create(void);
void sim_pd_destroy(struct sim_pd *pd, enum ending ending);
/* Drops the pages of the regions that overlap this range of the export. */
void sim_mrs_orphan(uint64_t start, uint64_t end);
/* How far back the oldest region with old bytes is; the present if there is none. */
moment sim_mrs_oldest_moment(void);
bool sim_mrs_overlap(const void *base, uint64_t size);
/* Where that range is, or NULL if it is not granted for that use. */
void *sim_pd_reach(struct sim_pd *pd, uint32_t key, uint64_t address, uint64_t size,
		   enum link_use use);
