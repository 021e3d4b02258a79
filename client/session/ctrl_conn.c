#include "client/session/ctrl_conn.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/quantity.h"

#define STEP_TIMEOUT (4 * SECOND)

/* Name look-up cannot be cancelled, so this may outlive its control connection. */
struct lookup {
	struct job job;
	struct ctrl_conn *ctrl; /* NULL once that has ended */
	const struct transport *transport;
	struct address address;
	struct resolved resolved;
	struct keyring *old_keyring, *new_keyring; /* NULL unless the key is read again */
	int result;
	struct error error;
};

struct echo {
	struct wire_header header;
	uint8_t bytes[WIRE_ECHO_BYTES - sizeof(struct wire_header)];
};

void ctrl_conn_fail(void *context, int code, const struct error *error)
{
	struct ctrl_conn *ctrl = context;

	ctrl_msg_fail(&ctrl->msgs, code, error);
}

static const unsigned may_follow[] = {
	[CTRL_CONN_NEW] = BIT(CTRL_CONN_RESOLVING),
	[CTRL_CONN_RESOLVING] = BIT(CTRL_CONN_CONNECTING),
	[CTRL_CONN_CONNECTING] = BIT(CTRL_CONN_MOVING_ON) | BIT(CTRL_CONN_HELLO),
	[CTRL_CONN_MOVING_ON] = BIT(CTRL_CONN_CONNECTING),
	[CTRL_CONN_HELLO] = BIT(CTRL_CONN_AUTHENTICATING) | BIT(CTRL_CONN_PROBING),
	[CTRL_CONN_AUTHENTICATING] = BIT(CTRL_CONN_PROBING),
	[CTRL_CONN_PROBING] = BIT(CTRL_CONN_READY),
	[CTRL_CONN_READY] = 0,
};

static void enter(struct ctrl_conn *ctrl, enum ctrl_conn_state state, uint64_t timeout)
{
	assert(may_follow[ctrl->state] & BIT(state));
	ctrl->state = state;
	ctrl->step_started = loop_now(ctrl->msgs.main_loop);
	timer_stop(&ctrl->timer);
	if (timeout != FOREVER)
		timer_start(&ctrl->timer, ctrl->msgs.main_loop, timeout);
}

void ctrl_conn_send_name(struct ctrl_conn *ctrl, enum wire_type type, const char *name)
{
	struct wire_name message = {.header = wire_header(type, 0)};

	text_copy(message.name, sizeof(message.name), name);
	ctrl_msg_send(&ctrl->msgs, &message, sizeof(message));
}

static void fill_echo(struct echo *echo)
{
	echo->header = wire_header(WIRE_ECHO, 0);
	for (size_t i = 0; i < sizeof(echo->bytes); i++)
		echo->bytes[i] = (uint8_t)(i % 251);
}

void ctrl_conn_send_echo(struct ctrl_conn *ctrl)
{
	struct echo echo;

	fill_echo(&echo);
	ctrl_msg_send(&ctrl->msgs, &echo, sizeof(echo));
}

int ctrl_conn_check_echo(const void *message, size_t size, struct error *error)
{
	struct echo expected;

	fill_echo(&expected);
	if (size != sizeof(expected) || memcmp(message, &expected, size) != 0)
		return wire_violation(error, "an echo that differs from what was sent");
	return 0;
}

void ctrl_conn_ping(struct ctrl_conn *ctrl, uint32_t flags)
{
	struct wire_number ping = {wire_header(WIRE_PING, flags),
				   to_le64(wire_ms_of(ctrl->heartbeat.lease))};

	ctrl->unanswered_pings++;
	ctrl_msg_send(&ctrl->msgs, &ping, sizeof(ping));
}

/* The heartbeat counts its own ticks, so a pause of this process is not blamed on the server. */
static int beat(struct ctrl_conn *ctrl, struct error *error)
{
	const struct heartbeat *heartbeat = &ctrl->heartbeat;

	ctrl->silence = ctrl->unanswered_pings > 0 ? ctrl->silence + heartbeat->interval : 0;
	if (ctrl->silence >= heartbeat->timeout)
		return error_set_reason(error, REASON_NO_HEARTBEAT,
					"no heartbeat for %s; check the server and the network",
					duration_text(ctrl->silence).text);
	if (ctrl->unanswered_pings == 0)
		ctrl_conn_ping(ctrl, 0);
	timer_start(&ctrl->timer, ctrl->msgs.main_loop, heartbeat->interval);
	return 0;
}

static int abandon_lookup(struct ctrl_conn *ctrl, struct error *error);

static void on_timer(struct timer *timer)
{
	struct ctrl_conn *ctrl = container_of(timer, struct ctrl_conn, timer);
	bool is_connecting = ctrl->state == CTRL_CONN_CONNECTING;
	struct error error;
	uint64_t delay =
		is_connecting && ctrl->msgs.link != NULL ? ctrl->msgs.link->connect_delay : 0;
	int err;

	if (delay > 0 && !ctrl->has_awaited_delay) {
		ctrl->has_awaited_delay = true;
		timer_start(timer, ctrl->msgs.main_loop, delay);
		return;
	}
	if (ctrl->state == CTRL_CONN_READY)
		err = beat(ctrl, &error);
	else if (ctrl->state == CTRL_CONN_RESOLVING)
		err = abandon_lookup(ctrl, &error);
	else
		err = error_set_reason(
			&error, REASON_NO_ANSWER,
			"no answer within %s; check that the server runs there, and the network",
			duration_text(is_connecting ? ctrl->connect_timeout + delay : STEP_TIMEOUT)
				.text);
	if (err < 0)
		ctrl_conn_fail(ctrl, err, &error);
}

static void probe(struct ctrl_conn *ctrl)
{
	enter(ctrl, CTRL_CONN_PROBING, STEP_TIMEOUT);
	ctrl_conn_send_echo(ctrl);
}

static int on_hello(struct ctrl_conn *ctrl, const struct wire_hello *hello, struct error *error)
{
	const struct keyring *keyring = ctrl->destination->keyring;
	uint32_t version = from_le32(hello->highest_version);

	if (version != WIRE_VERSION)
		return error_set_reason(
			error, REASON_VERSION_MISMATCH,
			"the client speaks protocol version %d and the server version "
			"%" PRIu32 "; upgrade the older one",
			WIRE_VERSION, version);
	if (wire_has_flag(&hello->header, WIRE_HELLO_AUTHENTICATE) != (keyring != NULL))
		return error_set_reason(
			error, REASON_AUTH_MISMATCH,
			"only one side runs with --no-auth; give both a key, or both "
			"--no-auth");
	if (!wire_has_flag(&hello->header, WIRE_HELLO_SELF_TEST))
		return error_set_reason(error, REASON_SERVER_TOO_OLD,
					"the server is release 0.1.0, which this client does not "
					"work with; upgrade the server");
	if (keyring == NULL) {
		probe(ctrl);
		return 0;
	}
	enter(ctrl, CTRL_CONN_AUTHENTICATING, STEP_TIMEOUT);

	int err = handshake_create(keyring, HANDSHAKE_CLIENT, &ctrl->msgs.handshake, error);

	return err < 0 ? err : ctrl_msg_authenticate(&ctrl->msgs, NULL, 0, error);
}

static int on_tls(struct ctrl_conn *ctrl, const void *message, size_t size, struct error *error)
{
	int err = ctrl_msg_authenticate(&ctrl->msgs, message, size, error);

	if (err == 0 && handshake_is_done(ctrl->msgs.handshake))
		probe(ctrl);
	return err;
}

static int on_echo(struct ctrl_conn *ctrl, const void *message, size_t size, struct error *error)
{
	int err = ctrl_conn_check_echo(message, size, error);

	if (err == 0) {
		enter(ctrl, CTRL_CONN_READY, ctrl->heartbeat.interval);
		ctrl->events->ready(ctrl->context);
	}
	return err;
}

static int on_refusal(const struct ctrl_conn *ctrl, const struct wire_refusal *refusal,
		      struct error *error)
{
	enum error_class class = wire_reason_class(from_le32(refusal->reason));

	/* Only a server that has proved itself can end a session or vouch for a sync. */
	if (ctrl->state != CTRL_CONN_READY && class != ERROR_DENIED)
		class = ERROR_RETRY;
	error_set(error, error_class_errno(class), "%s", refusal->text);
	error->class = class;
	return error_class_errno(class);
}

static int on_received(struct ctrl_msgs *msgs, enum wire_type type, const void *message,
		       size_t size, struct error *error)
{
	struct ctrl_conn *ctrl = container_of(msgs, struct ctrl_conn, msgs);

	if (type == WIRE_REFUSAL)
		return on_refusal(ctrl, message, error);
	if (ctrl->state == CTRL_CONN_HELLO && type == WIRE_HELLO)
		return on_hello(ctrl, message, error);
	if (ctrl->state == CTRL_CONN_AUTHENTICATING && type == WIRE_TLS)
		return on_tls(ctrl, message, size, error);
	if (ctrl->state == CTRL_CONN_PROBING && type == WIRE_ECHO)
		return on_echo(ctrl, message, size, error);
	if (ctrl->state != CTRL_CONN_READY)
		return wire_violation(error, "a message out of turn");
	if (type == WIRE_PONG && ctrl->unanswered_pings > 0)
		ctrl->unanswered_pings--;
	return ctrl->events->received(ctrl->context, type, message, size, error);
}

static void blame_mtu(const struct ctrl_conn *ctrl, int code, struct error *error)
{
	uint32_t mtu = ctrl->msgs.link->info.mtu;
	char ours[48] = "";

	if (mtu > 0)
		text_format(ours, sizeof(ours), " (the link uses %" PRIu32 ")", mtu);
	error_set(
		error, code,
		"small messages get through but a full packet did not; check that the MTU%s is the "
		"same on both hosts and no smaller between them. The link says: %s",
		ours, error->text);
}

static void note_failed_address(struct ctrl_conn *ctrl, const struct error *cause)
{
	struct error *failures = &ctrl->failures;

	text_append(failures->text, sizeof(failures->text), "%sat %s: %s",
		    failures->text[0] != '\0' ? ". And " : "",
		    address_of_socket(LINK_TCP, &ctrl->destination->route.peer).host, cause->text);
}

static void move_on(struct ctrl_conn *ctrl)
{
	enter(ctrl, CTRL_CONN_MOVING_ON, FOREVER);
	ctrl_msg_close(&ctrl->msgs, &ctrl->replacing);
	if (ctrl->replacing.count == 0)
		loop_defer(ctrl->msgs.main_loop, &ctrl->try_next);
}

static void on_failed(struct ctrl_msgs *msgs, int code, const struct error *cause)
{
	struct ctrl_conn *ctrl = container_of(msgs, struct ctrl_conn, msgs);
	bool was_answered =
		code == -EAGAIN || code == -EACCES || code == -EBADMSG || code == -EPROTO;
	struct error error = *cause;

	timer_stop(&ctrl->timer);
	if (ctrl->state == CTRL_CONN_PROBING && !was_answered)
		blame_mtu(ctrl, code, &error);
	/* The server itself has rejected us, so its other addresses would do the same. */
	if (ctrl->state == CTRL_CONN_CONNECTING && ctrl->resolved.count > 1 &&
	    code != -ECONNABORTED) {
		note_failed_address(ctrl, cause);
		error = ctrl->failures;
		if (ctrl->tried_count < ctrl->resolved.count) {
			move_on(ctrl);
			return;
		}
	}
	/* If the name stops resolving, this is the address to fall back on. */
	if (ctrl->resolved.count > 1 && ctrl->destination->last_reached.ss_family != AF_UNSPEC)
		ctrl->destination->route.peer = ctrl->destination->last_reached;
	ctrl->events->failed(ctrl->context, code, &error);
}

static void on_connected(void *context)
{
	struct ctrl_conn *ctrl = context;
	bool has_key = ctrl->destination->keyring != NULL;
	struct wire_hello hello = {
		.header = wire_header(WIRE_HELLO, has_key ? WIRE_HELLO_AUTHENTICATE : 0),
		.lowest_version = to_le32(WIRE_VERSION),
		.highest_version = to_le32(WIRE_VERSION),
	};

	if (ctrl->msgs.failure != 0)
		return;
	ctrl->destination->last_reached = ctrl->destination->route.peer;
	ctrl->connect_time = loop_now(ctrl->msgs.main_loop) - ctrl->step_started + 1;
	enter(ctrl, CTRL_CONN_HELLO, STEP_TIMEOUT);
	ctrl_msg_start(&ctrl->msgs);
	ctrl_msg_send(&ctrl->msgs, &hello, sizeof(hello));
}

static int connect_link(struct ctrl_conn *ctrl, struct error *error)
{
	static const struct link_owner owner = {on_connected, ctrl_conn_fail};
	const struct destination *destination = ctrl->destination;
	struct wire_private_data private_data = {.magic = to_le32(WIRE_MAGIC)};
	struct link_setup setup = {
		.queue_params = wire_control_params, .owner = &owner, .context = ctrl};

	enter(ctrl, CTRL_CONN_CONNECTING, ctrl->connect_timeout);
	ctrl->has_awaited_delay = false;
	return destination->transport->connect(ctrl->msgs.main_loop, &destination->route,
					       (const uint8_t *)&private_data, &setup,
					       &ctrl->msgs.link, error);
}

static int abandon_lookup(struct ctrl_conn *ctrl, struct error *error)
{
	ctrl->lookup->ctrl = NULL;
	ctrl->lookup = NULL;
	log_limited(LOG_LEVEL_WARNING,
		    "trying the last known address of %s: the name did not resolve within %s; "
		    "check the name servers",
		    ctrl->destination->address.host, duration_text(ctrl->connect_timeout).text);
	return connect_link(ctrl, error);
}

static int connect_next_address(struct ctrl_conn *ctrl, struct error *error)
{
	ctrl->destination->route.peer = ctrl->resolved.sockets[ctrl->tried_count++];
	return connect_link(ctrl, error);
}

static void try_next(struct task *task)
{
	struct ctrl_conn *ctrl = container_of(task, struct ctrl_conn, try_next);
	struct ctrl_msgs *msgs = &ctrl->msgs;
	struct error error;

	if (ctrl->ending != NULL) {
		wait_group_done(ctrl->ending, msgs->main_loop);
		return;
	}
	ctrl_msg_init(msgs, msgs->main_loop, msgs->events);

	int err = connect_next_address(ctrl, &error);

	if (err < 0)
		ctrl_conn_fail(ctrl, err, &error);
}

/* The address that worked last goes first, so that a dead one does not delay each reconnect. */
static void adopt_addresses(struct ctrl_conn *ctrl, const struct resolved *resolved)
{
	struct sockaddr_storage *sockets = ctrl->resolved.sockets;

	ctrl->resolved = *resolved;
	for (unsigned i = 1; i < resolved->count; i++) {
		if (socket_same_host(&resolved->sockets[i], &ctrl->destination->last_reached)) {
			sockets[i] = sockets[0];
			sockets[0] = resolved->sockets[i];
		}
	}
}

static void adopt_key(struct destination *destination, struct keyring *keyring)
{
	const struct key *old = keyring_key(destination->keyring, 0),
			 *new = keyring_key(keyring, 0);

	if (strcmp(old->identity, new->identity) == 0 &&
	    strcmp(old->fingerprint, new->fingerprint) == 0)
		return;
	log_info("%s has changed, and now gives the key %s of '%s'", keyring_path(keyring),
		 new->fingerprint, new->identity);
	keyring_destroy(destination->reloaded);
	destination->keyring = destination->reloaded = keyring_share(keyring);
}

static void use_lookup(struct ctrl_conn *ctrl, struct lookup *lookup)
{
	struct sockaddr_storage *peer = &ctrl->destination->route.peer;
	int err = lookup->result;

	ctrl->lookup = NULL;
	timer_stop(&ctrl->timer);
	if (lookup->new_keyring != NULL)
		adopt_key(ctrl->destination, lookup->new_keyring);
	if (err == 0) {
		adopt_addresses(ctrl, &lookup->resolved);
		err = connect_next_address(ctrl, &lookup->error);
	} else if (peer->ss_family != AF_UNSPEC) {
		log_limited(LOG_LEVEL_WARNING, "trying the last known address of %s: %s",
			    lookup->address.host, lookup->error.text);
		err = connect_link(ctrl, &lookup->error);
	}
	if (err < 0)
		ctrl_conn_fail(ctrl, err, &lookup->error);
}

static void lookup_work(struct job *job)
{
	struct lookup *lookup = container_of(job, struct lookup, job);
	struct error ignored;

	/* If the file has gone, or is being written, the old key may still work. */
	if (lookup->old_keyring != NULL &&
	    keyring_load(keyring_path(lookup->old_keyring), &lookup->new_keyring, &ignored) < 0)
		lookup->new_keyring = NULL;
	lookup->result =
		lookup->transport->resolve(&lookup->address, &lookup->resolved, &lookup->error);
}

static void lookup_done(struct job *job)
{
	struct lookup *lookup = container_of(job, struct lookup, job);

	if (lookup->ctrl != NULL && lookup->ctrl->msgs.failure == 0)
		use_lookup(lookup->ctrl, lookup);
	else if (lookup->ctrl != NULL)
		lookup->ctrl->lookup = NULL;
	keyring_destroy(lookup->old_keyring);
	keyring_destroy(lookup->new_keyring);
	free(lookup);
}

void ctrl_conn_start(struct ctrl_conn *ctrl, struct loop *main_loop,
		     struct destination *destination, uint64_t connect_timeout,
		     const struct ctrl_conn_events *events, void *context)
{
	static const struct ctrl_msg_events ctrl_msg_events = {on_received, on_failed};
	struct lookup *lookup = allocate(sizeof(*lookup));

	*ctrl = (struct ctrl_conn){
		.destination = destination,
		.events = events,
		.context = context,
		.lookup = lookup,
		.replacing.task = &ctrl->try_next,
		.try_next.run = try_next,
		.timer.expired = on_timer,
		.connect_timeout = connect_timeout,
		.heartbeat = HEARTBEAT_DEFAULT,
	};
	ctrl_msg_init(&ctrl->msgs, main_loop, &ctrl_msg_events);
	lookup->job.work = lookup_work;
	lookup->job.done = lookup_done;
	lookup->ctrl = ctrl;
	lookup->transport = destination->transport;
	lookup->address = destination->address;
	/* A key that came from no file has no absolute path. */
	if (destination->reloads_key && destination->keyring != NULL &&
	    keyring_path(destination->keyring)[0] == '/')
		lookup->old_keyring = keyring_share(destination->keyring);
	loop_offload(main_loop, &lookup->job);
	/* A silent name server takes many seconds to give up on, which I/O should not wait for. */
	enter(ctrl, CTRL_CONN_RESOLVING,
	      destination->route.peer.ss_family != AF_UNSPEC ? connect_timeout : FOREVER);
}

void ctrl_conn_end(struct ctrl_conn *ctrl, struct wait_group *group)
{
	if (ctrl->lookup != NULL)
		ctrl->lookup->ctrl = NULL;
	timer_stop(&ctrl->timer);
	if (ctrl->state == CTRL_CONN_MOVING_ON) {
		ctrl->ending = group;
		wait_group_add(group);
	} else {
		ctrl_msg_close(&ctrl->msgs, group);
	}
}
