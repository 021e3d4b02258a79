#include "server/session/conn.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/wire/ctrl_msg.h"
#include "server/session/env.h"

/* A connection's states, and the rules of each. */

#define ENDINGS (BIT(CONN_PARTING) | BIT(CONN_DRAINING))
#define NEGOTIATION_MESSAGES                                                                       \
	(BIT(WIRE_PING) | BIT(WIRE_ECHO) | BIT(WIRE_LIST) | BIT(WIRE_LOOKUP) | BIT(WIRE_TEST) |    \
	 BIT(WIRE_TEST_WRITTEN) | BIT(WIRE_OPEN))
#define SESSION_MESSAGES (BIT(WIRE_PING) | BIT(WIRE_FENCE) | BIT(WIRE_CLOSE) | BIT(WIRE_USAGE))

static_assert(WIRE_TYPE_COUNT <= 32, "`messages` has a bit for each");

static const struct {
	unsigned next_states; /* a bit for each state that may follow */
	unsigned messages;    /* a bit for each wire_type that the client may send */
	uint64_t deadline;    /* the longest that it may last; 0 for no limit */
} conn_state_rules[CONN_STATE_COUNT] = {
	[CONN_NEW] = {BIT(CONN_AUTHENTICATING) | BIT(CONN_NEGOTIATING) | ENDINGS, BIT(WIRE_HELLO),
		      5 * SECOND},
	[CONN_AUTHENTICATING] = {BIT(CONN_NEGOTIATING) | ENDINGS, BIT(WIRE_TLS), 5 * SECOND},
	[CONN_NEGOTIATING] = {BIT(CONN_ADMITTED) | ENDINGS, NEGOTIATION_MESSAGES, 60 * SECOND},
	[CONN_ADMITTED] = {BIT(CONN_REGISTERING) | ENDINGS, BIT(WIRE_PING), 0},
	[CONN_REGISTERING] = {BIT(CONN_OPEN) | ENDINGS, BIT(WIRE_PING), 0},
	/* This deadline ends once all its I/O queues have started. */
	[CONN_OPEN] = {BIT(CONN_FINISHING) | ENDINGS, SESSION_MESSAGES, 30 * SECOND},
	[CONN_FINISHING] = {ENDINGS, SESSION_MESSAGES, 0},
	[CONN_PARTING] = {BIT(CONN_DRAINING), 0, SECOND},
	[CONN_DRAINING] = {BIT(CONN_RELEASING), 0, 0},
	[CONN_RELEASING] = {BIT(CONN_HANGING_UP), 0, 0},
};

/* The first exchange on a control link: the protocol version, and whether to authenticate. */

static int check_hello(const struct wire_hello *hello, bool has_keys, struct error *error)
{
	uint32_t lowest = from_le32(hello->lowest_version);
	uint32_t highest = from_le32(hello->highest_version);
	bool offers_key = wire_has_flag(&hello->header, WIRE_HELLO_AUTHENTICATE);

	if (lowest > WIRE_VERSION || highest < WIRE_VERSION)
		return error_set_reason(error, REASON_VERSION_MISMATCH,
					"the client speaks protocol version %" PRIu32
					" and the server version %d; upgrade the older one",
					lowest > WIRE_VERSION ? lowest : highest, WIRE_VERSION);
	if (has_keys && !offers_key)
		return error_set_reason(
			error, REASON_AUTH_MISMATCH,
			"the server requires a key and the client runs with --no-auth; " KEY_ADVICE
			", and drop --no-auth");
	if (!has_keys && offers_key)
		return error_set_reason(
			error, REASON_AUTH_MISMATCH,
			"the server runs with --no-auth and the client requires a key; give "
			"both a key, or both --no-auth");
	return 0;
}

/* Checks the client's HELLO and answers it. With a keyring, it also sets up the handshake. */
static int hello_answer(struct ctrl_msgs *msgs, const struct wire_hello *hello,
			const struct keyring *keyring, struct error *error)
{
	uint32_t flags = WIRE_HELLO_SELF_TEST | (keyring != NULL ? WIRE_HELLO_AUTHENTICATE : 0);
	struct wire_hello answer = {
		.header = wire_header(WIRE_HELLO, flags),
		.lowest_version = to_le32(WIRE_VERSION),
		.highest_version = to_le32(WIRE_VERSION),
	};
	int err = check_hello(hello, keyring != NULL, error);

	if (err == 0 && keyring != NULL)
		err = handshake_create(keyring, HANDSHAKE_SERVER, &msgs->handshake, error);
	if (err == 0)
		ctrl_msg_send(msgs, &answer, sizeof(answer));
	return err;
}

/* A client pings every second. */
#define SILENCE_LIMIT (4 * SECOND)
/* For other connections to give their grants back. They hear of the need with their next ping. */
#define ROOM_TIMEOUT (8 * SECOND)
#define ROOM_POLL_INTERVAL (50 * MILLISECOND)

static struct loop *main_loop_of(const struct conn *conn)
{
	return conn->env->world.main_loop;
}

static bool was_admitted(const struct conn *conn)
{
	return conn->resources.export != NULL;
}

static void start_state_clock(struct conn *conn)
{
	conn->since = loop_now(main_loop_of(conn));
	timer_stop(&conn->deadline);
	if (conn_state_rules[conn->state].deadline > 0)
		timer_start(&conn->deadline, main_loop_of(conn),
			    conn_state_rules[conn->state].deadline);
}

static void conn_set_state(struct conn *conn, enum conn_state state)
{
	assert(conn_state_rules[conn->state].next_states & BIT(state));
	conn->state = state;
	conn->is_authenticated |= state == CONN_NEGOTIATING;
	start_state_clock(conn);
	if (was_admitted(conn))
		conn->events->changed(conn);
}

/* Closing. */

static void conn_free(struct conn *conn)
{
	grants_destroy(&conn->grants);
	mem_quota_return_all(&conn->account);
	timer_stop(&conn->silence);
	timer_stop(&conn->deadline);
	conn->events->closed(conn);
	free(conn);
}

static void resume_teardown(struct conn *conn)
{
	if (conn->state >= CONN_DRAINING)
		loop_defer(main_loop_of(conn), &conn->teardown);
}

static int release_work(struct blocking_call *call, struct error *error)
{
	conn_resources_release(&container_of(call, struct conn, memory_call)->resources);
	return 0;
}

static void release_done(struct blocking_call *call, int result, const struct error *error)
{
	resume_teardown(container_of(call, struct conn, memory_call));
}

static bool is_waiting(const struct conn *conn)
{
	return conn->memory_call.is_running || !conn_queues_are_stopped(&conn->queues) ||
	       !grants_are_released(&conn->grants) || conn->destroying.count > 0;
}

/* The control link goes last, since the protection domain is its own. */
static void tear_down(struct task *task)
{
	struct conn *conn = container_of(task, struct conn, teardown);

	if (conn->state == CONN_DRAINING && !is_waiting(conn)) {
		conn_set_state(conn, CONN_RELEASING);
		self_test_end(conn->self_test, &conn->destroying);
		if (was_admitted(conn))
			blocking_call_start(&conn->memory_call, main_loop_of(conn), release_work,
					    release_done);
	}
	if (conn->state == CONN_RELEASING && !is_waiting(conn)) {
		conn_set_state(conn, CONN_HANGING_UP);
		ctrl_msg_close(&conn->msgs, &conn->destroying);
	}
	if (conn->state == CONN_HANGING_UP && !is_waiting(conn))
		conn_free(conn);
}

void conn_close(struct conn *conn)
{
	if (conn->state >= CONN_DRAINING)
		return;
	conn_set_state(conn, CONN_DRAINING);
	conn_queues_cut(&conn->queues);
	link_disconnect(conn->msgs.link);
	grants_close(&conn->grants);
	resume_teardown(conn);
}

static void lose(struct conn *conn, bool is_hangup, const struct error *error)
{
	if (conn_is_live(conn))
		conn->events->lost(conn, is_hangup, error);
	conn_close(conn);
}

void conn_lose(struct conn *conn, const struct error *error)
{
	lose(conn, false, error);
}

void conn_finish(struct conn *conn)
{
	conn_queues_finish(&conn->queues);
	conn_set_state(conn, CONN_FINISHING);
}

void conn_part(struct conn *conn)
{
	if (!conn_is_live(conn))
		return;
	conn_queues_finish(&conn->queues);
	conn_set_state(conn, CONN_PARTING);
}

static void send_refusal(struct conn *conn, const struct error *error)
{
	struct wire_refusal refusal = {
		.header = wire_header(WIRE_REFUSAL, 0),
		.reason = to_le32(wire_reason_of(error->class)),
	};

	text_copy(refusal.text, sizeof(refusal.text), error->text);
	conn_send(conn, &refusal, sizeof(refusal));
	conn_part(conn);
}

/* Send the refusal now, so that the client reads the reason before its I/O queues break. */
static void cut_after_refusal(struct conn *conn)
{
	ctrl_msg_flush(&conn->msgs);
	conn_queues_cut(&conn->queues);
}

static void log_refusal(const struct conn *conn, const struct error *error)
{
	log_limited(LOG_LEVEL_WARNING, "refused %s: %s", conn->name, error->text);
}

void conn_dismiss(struct conn *conn, const struct error *error)
{
	if (!conn_is_live(conn))
		return;
	if (error->class != ERROR_STOPPED)
		log_refusal(conn, error);
	send_refusal(conn, error);
	if (error->class == ERROR_DENIED || error->class == ERROR_LOST)
		cut_after_refusal(conn);
}

static void on_silence(struct timer *timer)
{
	struct error error;

	error_set_reason(&error, REASON_NO_HEARTBEAT,
			 "no heartbeat for %s; check the client's host and the network",
			 duration_text(SILENCE_LIMIT).text);
	conn_lose(container_of(timer, struct conn, silence), &error);
}

static void on_deadline(struct timer *timer)
{
	struct conn *conn = container_of(timer, struct conn, deadline);
	struct error error;

	if (conn->state == CONN_ADMITTED) {
		conn->events->changed(conn); /* the owner then calls conn_register() again */
		return;
	}
	error_set(&error, -ETIMEDOUT,
		  "it did not finish connecting within %s; check the client's log",
		  duration_text(conn_state_rules[conn->state].deadline).text);
	conn_lose(conn, &error);
}

/* I/O queues. */

static struct conn *conn_of_queues(struct conn_queues *queues)
{
	return container_of(queues, struct conn, queues);
}

static void on_queues_joined(struct conn_queues *queues)
{
	conn_of_queues(queues)->events->joined(conn_of_queues(queues));
}

static void on_queues_started(struct conn_queues *queues)
{
	struct conn *conn = conn_of_queues(queues);
	const struct conn_resources *resources = &conn->resources;

	timer_stop(&conn->deadline);
	log_limited(LOG_LEVEL_INFO, "%s: %s has connected: %s, %s%s%s%s", resources->export->name,
		    conn->name, resources->params.may_write ? "read-write" : "read-only",
		    conn_summarize(conn).data_path,
		    resources->params.is_encrypted ? ", encrypted" : "",
		    resources->notice.text[0] != '\0' ? "; " : "", resources->notice.text);
}

static void on_queue_failed(struct conn_queues *queues, const struct error *error)
{
	conn_dismiss(conn_of_queues(queues), error);
}

static void on_queue_broken(struct conn_queues *queues, const struct error *error)
{
	conn_lose(conn_of_queues(queues), error);
}

static void on_queue_changed(struct conn_queues *queues)
{
	struct conn *conn = conn_of_queues(queues);

	conn->events->changed(conn);
	resume_teardown(conn);
}

/* Opening. */

void conn_set_name(struct conn *conn, const char *name)
{
	text_copy(conn->name, sizeof(conn->name), name);
}

void conn_admit(struct conn *conn, const struct conn_admission *admission)
{
	static const struct conn_queues_events events = {on_queues_joined, on_queues_started,
							 on_queue_failed, on_queue_broken,
							 on_queue_changed};

	conn->events = admission->events;
	conn->owner = admission->owner;
	conn->path = admission->path;
	conn->generation = admission->generation;
	conn->resources = (struct conn_resources){
		.export = admission->export,
		.account = &conn->account,
		.pd = conn->msgs.link->pd,
		.params = admission->params,
	};
	conn->queues = (struct conn_queues){
		.env = conn->env,
		.session = admission->session,
		.resources = &conn->resources,
		.grants = &conn->grants,
		.msgs = &conn->msgs,
		.destroying = &conn->destroying,
		.totals = admission->totals,
		.events = &events,
	};
	conn_set_state(conn, CONN_ADMITTED);
}

static int register_work(struct blocking_call *call, struct error *error)
{
	return conn_resources_register(&container_of(call, struct conn, memory_call)->resources,
				       error);
}

static bool may_pin(const struct conn *conn, enum pin_mode least)
{
	return conn->resources.export->disks.backend->pinning.mode >= least;
}

/* NULL if this connection takes the parts that its export offers. */
static const char *why_no_grants(const struct conn *conn)
{
	/* That link's worker would copy from the file, with a lock that the main loop needs. */
	if (conn->info.kind == LINK_TCP && !may_pin(conn, PIN_EVERYTHING))
		return WHY_STAGED_OVER_TCP;
	return conn_params_why_staged(&conn->resources.params);
}

/*
 * TCP and iWARP place data as it arrives, so the death of a client could end its write in the
 * middle of a sector. They write one-sided only if the server's operator has asked for that.
 */
static bool may_grant_writes(const struct conn *conn)
{
	bool may_tear_sectors = conn->info.kind == LINK_TCP || conn->info.is_iwarp;

	return conn->resources.params.may_write &&
	       conn->resources.export->disks.backend->pinning.is_writable &&
	       (!may_tear_sectors || conn->resources.export->demands_one_sided);
}

/* An export that is pinned whole is one-sided from the first request, or the client hears why. */
static void finish_registering(struct conn *conn)
{
	if (conn->memory_call.is_running || !grants_are_settled(&conn->grants))
		return;

	const char *why_staged = conn_summarize(conn).why_staged;

	if (may_pin(conn, PIN_EVERYTHING) && why_staged[0] != '\0')
		conn_resources_notify_staged(&conn->resources, why_staged);
	conn->events->registered(conn);
}

static void on_grants_changed(struct grants *grants)
{
	struct conn *conn = container_of(grants, struct conn, grants);

	if (conn->state == CONN_REGISTERING)
		finish_registering(conn);
	else
		resume_teardown(conn);
}

static void on_recall_overdue(struct grants *grants, const struct error *error)
{
	struct conn *conn = container_of(grants, struct conn, grants);

	conn_dismiss(conn, error);
	ctrl_msg_flush(&conn->msgs);
	conn_close(conn);
}

static void start_grants(struct conn *conn)
{
	static const struct grants_events events = {on_grants_changed, on_recall_overdue};
	const struct conn_resources *resources = &conn->resources;

	if (may_pin(conn, PIN_HOT_PARTS) && why_no_grants(conn) == NULL)
		grants_start(&conn->grants, &(struct grants_setup){
						    .pins = resources->export->pins,
						    .msgs = &conn->msgs,
						    .account = &conn->account,
						    .totals = conn->queues.totals,
						    .is_writable = may_grant_writes(conn),
						    .events = &events,
					    });
}

static void register_done(struct blocking_call *call, int result, const struct error *error)
{
	struct conn *conn = container_of(call, struct conn, memory_call);

	if (conn->state != CONN_REGISTERING) {
		resume_teardown(conn);
	} else if (result < 0) {
		conn_dismiss(conn, error);
	} else {
		start_grants(conn);
		finish_registering(conn);
	}
}

void conn_register(struct conn *conn)
{
	struct error error;

	if (loop_now(main_loop_of(conn)) < conn->since + ROOM_TIMEOUT &&
	    mem_quota_wait_for_grants(&conn->account, conn->resources.params.plan)) {
		timer_stop(&conn->deadline);
		timer_start(&conn->deadline, main_loop_of(conn), ROOM_POLL_INTERVAL);
		return;
	}
	if (conn_resources_reserve(&conn->resources, &error) < 0) {
		conn_dismiss(conn, &error);
		return;
	}
	conn_set_state(conn, CONN_REGISTERING);
	blocking_call_start(&conn->memory_call, main_loop_of(conn), register_work, register_done);
}

void conn_open(struct conn *conn, uint64_t epoch)
{
	struct wire_opened message = conn_resources_describe(&conn->resources);

	conn_set_state(conn, CONN_OPEN);
	message.epoch = to_le64(epoch);
	conn_queues_invite(&conn->queues, &message);
	conn_send(conn, &message, sizeof(message));
	grants_open(&conn->grants);
}

/* Messages. */

void conn_send(struct conn *conn, const void *message, size_t size)
{
	ctrl_msg_send(&conn->msgs, message, size);
}

void conn_send_number(struct conn *conn, enum wire_type type, uint64_t value)
{
	ctrl_msg_send_number(&conn->msgs, type, value);
}

void conn_announce_checkpoint(struct conn *conn)
{
	struct wire_checkpoint_message message = {
		wire_header(WIRE_CHECKPOINT, 0),
		checkpoint_to_wire(&conn->resources.export->checkpoint)};

	if (conn->state == CONN_OPEN || conn->state == CONN_FINISHING)
		conn_send(conn, &message, sizeof(message));
}

static int on_hello(struct conn *conn, const struct wire_hello *hello, struct error *error)
{
	const struct keyring *keyring = conn->env->settings.keyring;
	int err = hello_answer(&conn->msgs, hello, keyring, error);

	if (err == 0)
		conn_set_state(conn, keyring != NULL ? CONN_AUTHENTICATING : CONN_NEGOTIATING);
	return err;
}

static int on_tls(struct conn *conn, const void *message, size_t size, struct error *error)
{
	const struct handshake *handshake = conn->msgs.handshake;
	int err = ctrl_msg_authenticate(&conn->msgs, message, size, error);

	/* The cause names our key file, so it goes only to the log. */
	if (err < 0 && !handshake_is_done(handshake)) {
		struct error denial = {"authentication failed; " KEY_ADVICE, ERROR_DENIED};

		log_refusal(conn, error);
		send_refusal(conn, &denial);
	} else if (err == 0 && handshake_is_done(handshake)) {
		text_copy(conn->identity, sizeof(conn->identity),
			  handshake_key(handshake)->identity);
		text_append(conn->name, sizeof(conn->name), " as %s", conn->identity);
		conn_set_state(conn, CONN_NEGOTIATING);
	}
	return err;
}

static void on_self_test_failed(void *conn, int code, const struct error *error)
{
	conn_dismiss(conn, error);
}

static int on_test(struct conn *conn, const struct wire_test *request, struct error *error)
{
	if (conn->self_test != NULL)
		return client_violation(error, "a second self-test");
	if (self_test_check_request(request, error) < 0)
		return client_violation(error, "a self-test of an unknown layout or size");

	int err = mem_quota_take_scratch(&conn->account, from_le32(request->bytes), error);

	if (err == 0)
		conn->self_test = self_test_answer(
			&(struct self_test_setup){&conn->msgs, on_self_test_failed, conn}, request);
	return err;
}

static int on_test_written(struct conn *conn, const void *message, struct error *error)
{
	if (conn->self_test == NULL ||
	    self_test_receive(conn->self_test, WIRE_TEST_WRITTEN, message, error) < 0)
		return client_violation(error, "a message out of turn");
	return 0;
}

static int dispatch(struct conn *conn, enum wire_type type, const void *message, size_t size,
		    struct error *error)
{
	if (!(conn_state_rules[conn->state].messages & BIT(type)))
		return client_violation(error, "a message out of turn");
	if (type == WIRE_OPEN && conn->self_test != NULL)
		return client_violation(error, "an OPEN after a self-test");
	switch (type) {
	case WIRE_HELLO:
		return on_hello(conn, message, error);
	case WIRE_TLS:
		return on_tls(conn, message, size, error);
	case WIRE_ECHO:
		conn_send(conn, message, size);
		return 0;
	case WIRE_TEST:
		return on_test(conn, message, error);
	case WIRE_TEST_WRITTEN:
		return on_test_written(conn, message, error);
	case WIRE_USAGE:
		return grants_take_usage(&conn->grants, message, size, error);
	default:
		return conn->events->received(conn, type, message, size, error);
	}
}

static int on_received(struct ctrl_msgs *msgs, enum wire_type type, const void *message,
		       size_t size, struct error *error)
{
	struct conn *conn = container_of(msgs, struct conn, msgs);

	/* The last report may follow a CLOSE that came by another path. */
	if (conn->state == CONN_PARTING && type == WIRE_USAGE)
		grants_take_usage(&conn->grants, message, size, error);
	if (!conn_is_live(conn))
		return 0;
	timer_start(&conn->silence, main_loop_of(conn), SILENCE_LIMIT);
	if (type == WIRE_PING)
		grants_check_room(&conn->grants);
	if (dispatch(conn, type, message, size, error) < 0)
		conn_dismiss(conn, error);
	return 0;
}

/* The control link. */

static void on_link_failed(void *conn, int code, const struct error *error)
{
	lose(conn, code == -ECONNRESET, error);
}

static void on_msgs_failed(struct ctrl_msgs *msgs, int code, const struct error *error)
{
	on_link_failed(container_of(msgs, struct conn, msgs), code, error);
}

static void on_link_accepted(void *context)
{
	struct conn *conn = context;

	conn->info = conn->msgs.link->info;
	ctrl_msg_start(&conn->msgs);
	ctrl_msg_flush(&conn->msgs); /* it may have been dismissed meanwhile */
}

void conn_accept(struct conn *conn)
{
	static const struct link_owner owner = {on_link_accepted, on_link_failed};
	struct link_setup setup = {
		.queue_params = wire_control_params, .owner = &owner, .context = conn};
	struct error error;
	int err = link_accept(conn->msgs.link, &setup, &error);

	if (err == 0)
		on_link_accepted(conn);
	else if (err != -EINPROGRESS)
		on_link_failed(conn, err, &error);
}

int conn_create(struct server_env *env, struct link *link, bool pins_memory,
		const struct conn_events *events, void *owner, struct conn **created,
		struct error *error)
{
	static const struct ctrl_msg_events msg_events = {on_received, on_msgs_failed};
	struct mem_account account = {.mem_quota = &env->mem_quota, .pins_memory = pins_memory};
	int err = mem_quota_take_control_link(&account, error);

	if (err < 0)
		return err;

	struct conn *conn = allocate(sizeof(*conn));

	conn->env = env;
	conn->events = events;
	conn->owner = owner;
	conn->account = account;
	conn->info = link->info;
	conn->silence.expired = on_silence;
	conn->deadline.expired = on_deadline;
	conn->teardown.run = tear_down;
	conn->destroying.task = &conn->teardown;
	text_copy(conn->name, sizeof(conn->name),
		  address_of_socket(link->info.kind, &link->info.peer).host);
	ctrl_msg_init(&conn->msgs, env->world.main_loop, &msg_events);
	conn->msgs.link = link;
	start_state_clock(conn);
	*created = conn;
	return 0;
}

/* Questions. */

bool conn_is_idle(const struct conn *conn)
{
	return conn->state >= CONN_FINISHING && conn_queues_are_idle(&conn->queues);
}

bool conn_was_used(const struct conn *conn)
{
	return conn->queues.joined_count > 0;
}

uint64_t conn_oldest_request(const struct conn *conn)
{
	return conn_queues_oldest_request(&conn->queues);
}

void conn_add_stats(const struct conn *conn, struct io_stats *sum, io_stats_adder *add)
{
	conn_queues_add_stats(&conn->queues, sum, add);
}

struct conn_summary conn_summarize(const struct conn *conn)
{
	const struct conn_params *params = &conn->resources.params;
	const char *why_staged = grants_why_staged(&conn->grants);

	if (may_pin(conn, PIN_HOT_PARTS))
		why_staged = why_no_grants(conn) ?: why_staged;
	return (struct conn_summary){
		.data_path =
			wire_data_path_name(may_pin(conn, PIN_HOT_PARTS) && why_staged[0] == '\0',
					    may_grant_writes(conn) || !params->may_write),
		.why_staged = why_staged,
		.is_encrypted = params->is_encrypted,
		.io_queue_count = params->plan.count,
	};
}
