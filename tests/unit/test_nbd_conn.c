/* NBD connections over a disk that completes operations only when the test says so. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "client/nbd/hangup_fence.h"
#include "client/nbd/listener.h"
#include "client/nbd/protocol.h"
#include "common/base/log.h"
#include "common/base/pages.h"
#include "common/cli/log_output.h"
#include "common/loop/driver.h"

enum {
	QUEUE_COUNT = 2,
	SETTLING_TURNS = 16,
};

static struct rig {
	struct loop *loop;
	struct disk disk;
	struct list ops;
	struct volume volume;
	struct nbd_listener *listener;
	struct task stopped;
	bool has_stopped;
} rig;

static void hold_op(struct disk *disk, struct disk_op *op)
{
	list_append(&rig.ops, &op->node);
}

static void end_turn(struct task *task)
{
	loop_stop(rig.loop);
}

/* Nothing here waits for time or another thread, so a few turns do all there is to do. */
static void settle(void)
{
	struct task task = {.run = end_turn};

	for (int turn = 0; turn < SETTLING_TURNS; turn++) {
		loop_yield(rig.loop, &task);
		loop_run(rig.loop);
	}
}

static unsigned op_count(void)
{
	unsigned count = 0;

	settle();
	list_for_each(op, &rig.ops, struct disk_op, node)
		count++;
	return count;
}

/* Completes the oldest operation, and gives what it was. */
static struct disk_op complete(int result)
{
	settle();
	struct disk_op *op = list_pop(&rig.ops, struct disk_op, node);

	if (op == NULL)
		abort();

	struct disk_op copy = *op;

	op->done(op, result);
	settle();
	return copy;
}

static int connect_peer(void)
{
	int fds[2];

	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
	nbd_listener_adopt(rig.listener, fds[1], &(struct nbd_negotiated){0},
			   nbd_listener_conn_count(rig.listener));
	settle();
	return fds[0];
}

static void send_request(int fd, uint16_t type, uint16_t flags, uint64_t offset, uint32_t length)
{
	static const uint8_t payload[4096];
	struct nbd_wire_request request = {
		.magic = htobe32(NBD_REQUEST_MAGIC),
		.flags = htobe16(flags),
		.type = htobe16(type),
		.offset = htobe64(offset),
		.length = htobe32(length),
	};

	assert_int_equal(write(fd, &request, sizeof(request)), sizeof(request));
	if (type == NBD_CMD_WRITE)
		assert_int_equal(write(fd, payload, length), length);
}

static uint32_t receive_error(int fd)
{
	struct nbd_wire_simple_reply reply = {0};

	assert_int_equal(read(fd, &reply, sizeof(reply)), sizeof(reply));
	assert_int_equal(be32toh(reply.magic), NBD_SIMPLE_REPLY_MAGIC);
	return be32toh(reply.error);
}

/* Reads and drops all that comes. True if the stream then ended. */
static bool drain(int fd)
{
	static uint8_t bytes[1024 * 1024];
	ssize_t count;

	do {
		settle();
		count = read(fd, bytes, sizeof(bytes));
	} while (count > 0);
	return count == 0;
}

static void on_stopped(struct task *task)
{
	rig.has_stopped = true;
}

static void stop(void)
{
	nbd_listener_stop(rig.listener, &rig.stopped);
	rig.listener = NULL;
	settle();
}

static int set_up(void **state)
{
	struct error error;

	rig = (struct rig){.disk.submit = hold_op, .stopped.run = on_stopped};
	list_init(&rig.ops);
	assert_int_equal(loop_create(&rig.loop, &error), 0);
	rig.volume.size = GIB;
	rig.volume.queue_count = QUEUE_COUNT;
	for (int i = 0; i < QUEUE_COUNT; i++)
		rig.volume.queues[i] =
			(struct volume_queue){rig.loop, &rig.disk, pages_map(8 * MIB), 8 * MIB};
	rig.listener = nbd_listener_start(rig.loop, &rig.volume, NULL);
	return 0;
}

static int tear_down(void **state)
{
	if (rig.listener != NULL)
		stop();
	assert_true(rig.has_stopped);
	for (int i = 0; i < QUEUE_COUNT; i++)
		pages_unmap(rig.volume.queues[i].pool, 8 * MIB);
	loop_destroy(rig.loop);
	return 0;
}

static void a_resent_write_waits_for_the_original(void **state)
{
	int first = connect_peer(), second = connect_peer();

	send_request(first, NBD_CMD_WRITE, 0, 0, 512);
	assert_int_equal(op_count(), 1);
	close(first);
	send_request(second, NBD_CMD_READ, 0, 0, 512);
	send_request(second, NBD_CMD_WRITE, 0, 0, 512);
	assert_int_equal(op_count(), 2);
	assert_int_equal(complete(0).command, DISK_WRITE);
	assert_int_equal(complete(0).command, DISK_READ);
	assert_int_equal(complete(0).command, DISK_WRITE);
	close(second);
}

static void an_unread_original_never_lands(void **state)
{
	int first = connect_peer(), second = connect_peer();

	send_request(first, NBD_CMD_WRITE, 0, 0, 512);
	shutdown(first, SHUT_RDWR);
	send_request(second, NBD_CMD_WRITE_ZEROES, 0, 0, 512);
	assert_int_equal(complete(0).command, DISK_ZERO);
	assert_int_equal(op_count(), 0);
	assert_int_equal(receive_error(second), NBD_SUCCESS);
	close(first);
	close(second);
}

static void stuck_reads_and_half_closed_peers_hold_nobody_up(void **state)
{
	int gone = connect_peer(), leaving = connect_peer(), staying = connect_peer();

	send_request(gone, NBD_CMD_READ, 0, 0, 512);
	assert_int_equal(op_count(), 1);
	close(gone);
	send_request(leaving, NBD_CMD_WRITE, 0, 0, 512);
	shutdown(leaving, SHUT_WR);
	send_request(staying, NBD_CMD_TRIM, 0, 0, 512);
	assert_int_equal(op_count(), 3);
	while (op_count() > 0)
		complete(0);
	assert_int_equal(receive_error(leaving), NBD_SUCCESS);
	assert_true(drain(leaving));
	close(leaving);
	close(staying);
}

static void a_hung_up_connection_frees_its_place(void **state)
{
	for (int i = 0; i < 2 * NBD_CONNS_MAX; i++) {
		int fd = connect_peer();

		send_request(fd, NBD_CMD_READ, 0, 0, MIB);
		send_request(fd, NBD_CMD_WRITE, 0, 0, 512);
		assert_int_equal(op_count(), 2);
		close(fd);
		complete(0);
		complete(-EIO);
	}
}

static void flags_reach_the_disk_and_errors_the_peer(void **state)
{
	static const struct {
		uint16_t type, flags;
		unsigned disk_flags;
		int result;
		enum nbd_error error;
	} cases[] = {
		{NBD_CMD_WRITE, NBD_CMD_FLAG_FUA, DISK_FUA, -EDQUOT, NBD_ENOSPC},
		{NBD_CMD_WRITE, 0, 0, -ENOMEM, NBD_EIO},
		{NBD_CMD_TRIM, NBD_CMD_FLAG_FUA, DISK_FUA, -EROFS, NBD_EPERM},
		{NBD_CMD_WRITE_ZEROES, NBD_CMD_FLAG_NO_HOLE, DISK_NO_HOLE, -ENOTSUP, NBD_EIO},
		{NBD_CMD_WRITE_ZEROES, NBD_CMD_FLAG_FAST_ZERO, DISK_FAST_ZERO, -ENOTSUP,
		 NBD_ENOTSUP},
		{NBD_CMD_READ, NBD_CMD_FLAG_FUA, 0, -ESHUTDOWN, NBD_EIO},
	};
	int fd = connect_peer();

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		send_request(fd, cases[i].type, cases[i].flags, 0, 512);
		assert_int_equal(complete(cases[i].result).flags, cases[i].disk_flags);
		assert_int_equal(receive_error(fd), cases[i].error);
	}
	close(fd);
}

static void the_kernels_largest_read_can_fail_alone(void **state)
{
	int fd = connect_peer();

	send_request(fd, NBD_CMD_READ, 0, 0, 4 * MIB);
	assert_int_equal(complete(-EIO).length, 4 * MIB);
	assert_int_equal(receive_error(fd), NBD_EIO);
	assert_false(drain(fd));
	close(fd);
}

static void a_read_that_fails_midway_ends_the_connection(void **state)
{
	int fd = connect_peer();

	send_request(fd, NBD_CMD_READ, 0, 0, 32 * MIB);
	complete(0);
	assert_int_equal(receive_error(fd), NBD_SUCCESS);
	assert_false(drain(fd));
	complete(-EIO);
	assert_true(drain(fd));
	close(fd);
}

static void a_stop_answers_all_that_was_sent(void **state)
{
	int fd = connect_peer();

	send_request(fd, NBD_CMD_WRITE, 0, 0, 512);
	assert_int_equal(op_count(), 1);
	send_request(fd, NBD_CMD_FLUSH, 0, 0, 0);
	stop();
	complete(0);
	assert_false(rig.has_stopped);
	complete(0);
	assert_int_equal(receive_error(fd), NBD_SUCCESS);
	assert_int_equal(receive_error(fd), NBD_SUCCESS);
	assert_true(drain(fd));
	close(fd);
}

static void a_hand_over_falls_between_two_requests(void **state)
{
	static const uint8_t payload[512];
	struct nbd_wire_request request = {
		.magic = htobe32(NBD_REQUEST_MAGIC),
		.type = htobe16(NBD_CMD_WRITE),
		.length = htobe32(sizeof(payload)),
	};
	int fds[2];

	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
	nbd_listener_adopt(rig.listener, dup(fds[1]), &(struct nbd_negotiated){0}, 0);
	assert_int_equal(write(fds[0], &request, 10), 10);
	settle();
	nbd_listener_hand_over(rig.listener, NULL, &rig.stopped);
	rig.listener = NULL;
	settle();
	assert_int_equal(write(fds[0], (uint8_t *)&request + 10, 18), 18);
	assert_int_equal(write(fds[0], payload, sizeof(payload)), sizeof(payload));
	send_request(fds[0], NBD_CMD_FLUSH, 0, 0, 0);
	complete(0);
	assert_int_equal(receive_error(fds[0]), NBD_SUCCESS);
	assert_false(drain(fds[0]));
	assert_int_equal(read(fds[1], &request, sizeof(request)), sizeof(request));
	assert_int_equal(be16toh(request.type), NBD_CMD_FLUSH);
	close(fds[0]);
	close(fds[1]);
}

/* A successor could not know that the kernel still expects the rest of that reply. */
static void a_hand_over_never_passes_on_a_half_sent_reply(void **state)
{
	int fds[2];

	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
	nbd_listener_adopt(rig.listener, dup(fds[1]), &(struct nbd_negotiated){0}, 0);
	send_request(fds[0], NBD_CMD_READ, 0, 0, 32 * MIB);
	complete(0);
	assert_false(drain(fds[0]));
	nbd_listener_hand_over(rig.listener, NULL, &rig.stopped);
	rig.listener = NULL;
	complete(-EIO);
	assert_true(drain(fds[0]));
	close(fds[0]);
	close(fds[1]);
}

/* With `ours`, gives a duplicate of our end. */
static int connect_kernel(int *ours)
{
	int fds[2];

	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
	if (ours != NULL)
		*ours = dup(fds[1]);
	nbd_listener_adopt(rig.listener, fds[1], &(struct nbd_negotiated){.is_kernel = true}, 0);
	settle();
	return fds[0];
}

/* Completes the oldest operation, a read, with `byte` all over. Gives the buffer. */
static void *complete_read(uint8_t byte)
{
	assert_true(op_count() > 0);

	const struct disk_op *op = list_first(&rig.ops, struct disk_op, node);

	memset(op->data, byte, op->length);
	return complete(0).data;
}

static void expect_bytes(int fd, uint8_t byte, size_t size)
{
	static uint8_t bytes[64 * 1024], expected[sizeof(bytes)];

	memset(expected, byte, sizeof(expected));
	while (size > 0) {
		ssize_t count = read(fd, bytes, min_u64(size, sizeof(bytes)));

		assert_true(count > 0);
		assert_int_equal(memcmp(bytes, expected, (size_t)count), 0);
		size -= (size_t)count;
		settle();
	}
}

static void expect_read(int fd, uint8_t byte, size_t size)
{
	assert_int_equal(receive_error(fd), NBD_SUCCESS);
	expect_bytes(fd, byte, size);
}

static void a_lent_buffer_is_reused_only_once_all_of_it_is_read(void **state)
{
	int fd = connect_kernel(NULL);

	send_request(fd, NBD_CMD_READ, 0, 0, 256 * KIB);

	void *first = complete_read('a');

	expect_read(fd, 'a', 256 * KIB - 1);
	send_request(fd, NBD_CMD_READ, 0, 0, 256 * KIB);
	assert_ptr_not_equal(complete_read('b'), first);
	expect_bytes(fd, 'a', 1);
	expect_read(fd, 'b', 256 * KIB);
	send_request(fd, NBD_CMD_READ, 0, 0, 256 * KIB);
	assert_ptr_equal(complete_read('c'), first);
	close(fd);
}

static void lent_and_copied_reads_stay_whole_when_the_socket_fills(void **state)
{
	static const uint32_t sizes[] = {300 * KIB, 512, 256 * KIB, 2 * MIB + 512, 4096, 2 * MIB};
	int ours, fd = connect_kernel(&ours);

	assert_int_equal(setsockopt(ours, SOL_SOCKET, SO_SNDBUF, &(int){100000}, sizeof(int)), 0);
	for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++) {
		send_request(fd, NBD_CMD_READ, 0, 0, sizes[i]);
		complete_read((uint8_t)i);
	}
	for (size_t i = 0; i < ARRAY_LENGTH(sizes); i++)
		expect_read(fd, (uint8_t)i, sizes[i]);
	close(ours);
	close(fd);
}

static void a_dead_socket_keeps_its_loans_and_leaves_room_for_any_read(void **state)
{
	int dead[24];

	for (size_t i = 0; i < ARRAY_LENGTH(dead); i++) {
		dead[i] = connect_kernel(NULL);
		send_request(dead[i], NBD_CMD_READ, 0, 0, 256 * KIB);
		complete_read((uint8_t)i);
		shutdown(dead[i], SHUT_RDWR);
	}

	int fd = connect_kernel(NULL);

	send_request(fd, NBD_CMD_READ, 0, 0, 4 * MIB);
	complete_read('z');
	expect_read(fd, 'z', 4 * MIB);
	close(fd);
	stop();
	for (size_t i = 0; i < ARRAY_LENGTH(dead); i++) {
		expect_read(dead[i], (uint8_t)i, 256 * KIB);
		close(dead[i]);
	}
}

static int unread_bytes(int fd)
{
	int count = -1;

	assert_int_equal(ioctl(fd, FIONREAD, &count), 0);
	return count;
}

static void write_alone(int fd, uint64_t offset, uint32_t length)
{
	send_request(fd, NBD_CMD_WRITE, 0, offset, length);
	assert_int_equal(op_count(), 1);
	assert_int_equal(complete(0).offset, offset);
	assert_int_equal(receive_error(fd), NBD_SUCCESS);
}

static void lone_requests_run_once_and_few_stay_in_the_socket(void **state)
{
	int ours, fd = connect_kernel(&ours), most = 0;

	for (uint64_t i = 0; i < 100; i++) {
		write_alone(fd, i * 4096, i < 50 ? 4096 : 512);
		most = (int)max_u64((uint64_t)most, (uint64_t)unread_bytes(ours));
	}
	assert_in_range(most, 8 * KIB, 17 * KIB);
	send_request(fd, NBD_CMD_READ, 0, 0, 512);
	send_request(fd, NBD_CMD_READ, 0, 0, 512);
	assert_int_equal(op_count(), 2);
	assert_int_equal(unread_bytes(ours), 0);
	complete(0);
	complete(0);
	close(ours);
	close(fd);
}

/* The successor would write them again, over newer data. */
static void a_hand_over_leaves_no_answered_request_in_the_socket(void **state)
{
	int ours, fd = connect_kernel(&ours);

	for (uint64_t i = 0; i < 8; i++)
		write_alone(fd, i * 512, 512);
	assert_true(unread_bytes(ours) > 0);
	nbd_listener_hand_over(rig.listener, NULL, &rig.stopped);
	rig.listener = NULL;
	assert_false(drain(fd));
	assert_int_equal(unread_bytes(ours), 0);
	close(ours);
	close(fd);
}

#define RIGGED(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		RIGGED(a_resent_write_waits_for_the_original),
		RIGGED(an_unread_original_never_lands),
		RIGGED(stuck_reads_and_half_closed_peers_hold_nobody_up),
		RIGGED(a_hung_up_connection_frees_its_place),
		RIGGED(flags_reach_the_disk_and_errors_the_peer),
		RIGGED(the_kernels_largest_read_can_fail_alone),
		RIGGED(a_read_that_fails_midway_ends_the_connection),
		RIGGED(a_stop_answers_all_that_was_sent),
		RIGGED(a_hand_over_falls_between_two_requests),
		RIGGED(a_hand_over_never_passes_on_a_half_sent_reply),
		RIGGED(a_lent_buffer_is_reused_only_once_all_of_it_is_read),
		RIGGED(lent_and_copied_reads_stay_whole_when_the_socket_fills),
		RIGGED(a_dead_socket_keeps_its_loans_and_leaves_room_for_any_read),
		RIGGED(lone_requests_run_once_and_few_stay_in_the_socket),
		RIGGED(a_hand_over_leaves_no_answered_request_in_the_socket),
	};

	signal(SIGPIPE, SIG_IGN);
	log_set_threshold(LOG_LEVEL_SILENT);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
