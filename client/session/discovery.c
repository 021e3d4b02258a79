#include "client/session/discovery.h"

#include <string.h>

#include "common/base/log.h"
#include "common/disk/stats.h"

#define RETRY_PAUSE (250 * MILLISECOND)

enum {
	EXPORTS_MAX = 65536,
	SMALL_ECHO_COUNT = 50,
	LARGE_ECHO_COUNT = 420, /* 4 MiB */
};

struct discovery {
	struct ctrl_conn ctrl;
	struct loop *main_loop;
	struct destination *destination;
	const struct ctrl_conn_events *events;
	uint64_t give_up_at;
	struct timer retry;
	bool may_retry;
	struct task close;
	struct wait_group closing;
	bool is_closed;
	bool has_said_why;
	bool is_answered;
	unsigned answer_count;
	int result;
	struct error *error;

	void (*each)(void *context, const struct wire_export *export);
	void *context;

	struct echo_report *report;
	uint64_t asked_at;
	struct histogram round_trips;

	enum wire_layout layout;
	struct self_test *test;
};

static void ask(struct timer *timer)
{
	struct discovery *discovery = container_of(timer, struct discovery, retry);

	discovery->is_closed = false;
	ctrl_conn_start(&discovery->ctrl, discovery->main_loop, discovery->destination,
			CONNECT_TIMEOUT_DEFAULT, discovery->events, discovery);
}

static void retry_or_stop(struct discovery *discovery)
{
	if (!discovery->may_retry) {
		loop_stop(discovery->main_loop);
		return;
	}
	if (!discovery->has_said_why)
		log_info("waiting for %s", discovery->error->text);
	discovery->has_said_why = true;
	timer_start(&discovery->retry, discovery->main_loop, RETRY_PAUSE);
}

static void close_ctrl_conn(struct task *task)
{
	struct discovery *discovery = container_of(task, struct discovery, close);

	if (discovery->closing.count == 0 && !discovery->is_closed) {
		discovery->is_closed = true;
		ctrl_conn_end(&discovery->ctrl, &discovery->closing);
	}
	if (discovery->closing.count == 0)
		retry_or_stop(discovery);
}

static void on_failed(void *context, int code, const struct error *error)
{
	struct discovery *discovery = context;

	discovery->may_retry = error->class != ERROR_DENIED &&
			       discovery->ctrl.state != CTRL_CONN_READY &&
			       loop_now(discovery->main_loop) < discovery->give_up_at;
	*discovery->error = *error;
	error_prefix(discovery->error, code, "%s",
		     address_text(&discovery->destination->address).text);
	discovery->result = discovery->is_answered ? 0 : code;
	self_test_end(discovery->test, &discovery->closing);
	close_ctrl_conn(&discovery->close);
}

/* A control connection closes only through its failure path, so success goes that way too. */
static int conclude(struct discovery *discovery, struct error *error)
{
	discovery->is_answered = true;
	return error_set(error, -ECANCELED, "done");
}

static int run(struct discovery *discovery)
{
	discovery->retry.expired = ask;
	discovery->close.run = close_ctrl_conn;
	discovery->closing.task = &discovery->close;
	timer_start(&discovery->retry, discovery->main_loop, 0);
	loop_run(discovery->main_loop);
	return discovery->result;
}

static void begin_list(void *context)
{
	struct discovery *discovery = context;

	ctrl_conn_send_name(&discovery->ctrl, WIRE_LIST, "");
}

static int on_listed(void *context, enum wire_type type, const void *message, size_t size,
		     struct error *error)
{
	struct discovery *discovery = context;
	const struct wire_export *export = message;

	if (type == WIRE_PONG)
		return 0;
	if (type != WIRE_EXPORT || ++discovery->answer_count > EXPORTS_MAX)
		return wire_violation(error, "something other than a list of exports");
	if (export->name[0] == '\0')
		return conclude(discovery, error);
	discovery->each(discovery->context, export);
	ctrl_conn_send_name(&discovery->ctrl, WIRE_LIST, export->name);
	return 0;
}

int discovery_list(struct loop *main_loop, struct destination *destination, uint64_t wait,
		   void (*each)(void *context, const struct wire_export *export), void *context,
		   struct error *error)
{
	static const struct ctrl_conn_events events = {begin_list, on_listed, on_failed};
	struct discovery discovery = {
		.main_loop = main_loop,
		.destination = destination,
		.events = &events,
		.give_up_at = time_add(clock_now(), wait),
		.error = error,
		.each = each,
		.context = context,
	};

	return run(&discovery);
}

static void send_echo(void *context)
{
	struct discovery *discovery = context;
	struct wire_header small = wire_header(WIRE_ECHO, 0);

	discovery->asked_at = clock_now();
	if (discovery->answer_count < SMALL_ECHO_COUNT)
		ctrl_msg_send(&discovery->ctrl.msgs, &small, sizeof(small));
	else
		ctrl_conn_send_echo(&discovery->ctrl);
}

static int on_echoed(void *context, enum wire_type type, const void *message, size_t size,
		     struct error *error)
{
	struct discovery *discovery = context;
	struct echo_report *report = discovery->report;
	uint64_t round_trip = clock_now() - discovery->asked_at;

	if (type == WIRE_PONG)
		return 0;
	if (discovery->answer_count++ < SMALL_ECHO_COUNT) {
		histogram_add(&discovery->round_trips, round_trip);
	} else if (ctrl_conn_check_echo(message, size, error) == 0) {
		report->bytes += size;
		report->transfer_time += round_trip;
	} else {
		return -EPROTO;
	}
	if (discovery->answer_count < SMALL_ECHO_COUNT + LARGE_ECHO_COUNT) {
		send_echo(discovery);
		return 0;
	}
	report->info = discovery->ctrl.msgs.link->info;
	report->round_trip = histogram_percentile(&discovery->round_trips, 0.5);
	return conclude(discovery, error);
}

int discovery_echo(struct loop *main_loop, struct destination *destination,
		   struct echo_report *report, struct error *error)
{
	static const struct ctrl_conn_events events = {send_echo, on_echoed, on_failed};
	struct discovery discovery = {
		.main_loop = main_loop,
		.destination = destination,
		.events = &events,
		.error = error,
		.report = report,
	};

	*report = (struct echo_report){0};
	return run(&discovery);
}

static void on_tested(void *context, int result, const struct error *cause)
{
	struct discovery *discovery = context;
	struct error error = *cause;

	ctrl_conn_fail(&discovery->ctrl, result < 0 ? result : conclude(discovery, &error), &error);
}

static void begin_self_test(void *context)
{
	struct discovery *discovery = context;
	struct self_test_setup setup = {&discovery->ctrl.msgs, on_tested, discovery};

	discovery->test = self_test_ask(&setup, discovery->layout, self_test_bytes());
}

static int on_test_message(void *context, enum wire_type type, const void *message, size_t size,
			   struct error *error)
{
	struct discovery *discovery = context;

	return type == WIRE_PONG ? 0 : self_test_receive(discovery->test, type, message, error);
}

int discovery_self_test(struct loop *main_loop, struct destination *destination,
			enum wire_layout layout, struct error *error)
{
	static const struct ctrl_conn_events events = {begin_self_test, on_test_message, on_failed};
	struct discovery discovery = {
		.main_loop = main_loop,
		.destination = destination,
		.events = &events,
		.error = error,
		.layout = layout,
	};

	return run(&discovery);
}
