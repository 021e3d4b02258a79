#include "server/session/peer.h"

#include <stdlib.h>

#include "common/base/log.h"
#include "common/base/quantity.h"

/* A client pings every second. */
#define SILENCE_LIMIT (4 * SECOND)

static const uint64_t state_deadlines[PEER_HANGING_UP + 1] = {
	[PEER_NEW] = 5 * SECOND,       [PEER_AUTHENTICATING] = 5 * SECOND,
	[PEER_VISITING] = 60 * SECOND, [PEER_OPEN] = 30 * SECOND, /* for its I/O queues to join */
	[PEER_PARTING] = SECOND,
};

const char *peer_name(const struct peer *peer)
{
	return peer->claim.holder;
}

void peer_enter(struct peer *peer, enum peer_state state)
{
	struct loop *main_loop = peer->server->world.main_loop;

	assert(state > peer->state || state == PEER_NEW);
	peer->state = state;
	peer->is_stranger &= state != PEER_VISITING;
	peer->since = loop_now(main_loop);
	timer_stop(&peer->deadline);
	if (state_deadlines[state] > 0)
		timer_start(&peer->deadline, main_loop, state_deadlines[state]);
	if (peer->export != NULL)
		export_review(peer->export);
}

/* Closing. */

static void peer_free(struct peer *peer)
{
	if (peer->export != NULL)
		session_leave(peer);
	budget_return_all(&peer->account);
	timer_stop(&peer->silence);
	timer_stop(&peer->deadline);
	list_remove(&peer->server_node);
	server_review(peer->server);
	free(peer);
}

static bool has_io_queues(const struct peer *peer)
{
	for (unsigned i = 0; i < peer->grant.plan.count; i++)
		if (peer->grant.slots[i].io_queue != NULL)
			return true;
	return false;
}

static bool is_waiting(const struct peer *peer)
{
	return peer->grant.is_job_running || has_io_queues(peer) || peer->destroying.count > 0;
}

static void tear_down(struct task *task)
{
	struct peer *peer = container_of(task, struct peer, teardown);

	if (peer->state == PEER_DRAINING && !is_waiting(peer)) {
		peer_enter(peer, PEER_RELEASING);
		self_test_end(peer->self_test, &peer->destroying);
		if (peer->export != NULL)
			grant_release(peer);
	}
	if (peer->state == PEER_RELEASING && !is_waiting(peer)) {
		peer_enter(peer, PEER_HANGING_UP);
		ctrl_msg_close(&peer->msgs, &peer->destroying);
	}
	if (peer->state == PEER_HANGING_UP && !is_waiting(peer))
		peer_free(peer);
}

void peer_advance(struct peer *peer)
{
	if (peer->state >= PEER_DRAINING)
		loop_defer(peer->server->world.main_loop, &peer->teardown);
}

static void finish_io_queues(struct peer *peer)
{
	for (unsigned i = 0; i < peer->grant.plan.count; i++)
		if (peer->grant.slots[i].io_queue != NULL)
			io_queue_finish(peer->grant.slots[i].io_queue);
}

void peer_close(struct peer *peer)
{
	if (peer->state >= PEER_DRAINING)
		return;
	peer_enter(peer, PEER_DRAINING);
	grant_cut_io_queues(peer);
	link_disconnect(peer->msgs.link);
	peer_advance(peer);
}

void peer_lose(void *context, int code, const struct error *error)
{
	struct peer *peer = context;

	if (peer->state < PEER_PARTING && peer->export != NULL)
		log_limited(LOG_LEVEL_WARNING, "%s: lost %s: %s", peer->export->name,
			    peer_name(peer), error->text);
	else if (peer->state < PEER_VISITING ||
		 (peer->state == PEER_VISITING && code != -ECONNRESET))
		log_limited(LOG_LEVEL_WARNING, "dropped %s: %s", peer_name(peer), error->text);
	peer_close(peer);
}

void peer_part(struct peer *peer)
{
	if (peer->state >= PEER_PARTING)
		return;
	finish_io_queues(peer);
	peer_enter(peer, PEER_PARTING);
}

void peer_dismiss(struct peer *peer, int code, const struct error *error)
{
	struct wire_refusal refusal = {
		.header = wire_header(WIRE_REFUSAL, 0),
		.reason = to_le32(wire_reason_of(code)),
	};

	if (peer->state >= PEER_PARTING)
		return;
	if (code != -ESHUTDOWN)
		log_limited(LOG_LEVEL_WARNING, "refused %s: %s", peer_name(peer), error->text);
	/* A stranger is not told where our keys are. */
	text_copy(refusal.text, sizeof(refusal.text),
		  peer->state == PEER_AUTHENTICATING && code == -EACCES
			  ? "authentication failed; copy the server's key file to this host"
			  : error->text);
	ctrl_msg_send(&peer->msgs, &refusal, sizeof(refusal));
	peer_part(peer);
	if (code == -ESTALE || code == -EACCES) {
		ctrl_msg_flush(&peer->msgs); /* so that the reason comes first */
		grant_cut_io_queues(peer);
	}
}

void peer_finish(struct peer *peer)
{
	struct error error;

	if (peer->state == PEER_OPEN) {
		finish_io_queues(peer);
		peer_enter(peer, PEER_FINISHING);
	} else if (peer->state < PEER_OPEN) {
		peer_dismiss(peer, export_check_serving(peer->export, &peer->claim.session, &error),
			     &error);
	}
}

bool peer_is_quiet(const struct peer *peer)
{
	for (unsigned i = 0; i < peer->grant.plan.count; i++) {
		const struct io_queue *io_queue = peer->grant.slots[i].io_queue;

		if (io_queue != NULL && !io_queue_is_quiet(io_queue))
			return false;
	}
	return peer->state >= PEER_FINISHING;
}

uint64_t peer_oldest_request(const struct peer *peer)
{
	uint64_t oldest = FOREVER;

	for (unsigned i = 0; i < peer->grant.plan.count; i++)
		if (peer->grant.slots[i].io_queue != NULL)
			oldest = min_u64(oldest,
					 io_queue_oldest_request(peer->grant.slots[i].io_queue));
	return oldest;
}

static void on_silence(struct timer *timer)
{
	struct error error;
	int code = error_set_reason(&error, REASON_NO_HEARTBEAT,
				    "no heartbeat for %s; check the client's host and the network",
				    duration_text(SILENCE_LIMIT).text);

	peer_lose(container_of(timer, struct peer, silence), code, &error);
}

static void on_deadline(struct timer *timer)
{
	struct peer *peer = container_of(timer, struct peer, deadline);
	struct error error;
	int code = error_set(&error, -ETIMEDOUT,
			     "it did not finish connecting within %s; check the client's log",
			     duration_text(state_deadlines[peer->state]).text);

	peer_lose(peer, code, &error);
}

/* Messages. */

static int echo(struct peer *peer, const void *message, size_t size, struct error *error)
{
	ctrl_msg_send(&peer->msgs, message, size);
	return 0;
}

static const struct handler {
	int (*handle)(struct peer *peer, const void *message, size_t size, struct error *error);
	enum peer_state first_state, last_state;
} handlers[WIRE_TYPE_COUNT] = {
	[WIRE_HELLO] = {visit_hello, PEER_NEW, PEER_NEW},
	[WIRE_TLS] = {visit_tls, PEER_AUTHENTICATING, PEER_AUTHENTICATING},
	[WIRE_ECHO] = {echo, PEER_VISITING, PEER_VISITING},
	[WIRE_LIST] = {visit_list, PEER_VISITING, PEER_VISITING},
	[WIRE_LOOKUP] = {visit_lookup, PEER_VISITING, PEER_VISITING},
	[WIRE_TEST] = {visit_test, PEER_VISITING, PEER_VISITING},
	[WIRE_TEST_WRITTEN] = {visit_test_written, PEER_VISITING, PEER_VISITING},
	[WIRE_OPEN] = {session_open, PEER_VISITING, PEER_VISITING},
	[WIRE_PING] = {session_ping, PEER_VISITING, PEER_FINISHING},
	[WIRE_FENCE] = {session_fence, PEER_OPEN, PEER_FINISHING},
	[WIRE_CLOSE] = {session_close, PEER_OPEN, PEER_FINISHING},
};

static int on_received(struct ctrl_msgs *msgs, enum wire_type type, const void *message,
		       size_t size, struct error *error)
{
	struct peer *peer = container_of(msgs, struct peer, msgs);
	const struct handler *handler = &handlers[type];
	int err;

	if (peer->state >= PEER_PARTING)
		return 0;
	timer_start(&peer->silence, msgs->main_loop, SILENCE_LIMIT);
	if (handler->handle == NULL || peer->state < handler->first_state ||
	    peer->state > handler->last_state)
		err = wire_violation(error, "a message out of turn");
	else
		err = handler->handle(peer, message, size, error);
	if (err < 0)
		peer_dismiss(peer, err, error);
	return 0;
}

static void on_control_failed(struct ctrl_msgs *msgs, int code, const struct error *error)
{
	peer_lose(container_of(msgs, struct peer, msgs), code, error);
}

static void on_accepted(void *context)
{
	struct peer *peer = context;

	peer->info = peer->msgs.link->info;
	ctrl_msg_start(&peer->msgs);
	ctrl_msg_flush(&peer->msgs); /* it may have been dismissed meanwhile */
}

static void accept_control_link(struct peer *peer)
{
	static const struct link_owner owner = {on_accepted, peer_lose};
	struct link_setup setup = {
		.queue_params = wire_control_params, .owner = &owner, .context = peer};
	struct error error;
	int err = link_accept(peer->msgs.link, &setup, &error);

	if (err == 0)
		on_accepted(peer);
	else if (err != -EINPROGRESS)
		peer_lose(peer, err, &error);
}

int peer_create(struct server *server, const struct transport *transport, struct link *link,
		struct error *error)
{
	static const struct ctrl_msg_events events = {on_received, on_control_failed};
	struct budget_account account = {&server->budget, transport->pins_memory, {0}};
	int err = budget_take_control_link(&account, error);

	if (err < 0)
		return err;

	struct peer *peer = allocate(sizeof(*peer));
	struct address address = address_of_socket(link->info.kind, &link->info.peer);

	peer->server = server;
	peer->account = account;
	peer->silence.expired = on_silence;
	peer->deadline.expired = on_deadline;
	peer->teardown.run = tear_down;
	peer->destroying.task = &peer->teardown;
	peer->is_stranger = true;
	peer->info = link->info;
	text_copy(peer->claim.holder, sizeof(peer->claim.holder), address.host);
	ctrl_msg_init(&peer->msgs, server->world.main_loop, &events);
	peer->msgs.link = link;
	list_append(&server->peers, &peer->server_node);
	peer_enter(peer, PEER_NEW);
	accept_control_link(peer);
	return 0;
}
