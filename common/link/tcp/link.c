#include <stdlib.h>

#include "common/link/tcp/tcp.h"

static unsigned tcp_room(struct link *link)
{
	const struct tcp_transfers *transfers = &tcp_link_of(link)->transfers;

	return transfers->limit - (unsigned)(transfers->queued - transfers->retired);
}

/* Whether the user may be waiting for room or for a message buffer. */
static bool is_short(struct tcp_link *tcp)
{
	return tcp_room(&tcp->link) < LINK_ROOM_MIN || tcp_next_message(&tcp->sender) == NULL;
}

/* Frees the room of completed transfers. True if it stopped at one that the user must hear of. */
static bool retire_until_notice(struct tcp_transfers *transfers)
{
	for (; transfers->retired < transfers->completed; transfers->retired++)
		if (transfers->ring[transfers->retired % TCP_READS_MAX].notify)
			return true;
	return false;
}

static uint64_t freed_count(const struct tcp_link *tcp)
{
	return tcp->transfers.retired + tcp->sender.sent_message_count;
}

static bool has_news_of_room(const struct tcp_link *tcp)
{
	return tcp->may_be_awaited && freed_count(tcp) != tcp->reported_freed_count;
}

static void report_progress(struct tcp_link *tcp)
{
	/* What the callbacks themselves send is reported in a later run. */
	uint64_t completed = tcp->transfers.completed;

	while (retire_until_notice(&tcp->transfers) && tcp->transfers.retired < completed) {
		tcp->transfers.retired++;
		tcp->user->transferred(tcp->user_context);
	}
	if (has_news_of_room(tcp)) {
		tcp->reported_freed_count = freed_count(tcp);
		tcp->may_be_awaited = is_short(tcp);
		tcp->user->writable(tcp->user_context);
	}
}

static void tcp_stop(struct link *link)
{
	struct tcp_link *tcp = tcp_link_of(link);

	watch_stop(&tcp->watch);
	task_cancel(&tcp->run_task);
	tcp->loop = NULL;
}

static void run(struct tcp_link *tcp)
{
	tcp_receive(tcp);
	tcp_send(tcp);
	report_progress(tcp);

	bool has_more_input = tcp->receiver.may_have_input && !tcp->receiver.has_ended;

	if (tcp->failure < 0 && !has_more_input) {
		tcp_stop(&tcp->link);
		shutdown(tcp->fd, SHUT_RDWR);
		tcp->user->broken(tcp->user_context, tcp->failure, &tcp->error);
	} else if (has_more_input) {
		loop_yield(tcp->loop, &tcp->run_task);
	}
}

static void on_run_task(struct task *task)
{
	run(container_of(task, struct tcp_link, run_task));
}

static void on_ready(struct watch *watch, unsigned events)
{
	struct tcp_link *tcp = container_of(watch, struct tcp_link, watch);

	if (events & (POLLRDHUP | POLLHUP | POLLERR))
		tcp->receiver.is_closing = true;
	if ((events & POLLIN) || tcp->receiver.is_closing)
		tcp->receiver.may_have_input = true;
	if (events & POLLOUT)
		tcp->sender.is_blocked = false;
	run(tcp);
}

/* Within this turn only once, or a user that always has more to send would keep the loop. */
static void run_soon(struct tcp_link *tcp)
{
	if (tcp->last_deferral_time == loop_now(tcp->loop))
		loop_yield(tcp->loop, &tcp->run_task);
	else
		loop_defer(tcp->loop, &tcp->run_task);
	tcp->last_deferral_time = loop_now(tcp->loop);
}

static void tcp_start(struct link *link, struct loop *loop, const struct link_user *user,
		      void *context)
{
	struct tcp_link *tcp = tcp_link_of(link);

	tcp->loop = loop;
	tcp->user = user;
	tcp->user_context = context;
	tcp->run_task.run = on_run_task;
	tcp->watch.ready = on_ready;
	watch_start(&tcp->watch, loop, tcp->fd, POLLIN | POLLOUT | POLLRDHUP);
}

static void *tcp_open_message(struct link *link)
{
	return tcp_next_message(&tcp_link_of(link)->sender);
}

static void note_shortage(struct tcp_link *tcp)
{
	if (tcp->may_be_awaited || !is_short(tcp))
		return;
	tcp->may_be_awaited = true;
	tcp->reported_freed_count = freed_count(tcp);
}

static void tcp_send_message(struct link *link, size_t size)
{
	struct tcp_link *tcp = tcp_link_of(link);

	assert(size <= link->message_capacity);
	if (tcp->failure < 0)
		return;
	tcp_queue_message(&tcp->sender, size);
	note_shortage(tcp);
}

static void queue_transfer(struct tcp_link *tcp, enum tcp_frame_type type,
			   const struct link_transfer *transfer)
{
	if (tcp->failure < 0)
		return;
	tcp_queue_transfer(tcp, type, transfer);
	note_shortage(tcp);
}

static void tcp_write(struct link *link, const struct link_transfer *transfer)
{
	queue_transfer(tcp_link_of(link), TCP_FRAME_WRITE, transfer);
}

static void tcp_read(struct link *link, const struct link_transfer *transfer)
{
	queue_transfer(tcp_link_of(link), TCP_FRAME_READ, transfer);
}

static void tcp_flush(struct link *link)
{
	struct tcp_link *tcp = tcp_link_of(link);

	if (tcp->loop == NULL)
		return;
	tcp_send(tcp);
	if (retire_until_notice(&tcp->transfers) || has_news_of_room(tcp) || tcp->failure < 0)
		run_soon(tcp);
}

int tcp_link_equip(struct tcp_link *tcp, const struct link_setup *setup, struct error *error)
{
	tcp->link.message_capacity = setup->queue_params.message_bytes - LINK_MESSAGE_OVERHEAD;
	tcp->owns_pd = setup->pd == NULL;
	tcp->link.pd = tcp->owns_pd ? tcp_pd_create() : setup->pd;
	tcp_sender_init(tcp, &setup->queue_params);
	return tcp_receiver_init(&tcp->receiver, tcp->link.message_capacity, error);
}

static void tcp_reject(struct link *link, const char *reason)
{
	tcp_socket_answer(tcp_link_of(link)->fd, reason);
}

static int tcp_accept(struct link *link, const struct link_setup *setup, struct error *error)
{
	struct tcp_link *tcp = tcp_link_of(link);
	int err = tcp_link_equip(tcp, setup, error);

	if (err < 0) {
		tcp_reject(link, "the server is out of descriptors or memory; see its log");
		return err;
	}
	err = tcp_socket_answer(tcp->fd, NULL);
	return err < 0 ? tcp_socket_explain(err, error) : 0;
}

static void tcp_disconnect(struct link *link)
{
	shutdown(tcp_link_of(link)->fd, SHUT_RDWR);
}

static void tcp_destroy(struct link *link, struct wait_group *group)
{
	struct tcp_link *tcp = tcp_link_of(link);

	assert(tcp->loop == NULL);
	watch_stop(&tcp->watch);
	timer_stop(&tcp->patience);
	/* The peer hears of it now, though io_uring or a child may hold the socket for longer. */
	tcp_disconnect(link);
	fd_close(&tcp->fd);
	tcp_receiver_destroy(&tcp->receiver);
	tcp_sender_destroy(&tcp->sender);
	if (tcp->owns_pd)
		tcp_pd_destroy(link->pd);
	free(tcp);
}

static const struct link_request_ops request_ops = {tcp_accept, tcp_reject};
static const struct link_ops tcp_ops = {
	.disconnect = tcp_disconnect,
	.destroy = tcp_destroy,
	.start = tcp_start,
	.stop = tcp_stop,
	.room = tcp_room,
	.open_message = tcp_open_message,
	.send_message = tcp_send_message,
	.write = tcp_write,
	.read = tcp_read,
	.flush = tcp_flush,
};

struct tcp_link *tcp_link_create(int fd, const struct sockaddr_storage *peer)
{
	struct tcp_link *tcp = allocate(sizeof(*tcp));

	tcp->link.ops = &tcp_ops;
	tcp->link.request_ops = &request_ops;
	tcp->link.info = (struct link_info){.kind = LINK_TCP, .peer = *peer};
	tcp->fd = fd;
	tcp->receiver.inbox_fd = -1;
	tcp_socket_tune(fd);
	return tcp;
}
