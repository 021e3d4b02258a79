/* How a client's queue moves data, and what it lets a server reach, over a link that only counts.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "client/session/io_queue.h"
#include "client/session/volume.h"
#include "common/loop/driver.h"

enum {
	PAGE = 4096,
	OPS_MAX = 64,
};

static struct rig {
	struct loop *loop;
	struct queue queue;
	struct flush_tracker flush_tracker;
	struct sample_set samples;
	struct client_io_queue *io_queue;
	struct client_grants grants;
	struct link link;
	const struct link_user *user;
	unsigned waiting_write_count; /* whose data the link has yet to take */
	uint64_t message[KIB];
	unsigned done_count;
	int failure;
	struct disk_op ops[OPS_MAX];
	unsigned op_count;
	struct loop_driver driver; /* the real one, but it never waits */
} rig;

static void start(struct link *link, struct loop *loop, const struct link_user *user, void *context)
{
	rig.user = user;
}

static unsigned room(struct link *link)
{
	return OPS_MAX - rig.waiting_write_count;
}

static void hold_write(struct link *link, const struct link_transfer *transfer)
{
	rig.waiting_write_count++;
}

static void *open_message(struct link *link)
{
	return rig.message;
}

static void ignore_message(struct link *link, size_t size)
{
}

static void on_broken(void *context, int code, const struct error *error)
{
	rig.failure = code;
}

static void ignore_link(struct link *link)
{
}

static void ignore_context(void *context)
{
}

static void ignore_task(struct task *task)
{
}

static void on_done(struct disk_op *op, int result)
{
	rig.done_count++;
}

static void never_wait(struct loop *loop, uint64_t deadline)
{
}

static int set_up(void **state)
{
	static const struct link_ops ops = {.start = start,
					    .stop = ignore_link,
					    .room = room,
					    .write = hold_write,
					    .open_message = open_message,
					    .send_message = ignore_message,
					    .flush = ignore_link};
	static const struct client_io_queue_events events = {.broken = on_broken,
							     .detached = ignore_context};
	struct error error;

	rig = (struct rig){.link = {.ops = &ops, .message_capacity = sizeof(rig.message)}};
	assert_int_equal(epoll_loop_create(&rig.loop), 0);
	rig.driver = *rig.loop->driver;
	rig.driver.wait = never_wait;
	rig.loop->driver = &rig.driver;

	struct sample_table *table = allocate(sizeof(*table) + OPS_MAX * sizeof(table->writes[0]));
	struct queue_setup setup = {rig.loop,
				    rig.loop,
				    MIB,
				    OPS_MAX,
				    .flush_tracker = &rig.flush_tracker,
				    .sampler = {.samples = &rig.samples, .writes = table->writes}};

	samples_init(&rig.samples, table, OPS_MAX);
	assert_int_equal(queue_init(&rig.queue, &setup, &error), 0);
	rig.io_queue = client_io_queue_attach(&(struct client_io_queue_setup){.queue = &rig.queue,
									      .link = &rig.link,
									      .staging.bytes = MIB,
									      .grants = &rig.grants,
									      .events = &events});
	client_io_queue_join(rig.io_queue);
	loop_turn(rig.loop);
	return 0;
}

static int tear_down(void **state)
{
	struct task stopped = {.run = ignore_task};

	queue_fail(&rig.queue);
	client_io_queue_detach(rig.io_queue);
	loop_turn(rig.loop);
	loop_turn(rig.loop);
	client_io_queue_release(rig.io_queue);
	loop_turn(rig.loop);
	queue_stop(&rig.queue, &stopped);
	loop_turn(rig.loop);
	loop_turn(rig.loop);
	queue_destroy(&rig.queue);
	free(rig.samples.table);
	loop_destroy(rig.loop);
	return 0;
}

/* With no region for the pool, the link counts as encrypted. With no grant, all is staged. */
static void submit_staged(enum disk_command command, void *data, uint32_t length)
{
	struct disk_op *op = &rig.ops[rig.op_count++];

	*op = (struct disk_op){command, .offset = GIB, .length = length, .data = data,
			       .done = on_done};
	disk_submit(&rig.queue.disk, op);
	loop_turn(rig.loop);
}

static void reply_to(uint16_t tag)
{
	struct wire_reply reply = {.tag = to_le16(tag)};

	rig.user->received(rig.io_queue, &reply, sizeof(reply));
	loop_turn(rig.loop);
}

static void a_write_does_not_end_while_the_link_may_still_read_its_data(void **state)
{
	static char data[4 * PAGE];

	submit_staged(DISK_WRITE, data, sizeof(data));
	submit_staged(DISK_WRITE, data, sizeof(data));
	rig.waiting_write_count--;
	reply_to(0);
	assert_int_equal(rig.done_count, 1);
	reply_to(1);
	assert_int_equal(rig.done_count, 1);
	assert_int_equal(rig.failure, -EPROTO);
}

static void an_encrypted_server_writes_only_within_a_read_in_flight(void **state)
{
	static char data[4 * PAGE];

	submit_staged(DISK_READ, data, sizeof(data));
	submit_staged(DISK_WRITE, data, sizeof(data));
	assert_ptr_equal(rig.user->locate(rig.io_queue, 1, sizeof(data) - 1), data + 1);
	assert_null(rig.user->locate(rig.io_queue, 1, sizeof(data)));
	assert_null(rig.user->locate(rig.io_queue, WIRE_IO_BYTES_MAX, 1));
	assert_null(rig.user->locate(rig.io_queue, UINT64_MAX, 1));
	reply_to(0);
	assert_null(rig.user->locate(rig.io_queue, 0, 1));
}

static void only_a_lone_page_or_less_is_copied_into_a_message(void **state)
{
	struct link_mr pool_mr = {.base = rig.queue.pool, .size = MIB};

	rig.link.info.kind = LINK_RDMA;
	rig.io_queue->setup.pool_mr = &pool_mr;
	submit_staged(DISK_WRITE, rig.queue.pool, PAGE);
	submit_staged(DISK_WRITE, rig.queue.pool, PAGE / 2);
	assert_int_equal(rig.waiting_write_count, 0);
	submit_staged(DISK_WRITE, rig.queue.pool, PAGE);
	assert_int_equal(rig.waiting_write_count, 1);
	assert_int_equal(counter_get(&rig.queue.copied_bytes), PAGE + PAGE / 2);
}

#define RIGGED(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		RIGGED(only_a_lone_page_or_less_is_copied_into_a_message),
		RIGGED(a_write_does_not_end_while_the_link_may_still_read_its_data),
		RIGGED(an_encrypted_server_writes_only_within_a_read_in_flight),
	};

	return cmocka_run_group_tests_name("queue", tests, NULL, NULL);
}
