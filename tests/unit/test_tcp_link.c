#include "tests/unit/tcp_rig.h"

#include <stdlib.h>

#include "common/base/random.h"
#include "common/link/tcp/tcp.h"
#include "common/loop/workers.h"

enum {
	LOCAL = LINK_USE_SOURCE | LINK_USE_DESTINATION,
	GRANT = LINK_USE_PEER_READS | LINK_USE_PEER_WRITES,
	MR_BYTES = 16 << 20,
};

static struct link_mr *ours, *theirs;

static void connect_with_mrs(unsigned their_uses, int their_fd)
{
	rig_connect();
	ours = end_add_mr(&rig.client, MR_BYTES, LOCAL, -1);
	theirs = end_add_mr(&rig.server, MR_BYTES, their_uses, their_fd);
}

/* The same range on both sides. */
static struct link_transfer range(uint64_t offset, uint32_t length, bool notify)
{
	return (struct link_transfer){ours,        (char *)ours->base + offset, length,
				      theirs->key, theirs->address + offset,    notify};
}

static void await_room(void)
{
	while (link_room(rig.client.link) == 0 || link_open_message(rig.client.link) == NULL) {
		unsigned earlier_count = rig.client.writable_count;

		link_flush(rig.client.link);
		TURN_UNTIL(rig.client.writable_count > earlier_count);
	}
}

/* Tiny, small and large, so that every way of reading a payload is taken. */
static uint32_t next_length(uint64_t offset, unsigned *seed)
{
	static const uint32_t limits[] = {16, 8192, 8192, 262144};
	uint32_t limit = limits[rand_r(seed) % 4];

	return (uint32_t)min_u64(1 + (uint32_t)rand_r(seed) % limit, MR_BYTES - offset);
}

static void expect_write_in_place(const void *message, size_t size)
{
	const struct link_transfer *write = message;

	assert_int_equal(size, sizeof(*write));
	assert_true(memcmp(write->data,
			   (char *)theirs->base + (write->peer_address - theirs->address),
			   write->length) == 0);
}

static void write_everything(void)
{
	unsigned count = 0, seed = 1;

	random_fill(ours->base, MR_BYTES);
	rig.server.on_message = expect_write_in_place;
	for (uint64_t offset = 0; offset < MR_BYTES; count++) {
		struct link_transfer write = range(offset, next_length(offset, &seed), count % 2);

		await_room();
		link_write(rig.client.link, &write);
		memcpy(link_open_message(rig.client.link), &write, sizeof(write));
		link_send_message(rig.client.link, sizeof(write));
		offset += write.length;
	}
	link_flush(rig.client.link);
	TURN_UNTIL(rig.server.received_count == count && rig.client.transferred_count == count / 2);
	assert_int_equal(link_room(rig.client.link), rig_params.transfer_count);
}

static void writes_are_in_place_before_the_next_message(void **state)
{
	connect_with_mrs(LINK_USE_PEER_WRITES, -1);
	write_everything();
}

static void a_grant_is_written_and_read_back(void **state)
{
	unsigned seed = 2;

	connect_with_mrs(GRANT, -1);
	write_everything();
	memset(ours->base, 0, MR_BYTES);
	rig.client.transferred_count = 0;
	for (uint64_t offset = 0; offset < MR_BYTES;) {
		struct link_transfer read = range(offset, next_length(offset, &seed), false);

		offset += read.length;
		read.notify = offset == MR_BYTES;
		await_room();
		link_read(rig.client.link, &read);
	}
	link_flush(rig.client.link);
	TURN_UNTIL(rig.client.transferred_count == 1);
	assert_true(memcmp(ours->base, theirs->base, MR_BYTES) == 0);
}

static void a_write_completes_after_the_read_before_it(void **state)
{
	connect_with_mrs(GRANT, -1);
	struct link_transfer read = range(0, MR_BYTES - 1, false);
	struct link_transfer write = range(MR_BYTES - 1, 1, true);

	memset(theirs->base, 'x', MR_BYTES);
	link_read(rig.client.link, &read);
	link_write(rig.client.link, &write);
	link_flush(rig.client.link);
	assert_int_equal(rig.client.transferred_count, 0);
	TURN_UNTIL(rig.client.transferred_count == 1);
	assert_int_equal(((char *)ours->base)[MR_BYTES - 2], 'x');
}

static void both_sides_can_fill_the_socket_at_once(void **state)
{
	connect_with_mrs(LINK_USE_SOURCE | LINK_USE_PEER_WRITES, -1);
	struct link_mr *inbound = end_add_mr(&rig.client, MR_BYTES, LINK_USE_PEER_WRITES, -1);
	struct link_transfer there = range(0, MR_BYTES, true);
	struct link_transfer back = {theirs,       theirs->base,     MR_BYTES,
				     inbound->key, inbound->address, true};

	link_write(rig.client.link, &there);
	link_write(rig.server.link, &back);
	end_say(&rig.client, "there");
	end_say(&rig.server, "back");
	TURN_UNTIL(rig.client.received_count == 1 && rig.server.received_count == 1);
	assert_string_equal(rig.client.message, "back");
}

static void last_words_come_before_the_failure(void **state)
{
	rig_connect();
	end_say(&rig.server, "goodbye");
	end_close(&rig.server);
	end_say(&rig.client, "this is answered with a reset");
	end_say(&rig.client, "so this fails");
	assert_int_equal(rig.client.failure, 0);
	TURN_UNTIL(rig.client.failure < 0);
	assert_int_equal(rig.client.failure, -ECONNRESET);
	assert_string_equal(rig.client.message, "goodbye");
	end_say(&rig.client, "harmless");
}

static void put_frame(int fd, struct tcp_frame frame)
{
	struct tcp_header header = tcp_frame_encode(&frame);

	rig_put(fd, &header, sizeof(header));
}

static void expect_server_failure(int code)
{
	TURN_UNTIL(rig.server.failure < 0);
	assert_int_equal(rig.server.failure, code);
}

static void a_bad_frame_breaks_the_link(void **state)
{
	enum {
		WRITABLE = TCP_MRS_MAX,
		READABLE = TCP_MRS_MAX + 1
	};
	static const struct {
		struct tcp_frame frame;
		int code;
	} cases[] = {
		{{0, 1, 0, 0}, -EPROTO},
		{{TCP_FRAME_MESSAGE, 0, 0, 0}, -EPROTO},
		{{TCP_FRAME_MESSAGE, 65536 - LINK_MESSAGE_OVERHEAD + 1, 0, 0}, -EPROTO},
		{{TCP_FRAME_READ_RESPONSE, 1, 0, 0}, -EPROTO},
		{{TCP_FRAME_WRITE, 1, 0, 0}, -EACCES},
		{{TCP_FRAME_WRITE, 1, READABLE, 0}, -EACCES},
		{{TCP_FRAME_WRITE, 2, WRITABLE, 4095}, -EACCES},
		{{TCP_FRAME_WRITE, 2, WRITABLE, UINT64_MAX}, -EACCES},
		{{TCP_FRAME_READ, 1, WRITABLE, 0}, -EACCES},
		{{TCP_FRAME_READ, 4097, READABLE, 0}, -EACCES},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		int fd = rig_connect_plainly();
		struct link_mr *writable = end_add_mr(&rig.server, 4096, LINK_USE_PEER_WRITES, -1);
		struct link_mr *readable = end_add_mr(&rig.server, 4096, LINK_USE_PEER_READS, -1);
		struct tcp_frame frame = cases[i].frame; /* with an offset for its address */

		assert_int_equal(writable->key, WRITABLE);
		assert_int_equal(readable->key, READABLE);
		frame.address += (frame.key == READABLE ? readable : writable)->address;
		put_frame(fd, frame);
		expect_server_failure(cases[i].code);
		end_close(&rig.server);
		close(fd);
	}
}

static void unread_responses_are_bounded(void **state)
{
	int fd = rig_connect_plainly();

	theirs = end_add_mr(&rig.server, MR_BYTES, GRANT, -1);
	for (int i = 0; i < TCP_READS_MAX + 8; i++)
		put_frame(fd, (struct tcp_frame){TCP_FRAME_READ, MR_BYTES, theirs->key,
						 theirs->address});
	expect_server_failure(-EPROTO);
	close(fd);
}

static void a_write_is_not_sent_from_a_removed_mr(void **state)
{
	int fd = rig_connect_plainly();

	ours = end_add_mr(&rig.server, MR_BYTES, LINK_USE_SOURCE, -1);
	link_write(rig.server.link, &(struct link_transfer){ours, ours->base, .length = 4096});
	end_drop_mrs(&rig.server);
	link_flush(rig.server.link);
	expect_server_failure(-EACCES);
	close(fd);
}

static void a_removed_mr_is_out_of_reach_even_within_a_frame(void **state)
{
	static const uint32_t types[] = {TCP_FRAME_WRITE, TCP_FRAME_READ};
	static char sink[1 << 20];

	for (size_t i = 0; i < ARRAY_LENGTH(types); i++) {
		int fd = rig_connect_plainly();
		struct tcp_link *tcp = tcp_link_of(rig.server.link);

		theirs = end_add_mr(&rig.server, 4 * MR_BYTES, GRANT, -1);
		put_frame(fd,
			  (struct tcp_frame){types[i], 4 * MR_BYTES, theirs->key, theirs->address});
		TURN_UNTIL(tcp->receiver.frame.type == types[i]);
		end_drop_mrs(&rig.server);
		end_add_mr(&rig.server, 4 * MR_BYTES, GRANT, -1);
		rig_put(fd, "x", 1);
		while (recv(fd, sink, sizeof(sink), MSG_DONTWAIT) > 0)
			continue;
		expect_server_failure(-EACCES);
		end_close(&rig.server);
		close(fd);
	}
}

static void a_shrunken_file_breaks_the_link_and_not_the_process(void **state)
{
	static const uint32_t cases[][2] = {{MIB, 100}, {0, 2 * MIB}};

	for (size_t i = 0; i < 2 * ARRAY_LENGTH(cases); i++) {
		int fd = memfd_create("shrunken", 0);

		assert_int_equal(ftruncate(fd, MIB), 0);
		connect_with_mrs(GRANT, fd);
		struct link_transfer transfer = range(cases[i / 2][0], cases[i / 2][1], false);

		(i % 2 == 0 ? link_write : link_read)(rig.client.link, &transfer);
		link_flush(rig.client.link);
		expect_server_failure(-EFAULT);
		TURN_UNTIL(rig.client.failure < 0);
		end_close(&rig.client);
		end_close(&rig.server);
		close(fd);
	}
}

static void parse(const char *bytes, size_t size)
{
	struct tcp_link *tcp = tcp_link_of(rig.server.link);
	struct iovec space[2];

	tcp_pd_hold(tcp->link.pd);
	assert_int_equal(tcp_parser_space(tcp, space), 0);
	size_t placed = min_u64(size, space[0].iov_len);

	if (placed > 0)
		memcpy(space[0].iov_base, bytes, placed);
	memcpy(space[1].iov_base, bytes + placed, size - placed);
	assert_int_equal(tcp_parser_advance(tcp, size), 0);
	tcp_pd_release(tcp->link.pd);
}

static void the_manuals_example_parses_however_it_is_cut(void **state)
{
	static const char example[46] = "\0\0\0\2\0\0\0\4\0\0\x20\0\0\0\0\0\0\0\x10\0abcd"
					"\0\0\0\1\0\0\0\2\0\0\0\0\0\0\0\0\0\0\0\0ok";

	connect_with_mrs(GRANT, -1);
	theirs->address = 0; /* as in the example */
	for (size_t step = 1; step <= sizeof(example); step++) {
		memset(theirs->base, 0, 8192);
		for (size_t at = 0; at < sizeof(example); at += step)
			parse(example + at, min_u64(step, sizeof(example) - at));
		assert_string_equal((char *)theirs->base + 4096, "abcd");
		assert_string_equal(rig.server.message, "ok");
		assert_int_equal(rig.server.received_count, step);
	}
}

static struct workers workers;

static void start_server(struct task *task)
{
	link_start(rig.server.link, workers.loops[0], &end_user, &rig.server);
}

static void echo(const void *message, size_t size)
{
	end_say(&rig.server, rig.server.message);
}

static void mrs_come_and_go_while_another_thread_runs_the_link(void **state)
{
	struct task start = {.run = start_server};
	struct error error;

	assert_int_equal(workers_start(&workers, 1, SPIN_BRIEFLY, &error), 0);
	rig_dial((struct link_route){.peer = rig.listener->bound, .tos = -1});
	link_start(rig.client.link, rig.loop, &end_user, &rig.client);
	ours = end_add_mr(&rig.client, 4096, LOCAL, -1);
	rig.server.on_message = echo;
	loop_post(workers.loops[0], &start);
	for (unsigned i = 1; i <= 200; i++) {
		theirs = end_add_mr(&rig.server, 4096, LINK_USE_PEER_WRITES, -1);
		struct link_transfer write = range(0, 4096, false);

		link_write(rig.client.link, &write);
		end_say(&rig.client, "written");
		end_add_mr(&rig.server, 4096, GRANT, -1);
		TURN_UNTIL(rig.client.received_count == i);
		end_drop_mrs(&rig.server);
	}
	loop_stop(workers.loops[0]);
	pthread_join(workers.threads[0], NULL);
	end_close(&rig.server);
	loop_destroy(workers.loops[0]);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		RIG_TEST(writes_are_in_place_before_the_next_message),
		RIG_TEST(a_grant_is_written_and_read_back),
		RIG_TEST(a_write_completes_after_the_read_before_it),
		RIG_TEST(both_sides_can_fill_the_socket_at_once),
		RIG_TEST(last_words_come_before_the_failure),
		RIG_TEST(a_bad_frame_breaks_the_link),
		RIG_TEST(unread_responses_are_bounded),
		RIG_TEST(a_write_is_not_sent_from_a_removed_mr),
		RIG_TEST(a_removed_mr_is_out_of_reach_even_within_a_frame),
		RIG_TEST(a_shrunken_file_breaks_the_link_and_not_the_process),
		RIG_TEST(the_manuals_example_parses_however_it_is_cut),
		RIG_TEST(mrs_come_and_go_while_another_thread_runs_the_link),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
