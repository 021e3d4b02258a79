#include "client/lib/ctrl_conn.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/quantity.h"

#define STEP_TIMEOUT (4 * SECOND)

/* Name look-up cannot be cancelled, so this may outlive its dialogue. */
struct lookup {
	struct job job;
	struct dialogue *dialogue; /* NULL once that has ended */
	const struct transport *transport;
	struct address address;
	struct resolved resolved;
	int result;
	struct error error;
};

struct echo {
	struct wire_header header;
	uint8_t bytes[WIRE_ECHO_BYTES - sizeof(struct wire_header)];
};

void dialogue_fail(void *context, int code, const struct error *error)
{
	struct dialogue *dialogue = context;

	/* These two codes are a server's verdict, which a link's own errno must not pass for. */
	channel_fail(&dialogue->channel, code == -ESTALE || code == -ESHUTDOWN ? -EIO : code,
		     error);
}

static void enter(struct dialogue *dialogue, enum dialogue_state state, uint64_t timeout)
{
	dialogue->state = state;
	dialogue->step_started = loop_now(dialogue->channel.home);
	timer_start(&dialogue->timer, dialogue->channel.home, timeout);
}

void dialogue_send_name(struct dialogue *dialogue, enum wire_type type, const char *name)
{
	struct wire_name message = {.header = wire_header(type, 0)};

	text_copy(message.name, sizeof(message.name), name);
	channel_send(&dialogue->channel, &message, sizeof(message));
}

static void fill_echo(struct echo *echo)
{
	echo->header = wire_header(WIRE_ECHO, 0);
	for (size_t i = 0; i < sizeof(echo->bytes); i++)
		echo->bytes[i] = (uint8_t)(i % 251);
}

void dialogue_send_echo(struct dialogue *dialogue)
{
	struct echo echo;

	fill_echo(&echo);
	channel_send(&dialogue->channel, &echo, sizeof(echo));
}

int dialogue_check_echo(const void *message, size_t size, struct error *error)
{
	struct echo expected;

	fill_echo(&expected);
	if (size != sizeof(expected) || memcmp(message, &expected, size) != 0)
		return wire_violation(error, "an echo that differs from what was sent");
	return 0;
}

/* The heartbeat counts its own ticks, so a pause of this process is not blamed on the server. */
static int beat(struct dialogue *dialogue, struct error *error)
{
	const struct heartbeat *heartbeat = &dialogue->heartbeat;

	dialogue->silence = dialogue->awaits_pong ? dialogue->silence + heartbeat->interval : 0;
	if (dialogue->silence >= heartbeat->patience)
		return error_set(error, -ETIMEDOUT,
				 "no heartbeat for %s; check the server and the network",
				 duration_text(dialogue->silence).text);
	if (!dialogue->awaits_pong)
		channel_send_number(&dialogue->channel, WIRE_PING, wire_ms_of(heartbeat->lease));
	dialogue->awaits_pong = true;
	timer_start(&dialogue->timer, dialogue->channel.home, heartbeat->interval);
	return 0;
}

static int abandon_lookup(struct dialogue *dialogue, struct error *error);

static void on_timer(struct timer *timer)
{
	struct dialogue *dialogue = container_of(timer, struct dialogue, timer);
	bool is_connecting = dialogue->state == DIALOGUE_CONNECTING;
	struct error error;
	int err;

	if (dialogue->state == DIALOGUE_READY)
		err = beat(dialogue, &error);
	else if (dialogue->state == DIALOGUE_RESOLVING)
		err = abandon_lookup(dialogue, &error);
	else
		err = error_set(
			&error, -ETIMEDOUT,
			"no answer within %s; check that the server runs there, and the network",
			duration_text(is_connecting ? dialogue->connect_timeout : STEP_TIMEOUT)
				.text);
	if (err < 0)
		dialogue_fail(dialogue, err, &error);
}

static void probe(struct dialogue *dialogue)
{
	enter(dialogue, DIALOGUE_PROBING, STEP_TIMEOUT);
	dialogue_send_echo(dialogue);
}

static int on_hello(struct dialogue *dialogue, const struct wire_hello *hello, struct error *error)
{
	const struct keyring *keyring = dialogue->destination->keyring;
	uint32_t version = from_le32(hello->highest_version);

	if (version != WIRE_VERSION)
		return error_set(error, -EACCES,
				 "the client speaks protocol version %d and the server version "
				 "%" PRIu32 "; upgrade the older one",
				 WIRE_VERSION, version);
	if (wire_has_flag(&hello->header, WIRE_HELLO_AUTHENTICATE) != (keyring != NULL))
		return error_set(error, -EACCES,
				 "only one side runs with --no-auth; give both a key, or both "
				 "--no-auth");
	dialogue->has_self_test = wire_has_flag(&hello->header, WIRE_HELLO_SELF_TEST);
	if (keyring == NULL) {
		probe(dialogue);
		return 0;
	}
	enter(dialogue, DIALOGUE_AUTHENTICATING, STEP_TIMEOUT);

	int err = handshake_create(keyring, HANDSHAKE_CLIENT, &dialogue->channel.handshake, error);

	return err < 0 ? err : channel_authenticate(&dialogue->channel, NULL, 0, error);
}

static int on_tls(struct dialogue *dialogue, const void *message, size_t size, struct error *error)
{
	int err = channel_authenticate(&dialogue->channel, message, size, error);

	if (err == 0 && handshake_is_done(dialogue->channel.handshake))
		probe(dialogue);
	return err;
}

static int on_echo(struct dialogue *dialogue, const void *message, size_t size, struct error *error)
{
	int err = dialogue_check_echo(message, size, error);

	if (err == 0) {
		enter(dialogue, DIALOGUE_READY, dialogue->heartbeat.interval);
		dialogue->events->ready(dialogue->context);
	}
	return err;
}

static int on_refusal(const struct dialogue *dialogue, const struct wire_refusal *refusal,
		      struct error *error)
{
	int code = wire_reason_code(from_le32(refusal->reason));

	/* Only a server that has proved itself can end a session or vouch for a sync. */
	if (dialogue->state != DIALOGUE_READY && code != -EACCES)
		code = -EAGAIN;
	return error_set(error, code, "%s", refusal->text);
}

static int on_received(struct channel *channel, enum wire_type type, const void *message,
		       size_t size, struct error *error)
{
	struct dialogue *dialogue = container_of(channel, struct dialogue, channel);

	if (type == WIRE_REFUSAL)
		return on_refusal(dialogue, message, error);
	if (dialogue->state == DIALOGUE_GREETING && type == WIRE_HELLO)
		return on_hello(dialogue, message, error);
	if (dialogue->state == DIALOGUE_AUTHENTICATING && type == WIRE_TLS)
		return on_tls(dialogue, message, size, error);
	if (dialogue->state == DIALOGUE_PROBING && type == WIRE_ECHO)
		return on_echo(dialogue, message, size, error);
	if (dialogue->state != DIALOGUE_READY)
		return wire_violation(error, "a message out of turn");
	if (type == WIRE_PONG)
		dialogue->awaits_pong = false;
	return dialogue->events->received(dialogue->context, type, message, size, error);
}

static void blame_mtu(const struct dialogue *dialogue, int code, struct error *error)
{
	uint32_t mtu = dialogue->channel.link->facts.mtu;
	char ours[48] = "";

	if (mtu > 0)
		text_format(ours, sizeof(ours), " (the link uses %" PRIu32 ")", mtu);
	error_set(
		error, code,
		"small messages get through but a full packet did not; check that the MTU%s is the "
		"same on both hosts and no smaller between them. The link says: %s",
		ours, error->text);
}

static void note_failed_address(struct dialogue *dialogue, const struct error *cause)
{
	struct error *failures = &dialogue->failures;

	text_append(failures->text, sizeof(failures->text), "%sat %s: %s",
		    failures->text[0] != '\0' ? ". And " : "",
		    address_of_socket(LINK_TCP, &dialogue->destination->route.peer).host,
		    cause->text);
}

static void move_on(struct dialogue *dialogue)
{
	dialogue->state = DIALOGUE_MOVING_ON;
	channel_close(&dialogue->channel, &dialogue->replacing);
	if (dialogue->replacing.count == 0)
		loop_defer(dialogue->channel.home, &dialogue->try_next);
}

static void on_failed(struct channel *channel, int code, const struct error *cause)
{
	struct dialogue *dialogue = container_of(channel, struct dialogue, channel);
	bool was_answered =
		code == -EAGAIN || code == -EACCES || code == -EBADMSG || code == -EPROTO;
	struct error error = *cause;

	timer_stop(&dialogue->timer);
	if (dialogue->state == DIALOGUE_PROBING && !was_answered)
		blame_mtu(dialogue, code, &error);
	/* A rejection is the server's own answer. */
	if (dialogue->state == DIALOGUE_CONNECTING && dialogue->resolved.count > 1 &&
	    code != -ECONNABORTED) {
		note_failed_address(dialogue, cause);
		error = dialogue->failures;
		if (dialogue->tried_count < dialogue->resolved.count) {
			move_on(dialogue);
			return;
		}
	}
	/* If the name stops resolving, this is the address to fall back on. */
	if (dialogue->resolved.count > 1 &&
	    dialogue->destination->last_reached.ss_family != AF_UNSPEC)
		dialogue->destination->route.peer = dialogue->destination->last_reached;
	dialogue->events->failed(dialogue->context, code, &error);
}

static void on_connected(void *context)
{
	struct dialogue *dialogue = context;
	bool has_key = dialogue->destination->keyring != NULL;
	struct wire_hello hello = {
		.header = wire_header(WIRE_HELLO, has_key ? WIRE_HELLO_AUTHENTICATE : 0),
		.lowest_version = to_le32(WIRE_VERSION),
		.highest_version = to_le32(WIRE_VERSION),
	};

	if (dialogue->channel.failure != 0)
		return;
	dialogue->destination->last_reached = dialogue->destination->route.peer;
	dialogue->connect_time = loop_now(dialogue->channel.home) - dialogue->step_started + 1;
	enter(dialogue, DIALOGUE_GREETING, STEP_TIMEOUT);
	channel_start(&dialogue->channel);
	channel_send(&dialogue->channel, &hello, sizeof(hello));
}

static int connect_link(struct dialogue *dialogue, struct error *error)
{
	static const struct link_owner owner = {on_connected, dialogue_fail};
	const struct destination *destination = dialogue->destination;
	struct wire_greeting greeting = {.magic = to_le32(WIRE_MAGIC)};
	struct link_setup setup = {
		.shape = wire_control_shape, .owner = &owner, .context = dialogue};

	enter(dialogue, DIALOGUE_CONNECTING, dialogue->connect_timeout);
	return destination->transport->connect(dialogue->channel.home, &destination->route,
					       (const uint8_t *)&greeting, &setup,
					       &dialogue->channel.link, error);
}

static int abandon_lookup(struct dialogue *dialogue, struct error *error)
{
	dialogue->lookup->dialogue = NULL;
	dialogue->lookup = NULL;
	log_limited(LOG_LEVEL_WARNING,
		    "trying the last known address of %s: the name did not resolve within %s; "
		    "check the name servers",
		    dialogue->destination->address.host,
		    duration_text(dialogue->connect_timeout).text);
	return connect_link(dialogue, error);
}

static int connect_next_address(struct dialogue *dialogue, struct error *error)
{
	dialogue->destination->route.peer = dialogue->resolved.sockets[dialogue->tried_count++];
	return connect_link(dialogue, error);
}

static void try_next(struct task *task)
{
	struct dialogue *dialogue = container_of(task, struct dialogue, try_next);
	struct channel *channel = &dialogue->channel;
	struct error error;

	if (dialogue->ending != NULL) {
		wait_group_done(dialogue->ending, channel->home);
		return;
	}
	channel_init(channel, channel->home, channel->events);

	int err = connect_next_address(dialogue, &error);

	if (err < 0)
		dialogue_fail(dialogue, err, &error);
}

/* The address that worked last goes first, so that a dead one does not delay each reconnect. */
static void adopt_addresses(struct dialogue *dialogue, const struct resolved *resolved)
{
	struct sockaddr_storage *sockets = dialogue->resolved.sockets;

	dialogue->resolved = *resolved;
	for (unsigned i = 1; i < resolved->count; i++) {
		if (socket_same_host(&resolved->sockets[i], &dialogue->destination->last_reached)) {
			sockets[i] = sockets[0];
			sockets[0] = resolved->sockets[i];
		}
	}
}

static void use_lookup(struct dialogue *dialogue, struct lookup *lookup)
{
	struct sockaddr_storage *peer = &dialogue->destination->route.peer;
	int err = lookup->result;

	dialogue->lookup = NULL;
	timer_stop(&dialogue->timer);
	if (err == 0) {
		adopt_addresses(dialogue, &lookup->resolved);
		err = connect_next_address(dialogue, &lookup->error);
	} else if (peer->ss_family != AF_UNSPEC) {
		log_limited(LOG_LEVEL_WARNING, "trying the last known address of %s: %s",
			    lookup->address.host, lookup->error.text);
		err = connect_link(dialogue, &lookup->error);
	}
	if (err < 0)
		dialogue_fail(dialogue, err, &lookup->error);
}

static void lookup_work(struct job *job)
{
	struct lookup *lookup = container_of(job, struct lookup, job);

	lookup->result =
		lookup->transport->resolve(&lookup->address, &lookup->resolved, &lookup->error);
}

static void lookup_done(struct job *job)
{
	struct lookup *lookup = container_of(job, struct lookup, job);

	if (lookup->dialogue != NULL && lookup->dialogue->channel.failure == 0)
		use_lookup(lookup->dialogue, lookup);
	else if (lookup->dialogue != NULL)
		lookup->dialogue->lookup = NULL;
	free(lookup);
}

void dialogue_start(struct dialogue *dialogue, struct loop *home, struct destination *destination,
		    uint64_t connect_timeout, const struct dialogue_events *events, void *context)
{
	static const struct channel_events channel_events = {on_received, on_failed};
	struct lookup *lookup = allocate(sizeof(*lookup));

	*dialogue = (struct dialogue){
		.destination = destination,
		.events = events,
		.context = context,
		.lookup = lookup,
		.replacing.task = &dialogue->try_next,
		.try_next.run = try_next,
		.timer.expired = on_timer,
		.connect_timeout = connect_timeout,
		.heartbeat = HEARTBEAT_DEFAULT,
	};
	channel_init(&dialogue->channel, home, &channel_events);
	lookup->job.work = lookup_work;
	lookup->job.done = lookup_done;
	lookup->dialogue = dialogue;
	lookup->transport = destination->transport;
	lookup->address = destination->address;
	loop_offload(home, &lookup->job);
	/* A silent name server takes many seconds to give up on, which I/O should not wait for. */
	if (destination->route.peer.ss_family != AF_UNSPEC)
		enter(dialogue, DIALOGUE_RESOLVING, connect_timeout);
}

void dialogue_end(struct dialogue *dialogue, struct wait_group *group)
{
	if (dialogue->lookup != NULL)
		dialogue->lookup->dialogue = NULL;
	timer_stop(&dialogue->timer);
	if (dialogue->state == DIALOGUE_MOVING_ON) {
		dialogue->ending = group;
		wait_group_add(group);
	} else {
		channel_close(&dialogue->channel, group);
	}
}
