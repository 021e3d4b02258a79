#include "client/lib/discovery.h"

#include <string.h>

#include "common/base/log.h"
#include "common/stats.h"

#define RETRY_PAUSE (250 * MILLISECOND)

enum {
	EXPORTS_MAX = 65536,
	SMALL_ECHO_COUNT = 50,
	LARGE_ECHO_COUNT = 420, /* 4 MiB */
};

struct inquiry {
	struct dialogue dialogue;
	struct loop *home;
	struct destination *destination;
	const struct dialogue_events *events;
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
	struct inquiry *inquiry = container_of(timer, struct inquiry, retry);

	inquiry->is_closed = false;
	dialogue_start(&inquiry->dialogue, inquiry->home, inquiry->destination,
		       CONNECT_TIMEOUT_DEFAULT, inquiry->events, inquiry);
}

static void retry_or_stop(struct inquiry *inquiry)
{
	if (!inquiry->may_retry) {
		loop_stop(inquiry->home);
		return;
	}
	if (!inquiry->has_said_why)
		log_info("waiting for %s", inquiry->error->text);
	inquiry->has_said_why = true;
	timer_start(&inquiry->retry, inquiry->home, RETRY_PAUSE);
}

static void close_dialogue(struct task *task)
{
	struct inquiry *inquiry = container_of(task, struct inquiry, close);

	if (inquiry->closing.count == 0 && !inquiry->is_closed) {
		inquiry->is_closed = true;
		dialogue_end(&inquiry->dialogue, &inquiry->closing);
	}
	if (inquiry->closing.count == 0)
		retry_or_stop(inquiry);
}

static void on_failed(void *context, int code, const struct error *error)
{
	struct inquiry *inquiry = context;

	inquiry->may_retry = code != -EACCES && inquiry->dialogue.state != DIALOGUE_READY &&
			     loop_now(inquiry->home) < inquiry->give_up_at;
	*inquiry->error = *error;
	error_prefix(inquiry->error, code, "%s", address_text(&inquiry->destination->address).text);
	inquiry->result = inquiry->is_answered ? 0 : code;
	self_test_end(inquiry->test, &inquiry->closing);
	close_dialogue(&inquiry->close);
}

/* A dialogue has one way out, so success takes it too. */
static int conclude(struct inquiry *inquiry, struct error *error)
{
	inquiry->is_answered = true;
	return error_set(error, -ECANCELED, "done");
}

static int run(struct inquiry *inquiry)
{
	inquiry->retry.expired = ask;
	inquiry->close.run = close_dialogue;
	inquiry->closing.task = &inquiry->close;
	timer_start(&inquiry->retry, inquiry->home, 0);
	loop_run(inquiry->home);
	return inquiry->result;
}

static void begin_list(void *context)
{
	struct inquiry *inquiry = context;

	dialogue_send_name(&inquiry->dialogue, WIRE_LIST, "");
}

static int on_listed(void *context, enum wire_type type, const void *message, size_t size,
		     struct error *error)
{
	struct inquiry *inquiry = context;
	const struct wire_export *export = message;

	if (type == WIRE_PONG)
		return 0;
	if (type != WIRE_EXPORT || ++inquiry->answer_count > EXPORTS_MAX)
		return wire_violation(error, "something other than a list of exports");
	if (export->name[0] == '\0')
		return conclude(inquiry, error);
	inquiry->each(inquiry->context, export);
	dialogue_send_name(&inquiry->dialogue, WIRE_LIST, export->name);
	return 0;
}

int inquire_exports(struct loop *home, struct destination *destination, uint64_t wait,
		    void (*each)(void *context, const struct wire_export *export), void *context,
		    struct error *error)
{
	static const struct dialogue_events events = {begin_list, on_listed, on_failed};
	struct inquiry inquiry = {
		.home = home,
		.destination = destination,
		.events = &events,
		.give_up_at = time_add(clock_now(), wait),
		.error = error,
		.each = each,
		.context = context,
	};

	return run(&inquiry);
}

static void send_echo(void *context)
{
	struct inquiry *inquiry = context;
	struct wire_header small = wire_header(WIRE_ECHO, 0);

	inquiry->asked_at = clock_now();
	if (inquiry->answer_count < SMALL_ECHO_COUNT)
		channel_send(&inquiry->dialogue.channel, &small, sizeof(small));
	else
		dialogue_send_echo(&inquiry->dialogue);
}

static int on_echoed(void *context, enum wire_type type, const void *message, size_t size,
		     struct error *error)
{
	struct inquiry *inquiry = context;
	struct echo_report *report = inquiry->report;
	uint64_t round_trip = clock_now() - inquiry->asked_at;

	if (type == WIRE_PONG)
		return 0;
	if (inquiry->answer_count++ < SMALL_ECHO_COUNT) {
		histogram_add(&inquiry->round_trips, round_trip);
	} else if (dialogue_check_echo(message, size, error) == 0) {
		report->bytes += size;
		report->transfer_time += round_trip;
	} else {
		return -EPROTO;
	}
	if (inquiry->answer_count < SMALL_ECHO_COUNT + LARGE_ECHO_COUNT) {
		send_echo(inquiry);
		return 0;
	}
	report->facts = inquiry->dialogue.channel.link->facts;
	report->round_trip = histogram_percentile(&inquiry->round_trips, 0.5);
	return conclude(inquiry, error);
}

int inquire_echo(struct loop *home, struct destination *destination, struct echo_report *report,
		 struct error *error)
{
	static const struct dialogue_events events = {send_echo, on_echoed, on_failed};
	struct inquiry inquiry = {
		.home = home,
		.destination = destination,
		.events = &events,
		.error = error,
		.report = report,
	};

	*report = (struct echo_report){0};
	return run(&inquiry);
}

static void on_tested(void *context, int result, const struct error *cause)
{
	struct inquiry *inquiry = context;
	struct error error = *cause;

	dialogue_fail(&inquiry->dialogue, result < 0 ? result : conclude(inquiry, &error), &error);
}

static void begin_self_test(void *context)
{
	struct inquiry *inquiry = context;
	struct self_test_setup setup = {&inquiry->dialogue.channel, on_tested, inquiry};
	struct error error;

	if (inquiry->dialogue.has_self_test)
		inquiry->test = self_test_ask(&setup, inquiry->layout, self_test_bytes());
	else
		on_tested(
			inquiry,
			error_set(&error, -ENOTSUP,
				  "the server is an older release, with no self-test; upgrade it"),
			&error);
}

static int on_test_message(void *context, enum wire_type type, const void *message, size_t size,
			   struct error *error)
{
	struct inquiry *inquiry = context;

	return type == WIRE_PONG ? 0 : self_test_receive(inquiry->test, type, message, error);
}

int inquire_self_test(struct loop *home, struct destination *destination, enum wire_layout layout,
		      struct error *error)
{
	static const struct dialogue_events events = {begin_self_test, on_test_message, on_failed};
	struct inquiry inquiry = {
		.home = home,
		.destination = destination,
		.events = &events,
		.error = error,
		.layout = layout,
	};

	return run(&inquiry);
}
