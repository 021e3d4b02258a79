/* A control link as both sides use it, on the main loop: checked, queued and encrypted messages. */
#pragma once

#include "common/auth/handshake.h"
#include "common/wire/wire.h"

struct ctrl_msgs;

struct ctrl_msg_events {
	/* The message is as long as its type needs. An error fails the channel. */
	int (*received)(struct ctrl_msgs *msgs, enum wire_type type, const void *message,
			size_t size, struct error *error);
	/* Once, last, and from a task of its own, so it may close the channel. */
	void (*failed)(struct ctrl_msgs *msgs, int code, const struct error *error);
};

struct ctrl_msgs {
	struct loop *main_loop;
	const struct ctrl_msg_events *events;
	struct link *link; /* the owner sets it; the channel destroys it */
	bool is_running;
	struct handshake *handshake;
	struct cipher *cipher;
	struct list outbox;
	unsigned outbox_count;
	struct task send_task;
	struct task report_task;
	/* For whoever makes transfers on the link. */
	struct task *progress; /* deferred when it has room, or has completed one */
	unsigned transferred_count;
	int failure; /* 0 while it works */
	struct error error;
};

void ctrl_msg_init(struct ctrl_msgs *msgs, struct loop *main_loop,
		   const struct ctrl_msg_events *events);
void ctrl_msg_start(struct ctrl_msgs *msgs);
/* Nothing is sent or reported after this. Neither is for use within received(). */
void ctrl_msg_stop(struct ctrl_msgs *msgs);
/* Stops it too, and destroys the link as link_destroy() does. */
void ctrl_msg_close(struct ctrl_msgs *msgs, struct wait_group *group);

/* The first failure is the one reported. Nothing is sent or delivered after it. */
void ctrl_msg_fail(struct ctrl_msgs *msgs, int code, const struct error *error);

void ctrl_msg_send(struct ctrl_msgs *msgs, const void *message, size_t size);
/* Sends now, what would otherwise go at the end of the turn. */
void ctrl_msg_flush(struct ctrl_msgs *msgs);
void ctrl_msg_send_number(struct ctrl_msgs *msgs, enum wire_type type, uint64_t value);

/*
 * Passes the peer's TLS message (NULL, to begin as a client) to channel->handshake, and sends the
 * answer. Once the handshake is done, all further messages are encrypted.
 */
int ctrl_msg_authenticate(struct ctrl_msgs *msgs, const void *message, size_t size,
			  struct error *error);

/* Wraps an I/O queue's link in encryption, with keys from this channel's handshake. */
int ctrl_msg_encrypt_io_queue(struct ctrl_msgs *msgs, unsigned io_queue_index, struct link **link,
			      void *inbound, size_t inbound_size, struct error *error);
