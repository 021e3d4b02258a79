/* The receive queue, and the completions of both queues. */
#include <stdlib.h>

#include "common/link/rdma/connection.h"
#include "common/link/rdma/strerror.h"

enum {
	COMPLETIONS_PER_POLL = 64
};

static void mark_emptied(struct receiver *receiver, size_t index)
{
	receiver->slots[index].request.next = receiver->emptied;
	receiver->emptied = &receiver->slots[index].request;
}

static int post_emptied(struct connection *connection, struct error *error)
{
	struct ibv_recv_wr *refused;
	int err = ibv_post_recv(connection->queues.qp, connection->receiver.emptied, &refused);

	connection->receiver.emptied = NULL;
	return err != 0 ? strerror_call(-abs(err), "post receives to the RDMA device", error) : 0;
}

int receiver_init(struct connection *connection, struct error *error)
{
	struct receiver *receiver = &connection->receiver;
	uint32_t count = connection_receive_count(connection);
	size_t length = sizeof(struct rdma_header) + connection->link.message_capacity;

	receiver->slots = allocate(count * sizeof(*receiver->slots));
	for (uint32_t i = 0; i < count; i++) {
		struct receive_slot *slot = &receiver->slots[i];

		slot->span = mr_span(connection->buffers, connection_buffer(connection, i),
				     (uint32_t)length);
		slot->request = (struct ibv_recv_wr){
			.wr_id = RECEIVE_ID_FLAG | i, .sg_list = &slot->span, .num_sge = 1};
		mark_emptied(receiver, i);
	}
	return post_emptied(connection, error);
}

bool receiver_refill(struct connection *connection)
{
	struct error error;
	int err = connection->receiver.emptied != NULL ? post_emptied(connection, &error) : 0;

	if (err < 0)
		traffic_break(connection, err, &error);
	return err == 0;
}

void traffic_break(struct connection *connection, int code, const struct error *error)
{
	if (connection->traffic != TRAFFIC_RUNNING)
		return;
	connection->traffic = TRAFFIC_BREAKING;
	connection->breakage = (struct failure){code, *error};
	loop_defer(connection->loop, &connection->settle);
}

static void break_on_call(struct connection *connection, int err, const char *action)
{
	struct error error;

	traffic_break(connection, strerror_call(err, action, &error), &error);
}

static void break_on_completion(struct connection *connection, const struct ibv_wc *completion)
{
	char request[96] = "a receive";
	struct error error;

	if (!(completion->wr_id & RECEIVE_ID_FLAG))
		sender_describe(connection, completion->wr_id, request, sizeof(request));
	traffic_break(connection,
		      strerror_completion(completion, request, &connection->link.info, &error),
		      &error);
}

static void break_on_bad_header(struct connection *connection)
{
	struct error error;

	error_set(
		&error, -EPROTO,
		"the peer broke the rules for message credits; run the same version on both ends");
	traffic_break(connection, -EPROTO, &error);
}

static void deliver(struct connection *connection, size_t index, size_t size)
{
	struct receiver *receiver = &connection->receiver;
	struct rdma_header *header = connection_buffer(connection, index);
	bool is_bare = size == sizeof(*header);
	bool was_entitled =
		is_bare ? receiver->owed_spares < LINK_SPARE_RECEIVES
			: receiver->owed_credits < connection->queue_params.message_count;

	if (size < sizeof(*header) || !was_entitled || !sender_take_credits(connection, header)) {
		break_on_bad_header(connection);
		return;
	}
	nudge_stop(&connection->nudge);
	if (connection->sender.must_listen_first) {
		connection->sender.must_listen_first = false;
		sender_flush(&connection->link);
	}
	if (is_bare) {
		receiver->owed_spares++;
	} else {
		connection->user->received(connection->user_context, header + 1,
					   size - sizeof(*header));
		receiver->owed_credits++;
	}
	mark_emptied(receiver, index);
}

/* Handles a bounded batch, and tells whether there was any. */
static bool reap(struct connection *connection)
{
	struct ibv_wc completions[COMPLETIONS_PER_POLL];

	if (connection->traffic != TRAFFIC_RUNNING)
		return false;

	int count = ibv_poll_cq(connection->queues.cq, COMPLETIONS_PER_POLL, completions);

	if (count < 0)
		break_on_call(connection, -EIO, "poll the RDMA device");
	for (int i = 0; i < count && connection->traffic == TRAFFIC_RUNNING; i++) {
		const struct ibv_wc *completion = &completions[i];

		if (completion->status != IBV_WC_SUCCESS)
			break_on_completion(connection, completion);
		else if (completion->wr_id & RECEIVE_ID_FLAG)
			deliver(connection, completion->wr_id & ~RECEIVE_ID_FLAG,
				completion->byte_len);
		else
			sender_retire(connection, completion->wr_id);
	}
	if (count > 0 && connection->traffic == TRAFFIC_RUNNING)
		connection->user->writable(connection->user_context);
	return count > 0;
}

/* Asks for a wake-up. False if a completion came first, which would cause none. */
static bool arm(struct connection *connection)
{
	if (connection->receiver.is_armed || connection->traffic != TRAFFIC_RUNNING)
		return true;

	int err = ibv_req_notify_cq(connection->queues.cq, 0);

	if (err != 0)
		break_on_call(connection, -abs(err), "wait for the RDMA device");
	connection->receiver.is_armed = true;
	return !reap(connection);
}

static void report_breakage(struct connection *connection)
{
	connection->traffic = TRAFFIC_BROKEN;
	watch_stop(&connection->watch);
	connection->user->broken(connection->user_context, connection->breakage.code,
				 &connection->breakage.error);
}

/*
 * Runs after the user's own deferred work, so that its answers have carried the credits, and arms
 * only once the queue has run dry, so that a busy link makes no system call to wait.
 */
static void settle(struct task *task)
{
	struct connection *connection = container_of(task, struct connection, settle);

	if (connection->traffic == TRAFFIC_BREAKING)
		report_breakage(connection);
	if (connection->traffic != TRAFFIC_RUNNING || !receiver_refill(connection))
		return;
	sender_return_credits(connection);
	if (reap(connection) || loop_is_spinning(connection->loop) || !arm(connection)) {
		watch_note_polled(&connection->watch);
		loop_yield(connection->loop, task);
	}
}

/* Arming once gives one event, so one read empties the channel. */
static void on_channel_ready(struct watch *watch, unsigned events)
{
	struct connection *connection = container_of(watch, struct connection, watch);
	struct ibv_cq *cq;
	void *context;

	if (ibv_get_cq_event(connection->queues.channel, &cq, &context) != 0) {
		if (errno != EAGAIN)
			break_on_call(connection, verbs_errno(), "hear from the RDMA device");
		return;
	}
	connection->receiver.is_armed = false;
	connection->receiver.unacknowledged_events++;
	reap(connection);
	loop_defer(connection->loop, &connection->settle);
}

void traffic_start(struct link *link, struct loop *loop, const struct link_user *user,
		   void *context)
{
	struct connection *connection = connection_of(link);

	assert(connection->loop == NULL);
	connection->traffic = TRAFFIC_RUNNING;
	connection->loop = loop;
	connection->user = user;
	connection->user_context = context;
	connection->watch.ready = on_channel_ready;
	connection->settle.run = settle;
	watch_start(&connection->watch, loop, connection->queues.channel->fd, POLLIN);
	loop_yield(loop, &connection->settle);
	if (connection->is_soft_iwarp && connection->sender.must_speak_first)
		nudge_start(connection);
}

void traffic_stop(struct link *link)
{
	struct connection *connection = connection_of(link);

	if (connection->traffic == TRAFFIC_STOPPED)
		return;
	connection->traffic = TRAFFIC_STOPPED;
	watch_stop(&connection->watch);
	task_cancel(&connection->settle);
	nudge_stop(&connection->nudge);
	/* Only destroying the queue waits for these, so one call will do for its whole life. */
	ibv_ack_cq_events(connection->queues.cq, connection->receiver.unacknowledged_events);
}
