#include "common/cli/doctor/loopback.h"

#include "common/base/quantity.h"
#include "common/wire/self_test.h"

#define TIMEOUT (20 * SECOND)

struct end {
	struct loopback *loopback;
	struct ctrl_msgs msgs;
	struct self_test *test;
};

/* One connection, which tests one layout. */
struct loopback {
	struct loop *loop;
	enum wire_layout layout;
	struct end asker, answerer;
	struct wait_group closing;
	struct timer deadline;
	bool has_connected, has_finished;
	struct link_info info;
	int result;
	struct error error;
};

static void finish(void *context, int result, const struct error *error)
{
	struct loopback *loopback = ((struct end *)context)->loopback;

	if (loopback->has_finished)
		return;
	loopback->has_finished = true;
	loopback->result = result;
	loopback->error = *error;
	loop_stop(loopback->loop);
}

static void on_deadline(struct timer *timer)
{
	struct loopback *loopback = container_of(timer, struct loopback, deadline);
	struct error error;

	finish(&loopback->asker,
	       error_set(&error, -ETIMEDOUT, "nothing came back within %s; see 'dmesg'",
			 duration_text(TIMEOUT).text),
	       &error);
}

static void on_control_failed(struct ctrl_msgs *msgs, int code, const struct error *error)
{
	finish(container_of(msgs, struct end, msgs), code, error);
}

static int on_received(struct ctrl_msgs *msgs, enum wire_type type, const void *message,
		       size_t size, struct error *error)
{
	struct end *end = container_of(msgs, struct end, msgs);

	if (end->test != NULL)
		return self_test_receive(end->test, type, message, error);

	int err = type == WIRE_TEST ? self_test_check_request(message, error)
				    : wire_violation(error, "a message out of turn");

	if (err == 0)
		end->test = self_test_answer(&(struct self_test_setup){msgs, finish, end}, message);
	return err;
}

static void on_connected(void *context)
{
	struct end *end = context;
	struct loopback *loopback = end->loopback;

	if (loopback->has_finished)
		return;
	ctrl_msg_start(&end->msgs);
	if (end != &loopback->asker)
		return;
	loopback->has_connected = true;
	loopback->info = end->msgs.link->info;
	end->test = self_test_ask(&(struct self_test_setup){&end->msgs, finish, end},
				  loopback->layout, self_test_bytes());
}

/* The link's queues are as deep as those of the smallest I/O queue. */
static struct link_setup setup_of(struct end *end)
{
	static const struct link_owner owner = {on_connected, finish};

	return (struct link_setup){
		.queue_params = wire_io_queue_params_min, .owner = &owner, .context = end};
}

static void on_request(void *context, struct link *link,
		       const uint8_t private_data[LINK_PRIVATE_DATA_BYTES])
{
	struct loopback *loopback = context;
	struct end *end = &loopback->answerer;
	struct link_setup setup = setup_of(end);
	struct error error;

	if (loopback->has_finished || end->msgs.link != NULL) {
		link_reject(link, "this port belongs to a self-test; check the port");
		link_destroy(link, &loopback->closing);
		return;
	}
	end->msgs.link = link;

	int err = link_accept(link, &setup, &error);

	if (err == 0)
		on_connected(end);
	else if (err != -EINPROGRESS)
		finish(end, err, &error);
}

static void run_round(struct loopback *loopback, const struct sockaddr_storage *address)
{
	static const uint8_t private_data[LINK_PRIVATE_DATA_BYTES];
	struct link_setup setup = setup_of(&loopback->asker);
	struct link_route route = {.source = *address, .tos = -1};
	struct link_listener *listener;

	loopback->result = rdma_transport.listen(loopback->loop, address, on_request, loopback,
						 &listener, &loopback->error);
	if (loopback->result < 0)
		return;
	route.peer = listener->bound;
	loopback->result = rdma_transport.connect(loopback->loop, &route, private_data, &setup,
						  &loopback->asker.msgs.link, &loopback->error);
	if (loopback->result == 0) {
		timer_start(&loopback->deadline, loopback->loop, TIMEOUT);
		loop_run(loopback->loop);
		timer_stop(&loopback->deadline);
	}
	loopback->has_finished = true;
	listener->destroy(listener, &loopback->closing);
	self_test_end(loopback->asker.test, &loopback->closing);
	self_test_end(loopback->answerer.test, &loopback->closing);
	loopback->asker.test = loopback->answerer.test = NULL;
	ctrl_msg_stop(&loopback->answerer.msgs);
	wait_group_await(&loopback->closing, loopback->loop);
	ctrl_msg_close(&loopback->asker.msgs, &loopback->closing);
	ctrl_msg_close(&loopback->answerer.msgs, &loopback->closing);
	wait_group_await(&loopback->closing, loopback->loop);
}

static void test_layout(struct loopback *loopback, struct loop *loop, enum wire_layout layout,
			const struct sockaddr_storage *address)
{
	static const struct ctrl_msg_events events = {on_received, on_control_failed};

	*loopback = (struct loopback){
		.loop = loop,
		.layout = layout,
		.asker.loopback = loopback,
		.answerer.loopback = loopback,
		.deadline.expired = on_deadline,
	};
	ctrl_msg_init(&loopback->asker.msgs, loop, &events);
	ctrl_msg_init(&loopback->answerer.msgs, loop, &events);
	run_round(loopback, address);
}

void check_loopback(struct findings *findings, const struct sockaddr_storage *address)
{
	struct address host = address_of_socket(LINK_RDMA, address);
	struct loopback loopback = {0};
	struct loop *loop = NULL;

	loopback.result = loop_create(&loop, &loopback.error);
	for (unsigned layout = 0; layout < WIRE_LAYOUT_COUNT && loopback.result == 0; layout++)
		test_layout(&loopback, loop, layout, address);
	loop_destroy(loop);
	if (loopback.result == 0)
		finding(findings, SEVERITY_OK, "data_path",
			"%s, connected to itself at %s: " SELF_TEST_PASSED, loopback.info.device,
			host.host, size_text(self_test_bytes()).text);
	else if (loopback.has_connected && loopback.result != -ENOMEM)
		finding(findings, SEVERITY_FAILURE, "data_path",
			"%s, connected to itself at %s: %s", loopback.info.device, host.host,
			loopback.error.text);
	else /* Not every card can connect to itself. */
		finding(findings, SEVERITY_WARNING, "data_path",
			"not tested at %s, so try 'rdma-nbd-client doctor' with a server's "
			"address. The test says: %s",
			host.host, loopback.error.text);
}
