/*
 * The inside of a TCP link. connect.c exchanges the request and the answer on the main loop. From
 * then on only the user's loop watches the socket, in link.c.
 */
#pragma once

#include <pthread.h>
#include <sys/uio.h>

#include "common/link/link.h"
#include "common/link/tcp/frame.h"

/* The regions that the peers of some TCP links may reach. */

enum {
	TCP_MRS_MAX = 8192
};

struct tcp_mr {
	struct link_mr mr;
	unsigned uses;  /* 0 while the slot is free */
	bool may_fault; /* perhaps a mapped file, so only system calls may touch it */
};

struct tcp_pd {
	struct link_pd pd;
	/*
	 * A peer can name any region on any link of the domain. Links share this lock while they
	 * touch memory for it, so that once a region is removed nothing reaches it, as with a card.
	 */
	pthread_rwlock_t lock;
	struct tcp_mr mrs[TCP_MRS_MAX];
};

/* Never held across a user's callback. */
void tcp_pd_hold(struct link_pd *pd);
void tcp_pd_release(struct link_pd *pd);

/* A write or read of ours. */
struct tcp_transfer {
	void *data;
	uint32_t length;
	bool is_read;
	bool is_sent;
	bool may_fault;
	bool notify;
};

/* A ring, with counters that only grow: retired <= completed <= queued. */
struct tcp_transfers {
	struct tcp_transfer ring[TCP_READS_MAX];
	uint64_t retired, completed, queued;
	unsigned limit;
};

/* A frame that the socket has not yet taken in full. */
struct tcp_outgoing {
	struct tcp_header header;
	enum tcp_frame_type type;
	void *payload;
	uint32_t payload_bytes;
	uint32_t mr_key; /* of the region that holds the payload, if one does */
	bool may_fault;
	struct tcp_transfer *transfer; /* of a write or read */
};

struct tcp_sender {
	struct tcp_outgoing *ring;
	unsigned capacity, first, count;
	size_t first_sent_bytes;
	unsigned response_count;
	bool is_blocked; /* until the socket reports room */

	uint8_t *messages;
	size_t message_stride;
	unsigned message_limit, message_count;
	uint64_t sent_message_count;
};

struct tcp_receiver {
	/*
	 * Takes headers, and whatever one read brings along with them. It maps inbox_fd, so that
	 * pread() can do the copying into a region that may fault.
	 */
	uint8_t *inbox;
	int inbox_fd;
	size_t start, end;
	bool expects_bulk; /* the latest payloads were large */

	struct tcp_frame frame;
	uint8_t *destination;
	uint32_t missing_bytes; /* of the frame's payload; 0 between frames */
	bool may_fault;
	void *message;

	bool may_have_input;
	bool is_closing; /* the socket has reported the end, which lies behind the input */
	bool has_ended;
};

struct tcp_link {
	struct link link;
	int fd;
	struct watch watch;
	bool owns_pd;

	/* While connecting. */
	const struct link_owner *owner;
	void *owner_context;
	struct tcp_request request;
	bool has_requested;
	struct tcp_answer answer;
	size_t answer_bytes;

	struct loop *main_loop; /* a connector's */
	struct timer patience;

	struct loop *loop; /* NULL unless running */
	const struct link_user *user;
	void *user_context;
	struct task run_task;
	uint64_t last_deferral_time;
	bool may_be_awaited; /* room or buffers ran short, so writable() is due */
	uint64_t reported_freed_count;
	int failure;
	struct error error;

	struct tcp_transfers transfers;
	struct tcp_sender sender;
	struct tcp_receiver receiver;
};

static inline struct tcp_link *tcp_link_of(struct link *link)
{
	return container_of(link, struct tcp_link, link);
}

/* link.c */

/* Takes over a non-blocking stream socket. */
struct tcp_link *tcp_link_create(int fd, const struct sockaddr_storage *peer);
/* Gives it buffers and a domain. */
int tcp_link_equip(struct tcp_link *tcp, const struct link_setup *setup, struct error *error);

/* Sockets. */

enum {
	TCP_SILENCE_LIMIT_MS = 10000
};

/* Returns the descriptor. */
int tcp_socket_open(sa_family_t family, struct error *error);
void tcp_socket_set(int fd, int level, int option, int value);
/* The sentence for a failed call on a connection. */
int tcp_socket_explain(int code, struct error *error);
/* Adds to the *filled of `size` bytes. Gives 0 once all are there, and -EAGAIN until then. */
int tcp_socket_fill(int fd, void *bytes, size_t size, size_t *filled);
/* Whether the first bytes from a peer could still be ours. */
bool tcp_magic_matches(const char *bytes, size_t size);
/* Without a reason, it accepts. */
int tcp_socket_answer(int fd, const char *reason);

/*
 * The parser, which knows no socket. With the domain held, ask where the next bytes go, put up to
 * that many there, and say how many. A failure ends the input.
 */
int tcp_parser_space(struct tcp_link *tcp, struct iovec space[2]);
int tcp_parser_advance(struct tcp_link *tcp, size_t size);
