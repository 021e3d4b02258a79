/* An RDMA link's data path, on its user's loop. */
#include <endian.h>
#include <signal.h>
#include <stdlib.h>

#include "common/link/rdma/connection.h"
#include "common/link/rdma/strerror.h"

/*
 * The send queue. Requests gather in a chain that one call posts. Few ask for a completion, and
 * since a card frees slots only at a completion, we count them ourselves.
 */

enum {
	/* Within a long chain, the user hears of progress about this often. */
	NOTIFY_INTERVAL_BYTES = 64 * 1024,
	MERGED_BYTES_MAX = 128 * 1024,
};

void sender_init(struct connection *connection)
{
	const struct queue_sizes *granted = &connection->queues.granted;
	struct sender *sender = &connection->sender;
	size_t ring_size = 1;

	while (ring_size < granted->message_slots + granted->transfer_slots)
		ring_size *= 2;
	sender->slots = allocate(ring_size * sizeof(*sender->slots));
	sender->slot_mask = ring_size - 1;
	sender->credits = connection->queue_params.message_count;
	sender->spares = LINK_SPARE_RECEIVES;
}

static struct send_slot *slot_at(const struct sender *sender, uint64_t sequence)
{
	return &sender->slots[sequence & sender->slot_mask];
}

static void signal_newest(struct sender *sender)
{
	slot_at(sender, sender->queued - 1)->request.send_flags |= IBV_SEND_SIGNALED;
	sender->signalled = sender->queued;
	sender->unsignalled = (struct slot_counts){0};
	sender->unsignalled_bytes = 0;
	sender->last_to_notify = NULL;
}

/*
 * Verbs complete in order, but iWARP completes a WRITE or SEND as soon as it has gone out.
 * Soft-iWARP does not restore the order, and Chelsio's provider does so only among signalled
 * requests. So there, only a READ's own completion proves that its data has come.
 */
static bool can_be_overtaken(const struct connection *connection, const struct send_slot *slot)
{
	return connection->link.info.is_iwarp && slot->request.opcode == IBV_WR_RDMA_READ;
}

static struct send_slot *queue_request(struct connection *connection, enum ibv_wr_opcode opcode,
				       struct ibv_sge span)
{
	struct sender *sender = &connection->sender;
	struct send_slot *slot = slot_at(sender, sender->queued);

	slot->spans[0] = span;
	slot->length = span.length;
	slot->should_notify = false;
	slot->request = (struct ibv_send_wr){
		.wr_id = sender->queued,
		.sg_list = slot->spans,
		.num_sge = 1,
		.opcode = opcode,
	};
	if (opcode == IBV_WR_SEND && span.length <= connection->queues.granted.inline_bytes)
		slot->request.send_flags = IBV_SEND_INLINE;
	if (can_be_overtaken(connection, slot))
		slot->request.send_flags = IBV_SEND_SIGNALED;
	if (sender->queued > sender->posted)
		slot_at(sender, sender->queued - 1)->request.next = &slot->request;
	sender->queued++;
	return slot;
}

static uint32_t slots_for_messages(const struct connection *connection)
{
	return connection->queues.granted.message_slots - LINK_SPARE_RECEIVES;
}

static void queue_send(struct connection *connection, struct rdma_header *header, size_t size)
{
	struct sender *sender = &connection->sender;

	*header = (struct rdma_header){0};
	queue_request(connection, IBV_WR_SEND,
		      mr_span(connection->buffers, header, (uint32_t)(sizeof(*header) + size)));
	if (sender->queued_header == NULL)
		sender->queued_header = header;
	sender->must_speak_first = false;
	sender->held.messages++;
	if (++sender->unsignalled.messages >= slots_for_messages(connection) / 2)
		signal_newest(sender);
}

/* A credit proves that the oldest message has arrived, so its buffer needs no completion. */
static struct rdma_header *next_message_buffer(const struct connection *connection)
{
	return connection_buffer(connection, connection_receive_count(connection) +
						     connection->sender.next_message);
}

void *sender_open_message(struct link *link)
{
	struct connection *connection = connection_of(link);
	const struct sender *sender = &connection->sender;

	if (sender->credits == 0 || sender->held.messages >= slots_for_messages(connection))
		return NULL;
	return next_message_buffer(connection) + 1;
}

void sender_send_message(struct link *link, size_t size)
{
	struct connection *connection = connection_of(link);
	struct sender *sender = &connection->sender;

	assert(size > 0 && size <= link->message_capacity);
	if (connection->traffic != TRAFFIC_RUNNING)
		return;
	assert(sender->credits > 0);
	assert(sender->held.messages < connection->queues.granted.message_slots);
	queue_send(connection, next_message_buffer(connection), size);
	sender->credits--;
	sender->next_message = (sender->next_message + 1) % connection->queue_params.message_count;
}

unsigned sender_room(struct link *link)
{
	struct connection *connection = connection_of(link);

	return connection->queues.granted.transfer_slots - connection->sender.held.transfers;
}

static void queue_transfer(struct connection *connection, enum ibv_wr_opcode opcode,
			   const struct link_transfer *transfer)
{
	struct sender *sender = &connection->sender;

	if (connection->traffic != TRAFFIC_RUNNING)
		return;
	assert(sender_room(&connection->link) > 0);

	struct send_slot *slot = queue_request(
		connection, opcode, mr_span(transfer->mr, transfer->data, transfer->length));

	slot->request.wr.rdma.remote_addr = transfer->peer_address;
	slot->request.wr.rdma.rkey = transfer->peer_key;
	slot->should_notify = transfer->notify;
	if (transfer->notify)
		sender->last_to_notify = slot;
	sender->held.transfers++;
	sender->unsignalled.transfers++;
	sender->unsignalled_bytes += transfer->length;
	if (sender->unsignalled.transfers >= connection->queues.granted.transfer_slots / 2 ||
	    (transfer->notify && sender->unsignalled_bytes >= NOTIFY_INTERVAL_BYTES))
		signal_newest(sender);
}

/* The write not yet posted that ends where this one begins, or NULL. */
static struct send_slot *find_adjacent(const struct sender *sender,
				       const struct link_transfer *transfer)
{
	struct send_slot *last = slot_at(sender, sender->queued - 1);
	const struct ibv_send_wr *request = &last->request;

	if (sender->queued == sender->posted || request->opcode != IBV_WR_RDMA_WRITE ||
	    request->num_sge == 0 || request->wr.rdma.rkey != transfer->peer_key ||
	    request->wr.rdma.remote_addr + last->length != transfer->peer_address)
		return NULL;
	return last;
}

/* Adjacent small writes share a request, which the peer's card acknowledges once. */
static bool merge_write(struct connection *connection, const struct link_transfer *transfer)
{
	struct send_slot *slot = find_adjacent(&connection->sender, transfer);

	if (slot == NULL || slot->should_notify || transfer->notify ||
	    (uint64_t)slot->length + transfer->length > MERGED_BYTES_MAX)
		return false;

	struct ibv_sge span = mr_span(transfer->mr, transfer->data, transfer->length);
	struct ibv_sge *last = &slot->spans[slot->request.num_sge - 1];

	if (last->lkey == span.lkey && last->addr + last->length == span.addr)
		last->length += span.length;
	else if ((uint32_t)slot->request.num_sge < connection->queues.granted.send_spans)
		slot->spans[slot->request.num_sge++] = span;
	else
		return false;
	slot->length += span.length;
	connection->sender.unsignalled_bytes += span.length;
	return true;
}

void sender_write(struct link *link, const struct link_transfer *transfer)
{
	if (!merge_write(connection_of(link), transfer))
		queue_transfer(connection_of(link), IBV_WR_RDMA_WRITE, transfer);
}

void sender_read(struct link *link, const struct link_transfer *transfer)
{
	queue_transfer(connection_of(link), IBV_WR_RDMA_READ, transfer);
}

static void signal_last_to_notify(struct sender *sender)
{
	if (sender->last_to_notify == slot_at(sender, sender->queued - 1))
		signal_newest(sender);
	else if (sender->last_to_notify != NULL)
		sender->last_to_notify->request.send_flags |= IBV_SEND_SIGNALED;
	sender->last_to_notify = NULL;
}

static void stamp_credits(struct connection *connection)
{
	struct rdma_header *header = connection->sender.queued_header;
	struct receiver *receiver = &connection->receiver;

	if (header == NULL)
		return;
	header->credits = htole16((uint16_t)receiver->owed_credits);
	header->spares = htole16((uint16_t)receiver->owed_spares);
	receiver->owed_credits = receiver->owed_spares = 0;
	connection->sender.queued_header = NULL;
}

/*
 * Soft-iWARP writes to its socket within the post, and raises SIGPIPE if the peer has gone. In the
 * library this is the program's thread, so the signal is blocked, and taken if it is new.
 */
static int post_without_sigpipe(struct ibv_qp *qp, struct ibv_send_wr *chain)
{
	struct ibv_send_wr *refused;
	sigset_t sigpipe, earlier, pending;

	sigemptyset(&sigpipe);
	sigaddset(&sigpipe, SIGPIPE);
	pthread_sigmask(SIG_BLOCK, &sigpipe, &earlier);

	bool was_pending = sigismember(&earlier, SIGPIPE) && sigpending(&pending) == 0 &&
			   sigismember(&pending, SIGPIPE);
	int err = ibv_post_send(qp, chain, &refused);

	if (!was_pending)
		sigtimedwait(&sigpipe, NULL, &(struct timespec){0});
	pthread_sigmask(SIG_SETMASK, &earlier, NULL);
	return err;
}

static void traffic_break(struct connection *connection, int code, const struct error *error);

static bool receiver_refill(struct connection *connection);

void sender_flush(struct link *link)
{
	struct connection *connection = connection_of(link);
	struct sender *sender = &connection->sender;
	struct ibv_send_wr *refused;
	struct error error;

	if (connection->traffic != TRAFFIC_RUNNING || sender->posted == sender->queued ||
	    sender->must_listen_first)
		return;
	/* Receives go first: the peer may use a credit the moment that it has it. */
	if (!receiver_refill(connection))
		return;
	stamp_credits(connection);
	signal_last_to_notify(sender);

	struct ibv_send_wr *chain = &slot_at(sender, sender->posted)->request;
	int err = connection->is_soft_iwarp && loop_is_embedded(connection->main_loop)
			  ? post_without_sigpipe(connection->queues.qp, chain)
			  : ibv_post_send(connection->queues.qp, chain, &refused);

	sender->posted = sender->queued;
	if (err != 0)
		traffic_break(connection,
			      strerror_call(-abs(err), "post to the RDMA device", &error), &error);
}

static void write_nothing(struct connection *connection, uint32_t key, uint64_t address)
{
	if (connection->traffic != TRAFFIC_RUNNING || sender_room(&connection->link) == 0)
		return;

	struct send_slot *slot = queue_request(connection, IBV_WR_RDMA_WRITE, (struct ibv_sge){0});

	slot->request.num_sge = 0; /* some cards take a length of 0 for 2 GiB */
	slot->request.wr.rdma.rkey = key;
	slot->request.wr.rdma.remote_addr = address;
	connection->sender.held.transfers++;
	signal_newest(&connection->sender);
	sender_flush(&connection->link);
}

/* Posts an RDMA WRITE of no bytes, if there is room. */
static void sender_write_nothing(struct connection *connection)
{
	/* No key is checked for an empty write, but some iWARP cards give 0 a special meaning. */
	write_nothing(connection, 1, 0);
}

/* Just past the latest write that still holds its slot, or 0. */
static uint64_t end_of_writes(const struct sender *sender)
{
	for (uint64_t end = sender->queued; end > sender->retired; end--)
		if (slot_at(sender, end - 1)->request.opcode == IBV_WR_RDMA_WRITE)
			return end;
	return 0;
}

bool sender_drain(struct link *link)
{
	struct connection *connection = connection_of(link);
	struct sender *sender = &connection->sender;

	if (sender->drain_end == 0)
		sender->drain_end = end_of_writes(sender);
	if (sender->retired >= sender->drain_end) {
		sender->drain_end = 0;
		return true;
	}

	const struct ibv_send_wr *last = &slot_at(sender, sender->drain_end - 1)->request;

	/* Only the completion of a signalled request tells that those before it are done. */
	if (sender->signalled < sender->drain_end)
		write_nothing(connection, last->wr.rdma.rkey, last->wr.rdma.remote_addr);
	return false;
}

static void queue_bare_header(struct connection *connection)
{
	struct sender *sender = &connection->sender;
	struct rdma_header *headers =
		connection_buffer(connection, connection_receive_count(connection) +
						      connection->queue_params.message_count);

	/* The last slot stays for a message that the user may have open. */
	if (sender->spares == 0 ||
	    sender->held.messages + 1 >= connection->queues.granted.message_slots)
		return;
	queue_send(connection, &headers[sender->next_bare_header], 0);
	sender->spares--;
	sender->next_bare_header = (sender->next_bare_header + 1) % LINK_SPARE_RECEIVES;
}

/* Sends a bare header, if the peer needs one. */
static void sender_return_credits(struct connection *connection)
{
	struct sender *sender = &connection->sender;
	/* One credit can always wait for the answer to its message. */
	uint64_t threshold = max_u64(2, connection->queue_params.message_count / 2);

	if (connection->receiver.owed_credits < threshold && !sender->must_speak_first)
		return;
	if (sender->queued_header == NULL)
		queue_bare_header(connection);
	sender_flush(&connection->link);
}

/* False if the peer returns more than it was given. */
static bool sender_take_credits(struct connection *connection, const struct rdma_header *header)
{
	struct sender *sender = &connection->sender;

	sender->credits += le16toh(header->credits);
	sender->spares += le16toh(header->spares);
	return sender->credits <= connection->queue_params.message_count &&
	       sender->spares <= LINK_SPARE_RECEIVES;
}

static bool is_oldest_done(const struct connection *connection)
{
	const struct sender *sender = &connection->sender;
	bool needs_own = can_be_overtaken(connection, slot_at(sender, sender->retired));

	return sender->retired < (needs_own ? sender->reads_completed : sender->completed);
}

/* Frees the slots that this one's completion proves to be done, and tells the user. */
static void sender_retire(struct connection *connection, uint64_t sequence)
{
	struct sender *sender = &connection->sender;

	assert(sequence < sender->posted);
	sender->completed = max_u64(sender->completed, sequence + 1);
	if (slot_at(sender, sequence)->request.opcode == IBV_WR_RDMA_READ)
		sender->reads_completed = sequence + 1;
	while (is_oldest_done(connection) && connection->traffic == TRAFFIC_RUNNING) {
		const struct send_slot *slot = slot_at(sender, sender->retired++);

		if (slot->request.opcode == IBV_WR_SEND)
			sender->held.messages--;
		else
			sender->held.transfers--;
		if (slot->should_notify)
			connection->user->transferred(connection->user_context);
	}
}

static void sender_describe(const struct connection *connection, uint64_t sequence, char *text,
			    size_t size)
{
	const struct send_slot *slot = slot_at(&connection->sender, sequence);
	const struct ibv_send_wr *request = &slot->request;

	if (request->opcode == IBV_WR_SEND)
		text_format(text, size, "a SEND of %u bytes", slot->length);
	else
		text_format(text, size, "an RDMA %s of %u bytes at address %#llx",
			    request->opcode == IBV_WR_RDMA_READ ? "READ" : "WRITE", slot->length,
			    (unsigned long long)request->wr.rdma.remote_addr);
}

/* Soft-iWARP answers a connect before it starts to watch the socket. */

#define FIRST_DELAY (20 * MILLISECOND)
#define LAST_DELAY (5 * SECOND)

static void on_silence(struct timer *timer)
{
	struct connection *connection = container_of(timer, struct connection, nudge.timer);
	struct nudge *nudge = &connection->nudge;

	sender_write_nothing(connection);
	nudge->delay *= 2;
	if (nudge->delay <= LAST_DELAY)
		timer_start(timer, connection->loop, nudge->delay);
}

/* On the user's loop. */
static void nudge_start(struct connection *connection)
{
	connection->nudge = (struct nudge){.timer.expired = on_silence, .delay = FIRST_DELAY};
	timer_start(&connection->nudge.timer, connection->loop, FIRST_DELAY);
}

static void nudge_stop(struct nudge *nudge)
{
	timer_stop(&nudge->timer);
}

/* The receive queue, and the completions of both queues. */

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

/* Posts the emptied receives again. Breaks the link if it cannot. */
static bool receiver_refill(struct connection *connection)
{
	struct error error;
	int err = connection->receiver.emptied != NULL ? post_emptied(connection, &error) : 0;

	if (err < 0)
		traffic_break(connection, err, &error);
	return err == 0;
}

/* Ends all traffic. The user hears of it later in this turn. */
static void traffic_break(struct connection *connection, int code, const struct error *error)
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
