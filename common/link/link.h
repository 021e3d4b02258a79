/*
 * The link interface: one reliable, ordered connection with registered memory.
 *
 * A link has two sides. Its *owner*, on the main loop, connects or accepts it and destroys it.
 * Its *user*, on any one loop, starts it, moves data and stops it. No callback runs from within
 * one of these calls, and none of them waits for the network or for a card, unless it says that it
 * blocks. After a failure, sending is harmless and does nothing.
 */
#pragma once

#include "common/base/pages.h"
#include "common/link/address.h"
#include "common/loop/loop.h"

enum {
	LINK_PRIVATE_DATA_BYTES = 32, /* what a connection request carries */
	LINK_REJECTION_BYTES = 128,
	LINK_MESSAGE_OVERHEAD = 16, /* the link's own header, at most */
	LINK_SPARE_RECEIVES = 2,    /* for returning credits */
	LINK_ROOM_MIN = 4,
	/* Of an RDMA send queue. Far more than are in flight, so that few need a completion. */
	LINK_MESSAGE_SLOTS = 64,
};

struct link;
struct link_listener;
/* A trust boundary: the peer of a link reaches the regions of that link's domain, and no others. */
struct link_pd;

/* Both ends must use the same message_bytes and message_count. */
struct queue_params {
	uint32_t message_bytes;  /* a buffer's size, with LINK_MESSAGE_OVERHEAD */
	uint32_t message_count;  /* messages in flight each way; even, at least 2 */
	uint32_t transfer_count; /* wished for; a card may grant fewer */
};

/* What a link of this shape takes for its messages, at most. */
static inline uint64_t queue_params_buffer_bytes(const struct queue_params *queue_params)
{
	uint64_t buffer_count = 2 * (queue_params->message_count + LINK_SPARE_RECEIVES);

	return round_up(buffer_count * queue_params->message_bytes, 4096);
}

/* What a card's driver may pin for its queues: as ConnectX does, which takes the most. */
static inline uint64_t queue_params_driver_bytes(const struct queue_params *queue_params)
{
	const uint64_t send_entry_bytes = 256, completion_bytes = 64, other_bytes = 8 * KIB;
	uint64_t depth = 1;

	while (depth < LINK_MESSAGE_SLOTS + queue_params->transfer_count +
			       queue_params->message_count + LINK_SPARE_RECEIVES)
		depth *= 2;
	return depth * (send_entry_bytes + completion_bytes) + other_bytes;
}

static inline uint64_t queue_params_pinned_bytes(const struct queue_params *queue_params)
{
	return queue_params_buffer_bytes(queue_params) + queue_params_driver_bytes(queue_params);
}

/* What a region is for. Access flags follow from this alone. */
enum link_use {
	LINK_USE_SOURCE = BIT(0),      /* we write to the peer from it */
	LINK_USE_DESTINATION = BIT(1), /* we read from the peer into it */
	LINK_USE_PEER_READS = BIT(2),  /* only in such a region do writes land in order */
	LINK_USE_PEER_WRITES = BIT(3),
};

/* The peer reaches a region by its key and an address. */
struct link_mr {
	void *base; /* page-aligned */
	uint64_t size;
	uint32_t key;
	uint64_t address; /* of its first byte: the true one, since some cards allow no other */
};

static inline uint64_t link_address_of(const struct link_mr *mr, const void *data)
{
	return mr->address + ((uintptr_t)data - (uintptr_t)mr->base);
}

struct link_transfer {
	const struct link_mr *mr; /* ours, holding `data` */
	void *data;
	uint32_t length; /* not 0 */
	uint32_t peer_key;
	uint64_t peer_address;
	bool notify; /* call transferred() when it has completed */
};

struct link_owner {
	/* For a link from connect(), or whose link_accept() gave -EINPROGRESS. */
	void (*connected)(void *context);
	/* At most once: the connection could not be made, or the peer or device has ended it. */
	void (*failed)(void *context, int code, const struct error *error);
};

struct link_user {
	/*
	 * The message is 8-byte aligned, out of the peer's reach, and the user's to read or change
	 * until it returns. The peer's earlier writes are in place.
	 */
	void (*received)(void *context, void *message, size_t size);
	/* Once for each transfer with `notify`, in order. All earlier transfers have completed too.
	 */
	void (*transferred)(void *context);
	/* Room or a message buffer may have come free. */
	void (*writable)(void *context);
	/* At most once, and last. The owner may or may not hear of the same failure. */
	void (*broken)(void *context, int code, const struct error *error);
	/*
	 * Only for an encrypted link with no inbound region: where a write of the peer's is to
	 * land, or NULL if it may not.
	 */
	void *(*locate)(void *context, uint64_t address, uint32_t length);
};

struct link_setup {
	struct queue_params queue_params;
	/* NULL makes a new domain, which is this link's: destroy its other links and regions first.
	 */
	struct link_pd *pd;
	const struct link_owner *owner;
	void *context;
};

struct link_route {
	struct sockaddr_storage peer;
	struct sockaddr_storage source; /* AF_UNSPEC for any */
	int tos;                        /* -1 for the default */
};

/* Valid once the link is connected or requested. */
struct link_info {
	enum link_kind kind;
	struct sockaddr_storage peer;
	char device[64]; /* empty for TCP */
	uint32_t mtu;    /* 0 if unknown */
	bool is_iwarp;
	/* A read of more than one packet is known to be whole only once a later one has completed.
	 */
	bool has_unsure_reads;
};

/* The answers to a connection request. A link that wraps an accepted one has no use for them. */
struct link_request_ops {
	int (*accept)(struct link *link, const struct link_setup *setup, struct error *error);
	void (*reject)(struct link *link, const char *reason);
};

struct link_ops {
	void (*disconnect)(struct link *link);
	void (*destroy)(struct link *link, struct wait_group *group);
	void (*start)(struct link *link, struct loop *loop, const struct link_user *user,
		      void *context);
	void (*stop)(struct link *link);
	unsigned (*room)(struct link *link);
	void *(*open_message)(struct link *link);
	void (*send_message)(struct link *link, size_t size);
	void (*write)(struct link *link, const struct link_transfer *transfer);
	void (*read)(struct link *link, const struct link_transfer *transfer);
	void (*flush)(struct link *link);
	bool (*drain)(struct link *link); /* NULL if the link never reads a write's data twice */
};

struct link {
	const struct link_ops *ops;
	const struct link_request_ops *request_ops;
	struct link_pd *pd;      /* once connected or accepted */
	size_t message_capacity; /* likewise */
	struct link_info info;
	/* While it connects: how long this host may hold the request back. Add it to a deadline. */
	uint64_t connect_delay;
};

struct link_pd {
	/* Both may block, and may be called from a thread of the blocking pool. */
	int (*reg_mr)(struct link_pd *pd, void *base, uint64_t size, unsigned uses,
		      struct link_mr **mr, struct error *error);
	/* Only once link_drain() follows the region's last transfer, or its link has stopped. */
	void (*dereg_mr)(struct link_pd *pd, struct link_mr *mr);
};

/* The callee owns the link: it accepts or rejects it before returning, and destroys it. */
typedef void link_request_fn(void *context, struct link *link,
			     const uint8_t private_data[LINK_PRIVATE_DATA_BYTES]);

/* Listens again by itself after a device or an address has gone and come back. */
struct link_listener {
	/* Requests may come for as long as the group counts it. */
	void (*destroy)(struct link_listener *listener, struct wait_group *group);
	struct sockaddr_storage bound;     /* with the real port */
	struct sockaddr_storage reachable; /* for RDMA's wildcard, an address that has a device */
	bool takes_tcp_port;               /* for RDMA: it may be on iWARP */
};

/* A kind of link. Called on the main loop. */
struct transport {
	bool pins_memory; /* regions and message buffers count against the memlock limit */
	/* Blocks, so call it from a job. An empty host gives the wildcard address. */
	int (*resolve)(const struct address *address, struct resolved *resolved,
		       struct error *error);
	/* The caller sets the deadline: an unanswered attempt may take minutes to fail. */
	int (*connect)(struct loop *main_loop, const struct link_route *route,
		       const uint8_t private_data[LINK_PRIVATE_DATA_BYTES],
		       const struct link_setup *setup, struct link **link, struct error *error);
	/*
	 * From outside the main loop, which it may turn while it waits. -EADDRNOTAVAIL and -ENODEV
	 * mean that the address or device may yet appear.
	 */
	int (*listen)(struct loop *main_loop, const struct sockaddr_storage *socket,
		      link_request_fn *requested, void *context, struct link_listener **listener,
		      struct error *error);
	/* Blocks. Whether any device could register this memory now; -E2BIG if it is too large. */
	int (*try_mr)(void *base, uint64_t size, unsigned uses, struct error *error);
};

extern const struct transport rdma_transport, tcp_transport;

static inline const struct transport *transport_of(enum link_kind kind)
{
	return kind == LINK_TCP ? &tcp_transport : &rdma_transport;
}

/* The owner's side. */

/* -EINPROGRESS means that connected() or failed() will follow. A failure tells the peer why. */
static inline int link_accept(struct link *link, const struct link_setup *setup,
			      struct error *error)
{
	return link->request_ops->accept(link, setup, error);
}

/* The peer's owner gets -ECONNABORTED and the first LINK_REJECTION_BYTES of the reason. */
static inline void link_reject(struct link *link, const char *reason)
{
	link->request_ops->reject(link, reason);
}

/*
 * For an accepted link. Stops the peer's access now, whatever the user is doing, who may then hear
 * that the link has broken. The owner hears no more. Harmless to repeat, and on NULL.
 */
static inline void link_disconnect(struct link *link)
{
	if (link != NULL)
		link->ops->disconnect(link);
}

/*
 * For a link that is not running; allowed within the owner's callbacks. Harmless on NULL. Once the
 * group no longer counts it, neither the peer nor the card can touch our memory through it.
 *
 * An iWARP connect cannot be cancelled, and is not waited for. That link has carried nothing, and
 * reaches no region that has been removed.
 */
static inline void link_destroy(struct link *link, struct wait_group *group)
{
	if (link != NULL)
		link->ops->destroy(link, group);
}

/* The user's side. */

/* Once, after connected() or link_accept(). What arrived earlier is delivered. */
static inline void link_start(struct link *link, struct loop *loop, const struct link_user *user,
			      void *context)
{
	link->ops->start(link, loop, user, context);
}

/* No user callback follows. Not allowed within one: defer it. */
static inline void link_stop(struct link *link)
{
	link->ops->stop(link);
}

/*
 * How many transfers may be queued now; messages take none of this room. An idle link has at least
 * LINK_ROOM_MIN, and one with less calls writable() when it has more.
 */
static inline unsigned link_room(struct link *link)
{
	return link->ops->room(link);
}

/*
 * The 8-byte aligned buffer of the next message, message_capacity long; the same one until it is
 * sent. NULL means wait for writable().
 */
static inline void *link_open_message(struct link *link)
{
	return link->ops->open_message(link);
}

/* Queues the open message (size not 0), behind all transfers queued so far. */
static inline void link_send_message(struct link *link, size_t size)
{
	link->ops->send_message(link, size);
}

/*
 * Completion of a write proves only that `data` is free. The peer's answer to a later message frees
 * it too, but not its region: see link_drain(). A later read on the same link proves, by its
 * completion, that the write is in place.
 */
static inline void link_write(struct link *link, const struct link_transfer *transfer)
{
	link->ops->write(link, transfer);
}

static inline void link_read(struct link *link, const struct link_transfer *transfer)
{
	link->ops->read(link, transfer);
}

/* Sends all that is queued, in one batch. */
static inline void link_flush(struct link *link)
{
	link->ops->flush(link);
}

/*
 * Whether the writes that were queued at the first such call have let go of their regions. After a
 * lost acknowledgement a card reads a write's data again, though the peer has answered. False
 * means ask again after writable(), until it is true.
 */
static inline bool link_drain(struct link *link)
{
	return link->ops->drain == NULL || link->ops->drain(link);
}
