#include "common/wire/self_test.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "common/base/quantity.h"

enum {
	PAGE_BYTES = 4096,
	BYTES_MIN = 64 * 1024,
	BYTES_WISHED = HUGE_PAGE_BYTES + WIRE_IO_BYTES_MAX,
	BYTES_MAX = 2 * HUGE_PAGE_BYTES,
	/* Odd, so that transfers straddle the ends of pages of every size. */
	TRANSFER_BYTES = 192 * 1024 + 1,
	PATTERN_PERIOD_WORDS = 1 << 20, /* more than a region has */
};

/* Each has a pattern of its own. */
enum pass {
	PASS_NONE,
	PASS_INITIATOR_READS,
	PASS_INITIATOR_WRITES,
	PASS_RESPONDER_WRITES,
};

enum test_state { /* what it waits for */
	TEST_REGISTERING,
	TEST_ASKED,     /* initiator: TEST_READY */
	TEST_READING,   /* initiator: its READs */
	TEST_WRITING,   /* both: room for its WRITEs */
	TEST_LISTENING, /* both: the peer's TEST_WRITTEN */
	TEST_FINISHED,
};

struct self_test {
	struct self_test_setup setup;
	enum test_state state;
	bool is_initiator;
	enum wire_layout layout;
	uint32_t bytes;
	uint32_t peer_key;
	uint64_t peer_address;
	uint32_t queued_bytes;   /* of this pass */
	uint64_t first_bad_byte; /* that the responder has found, or UINT64_MAX */
	struct task pump;
	struct wait_group *ending;

	struct job job;
	uint8_t *mapping;
	struct link_mr *mr;
	int job_result;
	struct error job_error;
};

static const char *layout_name(enum wire_layout layout)
{
	static const char *const names[WIRE_LAYOUT_COUNT] = {
		[WIRE_LAYOUT_BUFFER] = "a buffer",
		[WIRE_LAYOUT_EXPORT] = "a mapped export",
		[WIRE_LAYOUT_UNALIGNED] = "a buffer that begins inside a huge page",
	};

	return names[layout];
}

uint32_t self_test_bytes(void)
{
	uint64_t share = round_down(host_pinnable_bytes() / 3, PAGE_BYTES);

	return (uint32_t)max_u64(BYTES_MIN, min_u64(BYTES_WISHED, share));
}

/* The pattern. No word of it comes twice, in one pass or across passes. */

static le64 pattern_word(enum pass pass, size_t index)
{
	return to_le64((pass * (uint64_t)PATTERN_PERIOD_WORDS + index) * 0x9e3779b97f4a7c15);
}

static void fill(const struct self_test *test, enum pass pass)
{
	le64 *words = test->mr->base;

	for (size_t i = 0; i < test->bytes / sizeof(*words); i++)
		words[i] = pattern_word(pass, i);
}

static uint64_t first_bad_byte(const struct self_test *test, enum pass pass)
{
	const le64 *words = test->mr->base;

	for (size_t i = 0; i < test->bytes / sizeof(*words); i++)
		if (words[i].raw != pattern_word(pass, i).raw)
			return i * sizeof(*words);
	return UINT64_MAX;
}

static int judge(const struct self_test *test, const char *transfers, uint64_t bad_byte,
		 struct error *error)
{
	if (bad_byte == UINT64_MAX)
		return 0;
	return error_set(
		error, -EILSEQ,
		"%s reported success but left wrong data, from byte %" PRIu64 " of %s of "
		"%s; trust this path with no data, and report this with the output of 'make "
		"qualify'",
		transfers, bad_byte, layout_name(test->layout), size_text(test->bytes).text);
}

/* The region, in the blocking pool. */

/* The unaligned region straddles a huge page boundary, however small the region is. */
static size_t mr_offset(const struct self_test *test)
{
	if (test->layout != WIRE_LAYOUT_UNALIGNED)
		return 0;
	return HUGE_PAGE_BYTES - round_up(min_u64(test->bytes, HUGE_PAGE_BYTES) / 2, PAGE_BYTES);
}

static size_t mapping_bytes(const struct self_test *test)
{
	return round_up(mr_offset(test) + test->bytes, HUGE_PAGE_BYTES);
}

static bool map(struct self_test *test)
{
	size_t size = mapping_bytes(test);

	test->mapping = pages_map_at_random(size, HUGE_PAGE_BYTES);
	if (test->mapping == NULL)
		return false;
	if (test->layout == WIRE_LAYOUT_EXPORT &&
	    mmap(test->mapping, size, PROT_READ | PROT_WRITE,
		 MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED)
		return false;
	madvise(test->mapping, size, MADV_HUGEPAGE);
	return true;
}

static void register_work(struct job *job)
{
	struct self_test *test = container_of(job, struct self_test, job);
	struct link_pd *pd = test->setup.msgs->link->pd;
	unsigned uses = LINK_USE_SOURCE | LINK_USE_PEER_WRITES |
			(test->is_initiator ? LINK_USE_DESTINATION : LINK_USE_PEER_READS);

	test->job_result = map(test) ? pd->reg_mr(pd, test->mapping + mr_offset(test), test->bytes,
						  uses, &test->mr, &test->job_error)
				     : error_set(&test->job_error, -ENOMEM,
						 "there is no memory for a self-test; free some");
	if (test->job_result == 0)
		fill(test, test->is_initiator ? PASS_NONE : PASS_INITIATOR_READS);
}

static void release_work(struct job *job)
{
	struct self_test *test = container_of(job, struct self_test, job);
	struct link_pd *pd = test->setup.msgs->link->pd;

	if (test->mr != NULL)
		pd->dereg_mr(pd, test->mr);
	pages_unmap(test->mapping, mapping_bytes(test));
}

static void release_done(struct job *job)
{
	struct self_test *test = container_of(job, struct self_test, job);

	wait_group_done(test->ending, job->loop);
	free(test);
}

static void release(struct self_test *test)
{
	test->job = (struct job){.work = release_work, .done = release_done};
	loop_offload(test->setup.msgs->main_loop, &test->job);
}

/* The exchange. */

static void finish(struct self_test *test, int result, const struct error *error)
{
	test->state = TEST_FINISHED;
	test->setup.finished(test->setup.context, result, error);
}

static void begin_pass(struct self_test *test, enum test_state state)
{
	test->state = state;
	test->queued_bytes = 0;
	if (state == TEST_WRITING)
		fill(test, test->is_initiator ? PASS_INITIATOR_WRITES : PASS_RESPONDER_WRITES);
	loop_defer(test->setup.msgs->main_loop, &test->pump);
}

/* The first byte and the last each travel alone. */
static uint32_t next_length(const struct self_test *test)
{
	uint32_t left = test->bytes - test->queued_bytes;

	return test->queued_bytes == 0 || left == 1 ? 1
						    : (uint32_t)min_u64(TRANSFER_BYTES, left - 1);
}

/* True once the whole region is queued. */
static bool queue_transfers(struct self_test *test)
{
	struct link *link = test->setup.msgs->link;
	bool is_read = test->state == TEST_READING;

	while (test->queued_bytes < test->bytes && link_room(link) > 0) {
		struct link_transfer transfer = {
			.mr = test->mr,
			.data = (uint8_t *)test->mr->base + test->queued_bytes,
			.length = next_length(test),
			.peer_key = test->peer_key,
			.peer_address = test->peer_address + test->queued_bytes,
		};

		test->queued_bytes += transfer.length;
		transfer.notify = is_read && test->queued_bytes == test->bytes;
		(is_read ? link_read : link_write)(link, &transfer);
	}
	link_flush(link);
	return test->queued_bytes == test->bytes;
}

static void pump(struct task *task)
{
	struct self_test *test = container_of(task, struct self_test, pump);
	struct ctrl_msgs *msgs = test->setup.msgs;
	struct error error;

	if ((test->state != TEST_READING && test->state != TEST_WRITING) || !queue_transfers(test))
		return;
	if (test->state == TEST_WRITING) {
		ctrl_msg_send_number(msgs, WIRE_TEST_WRITTEN, test->first_bad_byte);
		test->state = test->is_initiator ? TEST_LISTENING : TEST_FINISHED;
	} else if (msgs->transferred_count > 0) {
		int err = judge(test, "RDMA READs", first_bad_byte(test, PASS_INITIATOR_READS),
				&error);

		if (err < 0)
			finish(test, err, &error);
		else
			begin_pass(test, TEST_WRITING);
	}
}

static void take_peer_mr(struct self_test *test, const struct wire_test *theirs)
{
	test->peer_key = from_le32(theirs->key);
	test->peer_address = from_le64(theirs->address);
}

/* The peer's TEST_WRITTEN reports on our WRITEs, and arrives after its own WRITEs. */
static void conclude(struct self_test *test, const struct wire_number *written)
{
	struct error error = {.text = ""};
	int err = judge(test, "RDMA WRITEs to the peer", from_le64(written->value), &error);

	if (err == 0)
		err = judge(test, "RDMA WRITEs from the peer",
			    first_bad_byte(test, PASS_RESPONDER_WRITES), &error);
	finish(test, err, &error);
}

int self_test_receive(struct self_test *test, enum wire_type type, const void *message,
		      struct error *error)
{
	if (type == WIRE_TEST_READY && test->state == TEST_ASKED) {
		take_peer_mr(test, message);
		begin_pass(test, TEST_READING);
	} else if (type != WIRE_TEST_WRITTEN || test->state != TEST_LISTENING) {
		return wire_violation(error, "a message out of turn");
	} else if (test->is_initiator) {
		conclude(test, message);
	} else {
		test->first_bad_byte = first_bad_byte(test, PASS_INITIATOR_WRITES);
		begin_pass(test, TEST_WRITING);
	}
	return 0;
}

static void offer_mr(struct self_test *test)
{
	struct wire_test ours = {
		.header = wire_header(test->is_initiator ? WIRE_TEST : WIRE_TEST_READY, 0),
		.address = to_le64(test->mr->address),
		.key = to_le32(test->mr->key),
		.bytes = to_le32(test->bytes),
		.layout = to_le32(test->layout),
	};

	ctrl_msg_send(test->setup.msgs, &ours, sizeof(ours));
	test->state = test->is_initiator ? TEST_ASKED : TEST_LISTENING;
}

static void register_done(struct job *job)
{
	struct self_test *test = container_of(job, struct self_test, job);

	if (test->ending != NULL)
		release(test);
	else if (test->job_result < 0)
		finish(test, test->job_result, &test->job_error);
	else
		offer_mr(test);
}

static struct self_test *start(const struct self_test_setup *setup, bool is_initiator,
			       enum wire_layout layout, uint32_t bytes)
{
	struct self_test *test = allocate(sizeof(*test));

	*test = (struct self_test){
		.setup = *setup,
		.is_initiator = is_initiator,
		.layout = layout,
		.bytes = bytes,
		.first_bad_byte = UINT64_MAX,
		.pump.run = pump,
		.job = {.work = register_work, .done = register_done},
	};
	setup->msgs->progress = &test->pump;
	loop_offload(setup->msgs->main_loop, &test->job);
	return test;
}

struct self_test *self_test_ask(const struct self_test_setup *setup, enum wire_layout layout,
				uint32_t bytes)
{
	return start(setup, true, layout, bytes);
}

int self_test_check_request(const struct wire_test *request, struct error *error)
{
	uint32_t bytes = from_le32(request->bytes);

	if (from_le32(request->layout) >= WIRE_LAYOUT_COUNT || bytes < BYTES_MIN ||
	    bytes > BYTES_MAX || bytes % PAGE_BYTES != 0)
		return wire_violation(error, "a self-test of an unknown layout or size");
	return 0;
}

struct self_test *self_test_answer(const struct self_test_setup *setup,
				   const struct wire_test *request)
{
	struct self_test *test =
		start(setup, false, from_le32(request->layout), from_le32(request->bytes));

	take_peer_mr(test, request);
	return test;
}

void self_test_end(struct self_test *test, struct wait_group *group)
{
	if (test == NULL)
		return;
	ctrl_msg_stop(test->setup.msgs);
	task_cancel(&test->pump);
	test->ending = group;
	wait_group_add(group);
	if (test->state != TEST_REGISTERING)
		release(test);
}
