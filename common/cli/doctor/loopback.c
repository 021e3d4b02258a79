#include "common/cli/doctor/loopback.h"

#include "common/base/quantity.h"
#include "common/wire/self_test.h"

#define TIMEOUT (20 * SECOND)

struct end {
	struct loopback *loopback;
	struct channel channel;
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
	struct link_facts facts;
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

static void on_channel_failed(struct channel *channel, int code, const struct error *error)
{
	finish(container_of(channel, struct end, channel), code, error);
}

static int on_received(struct channel *channel, enum wire_type type, const void *message,
		       size_t size, struct error *error)
{
	struct end *end = container_of(channel, struct end, channel);

	if (end->test != NULL)
		return self_test_receive(end->test, type, message, error);

	int err = type == WIRE_TEST ? self_test_check_request(message, error)
				    : wire_violation(error, "a message out of turn");

	if (err == 0)
		end->test =
			self_test_answer(&(struct self_test_setup){channel, finish, end}, message);
	return err;
}

static void on_connected(void *context)
{
	struct end *end = context;
	struct loopback *loopback = end->loopback;

	if (loopback->has_finished)
		return;
	channel_start(&end->channel);
	if (end != &loopback->asker)
		return;
	loopback->has_connected = true;
	loopback->facts = end->channel.link->facts;
	end->test = self_test_ask(&(struct self_test_setup){&end->channel, finish, end},
				  loopback->layout, self_test_bytes());
}

/* With queues as deep as a lane's. */
static struct link_setup setup_of(struct end *end)
{
	static const struct link_owner owner = {on_connected, finish};

	return (struct link_setup){.shape = wire_lane_shape_min, .owner = &owner, .context = end};
}

static void on_request(void *context, struct link *link,
		       const uint8_t greeting[LINK_GREETING_BYTES])
{
	struct loopback *loopback = context;
	struct end *end = &loopback->answerer;
	struct link_setup setup = setup_of(end);
	struct error error;

	if (loopback->has_finished || end->channel.link != NULL) {
		link_reject(link, "this port belongs to a self-test; check the port");
		link_destroy(link, &loopback->closing);
		return;
	}
	end->channel.link = link;

	int err = link_accept(link, &setup, &error);

	if (err == 0)
		on_connected(end);
	else if (err != -EINPROGRESS)
		finish(end, err, &error);
}

static void run_round(struct loopback *loopback, const struct sockaddr_storage *address)
{
	static const uint8_t greeting[LINK_GREETING_BYTES];
	struct link_setup setup = setup_of(&loopback->asker);
	struct link_route route = {.source = *address, .tos = -1};
	struct link_listener *listener;

	loopback->result = rdma_transport.listen(loopback->loop, address, on_request, loopback,
						 &listener, &loopback->error);
	if (loopback->result < 0)
		return;
	route.peer = listener->bound;
	loopback->result = rdma_transport.connect(loopback->loop, &route, greeting, &setup,
						  &loopback->asker.channel.link, &loopback->error);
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
	channel_stop(&loopback->answerer.channel);
	wait_group_await(&loopback->closing, loopback->loop);
	channel_close(&loopback->asker.channel, &loopback->closing);
	channel_close(&loopback->answerer.channel, &loopback->closing);
	wait_group_await(&loopback->closing, loopback->loop);
}

static void test_layout(struct loopback *loopback, struct loop *loop, enum wire_layout layout,
			const struct sockaddr_storage *address)
{
	static const struct channel_events events = {on_received, on_channel_failed};

	*loopback = (struct loopback){
		.loop = loop,
		.layout = layout,
		.asker.loopback = loopback,
		.answerer.loopback = loopback,
		.deadline.expired = on_deadline,
	};
	channel_init(&loopback->asker.channel, loop, &events);
	channel_init(&loopback->answerer.channel, loop, &events);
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
		finding(findings, VERDICT_OK, "data_path",
			"%s, connected to itself at %s: " SELF_TEST_PASSED, loopback.facts.device,
			host.host, size_text(self_test_bytes()).text);
	else if (loopback.has_connected && loopback.result != -ENOMEM)
		finding(findings, VERDICT_FAILURE, "data_path", "%s, connected to itself at %s: %s",
			loopback.facts.device, host.host, loopback.error.text);
	else /* Not every card can connect to itself. */
		finding(findings, VERDICT_WARNING, "data_path",
			"not tested at %s, so try 'rdma-nbd-client doctor' with a server's "
			"address. "
			"The test says: %s",
			host.host, loopback.error.text);
}
