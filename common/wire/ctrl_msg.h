/* A control link as both sides use it, on the home loop: checked, queued and sealed messages. */
#pragma once

#include "common/auth/handshake.h"
#include "common/wire/wire.h"

struct channel;

struct channel_events {
	/* The message is as long as its type needs. An error fails the channel. */
	int (*received)(struct channel *channel, enum wire_type type, const void *message,
			size_t size, struct error *error);
	/* Once, last, and from a task of its own, so it may close the channel. */
	void (*failed)(struct channel *channel, int code, const struct error *error);
};

struct channel {
	struct loop *home;
	const struct channel_events *events;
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

void channel_init(struct channel *channel, struct loop *home, const struct channel_events *events);
void channel_start(struct channel *channel);
/* Nothing is sent or reported after this. Neither is for use within received(). */
void channel_stop(struct channel *channel);
/* Stops it too, and destroys the link as link_destroy() does. */
void channel_close(struct channel *channel, struct wait_group *group);

/* The first failure is the one reported. Nothing is sent or delivered after it. */
void channel_fail(struct channel *channel, int code, const struct error *error);

void channel_send(struct channel *channel, const void *message, size_t size);
/* Sends now, what would otherwise go at the end of the turn. */
void channel_flush(struct channel *channel);
void channel_send_number(struct channel *channel, enum wire_type type, uint64_t value);

/*
 * Passes the peer's TLS message (NULL, to begin as a client) to channel->handshake, and sends the
 * answer. Once the handshake is done, all further messages are sealed.
 */
int channel_authenticate(struct channel *channel, const void *message, size_t size,
			 struct error *error);

/* Wraps a lane's link in encryption, with keys from this channel's handshake. */
int channel_seal_lane(struct channel *channel, unsigned lane_index, struct link **link,
		      void *inbound, size_t inbound_size, struct error *error);
