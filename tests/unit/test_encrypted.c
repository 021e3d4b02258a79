/* One encrypted link over an inner link that hands its own messages back to it. */
#include <endian.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "common/base/random.h"
#include "common/link/encrypted.h"
#include "common/loop/driver.h"

enum {
	INNER_CAPACITY = 1016,
	INNER_BUFFERS = 2,
	MR_BYTES = 8192,
};

static const struct cipher_keys keys = {.send.key = {7}, .receive.key = {7}};
static struct error error;

static struct rig {
	struct link inner, *encrypted;
	struct loop *loop;
	const struct link_user *inner_user;
	void *inner_context;
	uint64_t buffers[INNER_BUFFERS][INNER_CAPACITY / 8];
	size_t sizes[INNER_BUFFERS];
	unsigned sent_count;

	uint8_t source[MR_BYTES], inbound[MR_BYTES];
	unsigned received_count, writable_count, broken_count;
	int failure;
} rig;

static void inner_start(struct link *link, struct loop *loop, const struct link_user *user,
			void *context)
{
	rig.inner_user = user;
	rig.inner_context = context;
}

static void *inner_open_message(struct link *link)
{
	return rig.sent_count < INNER_BUFFERS ? rig.buffers[rig.sent_count] : NULL;
}

static void inner_send_message(struct link *link, size_t size)
{
	assert_in_range(size, 1, INNER_CAPACITY);
	rig.sizes[rig.sent_count++] = size;
}

static void do_nothing(struct link *link)
{
}

/* Each message holds the number of bytes that must be in place before it. */
static void received(void *context, void *message, size_t size)
{
	assert_true(size >= sizeof(uint64_t));
	assert_memory_equal(rig.inbound, rig.source, *(uint64_t *)message);
	rig.received_count++;
}

static void writable(void *context)
{
	rig.writable_count++;
	loop_stop(rig.loop);
}

static void broken(void *context, int code, const struct error *why)
{
	rig.failure = code;
	rig.broken_count++;
}

static void inner_destroy(struct link *link, struct wait_group *group)
{
}

static int set_up(void **state)
{
	static const struct link_ops ops = {
		.start = inner_start,
		.open_message = inner_open_message,
		.send_message = inner_send_message,
		.flush = do_nothing,
		.stop = do_nothing,
		.destroy = inner_destroy,
	};
	static const struct link_user user = {
		.received = received, .writable = writable, .broken = broken};

	rig = (struct rig){.inner = {.ops = &ops, .message_capacity = INNER_CAPACITY},
			   .encrypted = &rig.inner};
	random_fill(rig.source, sizeof(rig.source));
	assert_int_equal(loop_create(&rig.loop, &error), 0);
	assert_int_equal(link_encrypt(&rig.encrypted, &keys, rig.inbound, MR_BYTES, &error), 0);
	link_start(rig.encrypted, rig.loop, &user, NULL);
	return 0;
}

static int tear_down(void **state)
{
	link_stop(rig.encrypted);
	link_destroy(rig.encrypted, NULL);
	loop_destroy(rig.loop);
	return 0;
}

static void queue_write(uint64_t offset, uint32_t length)
{
	link_write(rig.encrypted, &(struct link_transfer){.data = rig.source + offset,
							  .length = length,
							  .peer_address = offset});
}

static void queue_message(uint64_t placed, size_t size)
{
	*(uint64_t *)link_open_message(rig.encrypted) = placed;
	link_send_message(rig.encrypted, size);
}

static void carry_all(void)
{
	while (rig.sent_count > 0) {
		for (unsigned i = 0; i < rig.sent_count; i++)
			rig.inner_user->received(rig.inner_context, rig.buffers[i], rig.sizes[i]);
		rig.sent_count = 0;
		rig.inner_user->writable(rig.inner_context);
	}
}

static void writes_of_any_size_precede_their_messages(void **state)
{
	for (uint32_t length = 1; length < 3 * INNER_CAPACITY; length++) {
		memset(rig.inbound, 0, sizeof(rig.inbound));
		rig.received_count = 0;
		queue_write(0, length);
		queue_message(length, 8 + length % 100);
		queue_write(length, 1000);
		queue_message(length + 1000, rig.encrypted->message_capacity);
		link_flush(rig.encrypted);
		carry_all();
		assert_int_equal(rig.received_count, 2);
		assert_int_equal(rig.inbound[length + 1000], 0);
	}
	assert_int_equal(rig.broken_count, 0);
}

static void small_things_share_a_message_and_none_shows(void **state)
{
	for (uint64_t i = 0; i < 8; i++)
		queue_write(64 * i, 64);
	queue_message(512, 8);
	link_flush(rig.encrypted);
	assert_int_equal(rig.sent_count, 1);
	assert_null(memmem(rig.buffers, sizeof(rig.buffers), rig.source, 16));
	carry_all();
	assert_int_equal(rig.received_count, 1);
}

static void a_full_queue_calls_back_once_it_has_drained(void **state)
{
	unsigned writes = 0, messages = 0;

	for (; link_room(rig.encrypted) > 0; writes++)
		queue_write(writes, 1);
	for (; link_open_message(rig.encrypted) != NULL; messages++)
		queue_message(writes, 8);
	link_flush(rig.encrypted);
	assert_int_equal(rig.writable_count, 0);
	carry_all();
	loop_run(rig.loop);
	assert_int_equal(rig.writable_count, 1);
	assert_int_equal(rig.received_count, messages);
	assert_int_equal(link_room(rig.encrypted), writes);
}

static void expect_only_a_failure(int code)
{
	static const uint8_t zeroes[MR_BYTES];

	carry_all();
	rig.inner_user->broken(rig.inner_context, -ECONNRESET, &error);
	assert_int_equal(rig.failure, code);
	assert_int_equal(rig.broken_count, 1);
	assert_int_equal(rig.received_count, 0);
	assert_memory_equal(rig.inbound, zeroes, MR_BYTES);
}

static void a_damaged_message_places_nothing(void **state)
{
	queue_write(0, 4096);
	queue_message(0, 8);
	link_flush(rig.encrypted);
	rig.buffers[0][100] ^= 1;
	expect_only_a_failure(-EBADMSG);
}

static void a_read_breaks_the_link(void **state)
{
	link_read(rig.encrypted, &(struct link_transfer){.data = rig.source, .length = 1});
	loop_turn(rig.loop);
	expect_only_a_failure(-EACCES);
}

static void a_bad_record_from_a_key_holder_places_nothing(void **state)
{
	static const uint64_t cases[][3] = {
		/* kind, length, offset */
		{2, 16, MR_BYTES - 15},
		{2, 16, UINT64_MAX - 7},
		{2, 17, 0},
		{2, UINT32_MAX, 0},
		{1, 0, 0},
		{1, 16, 1},
		{3, 16, 0},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		uint64_t record[] = {htole64(cases[i][0] | cases[i][1] << 32), htole64(cases[i][2]),
				     UINT64_MAX, UINT64_MAX};
		struct cipher *cipher;

		set_up(state);
		assert_int_equal(cipher_create(&keys, &cipher, &error), 0);
		assert_int_equal(
			cipher_encrypt(cipher, record, sizeof(record), rig.buffers, &error), 0);
		cipher_destroy(cipher);
		inner_send_message(&rig.inner, sizeof(record) + CIPHER_TAG_BYTES);
		expect_only_a_failure(-EPROTO);
		tear_down(state);
	}
}

#define RIG_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		RIG_TEST(writes_of_any_size_precede_their_messages),
		RIG_TEST(small_things_share_a_message_and_none_shows),
		RIG_TEST(a_full_queue_calls_back_once_it_has_drained),
		RIG_TEST(a_damaged_message_places_nothing),
		RIG_TEST(a_read_breaks_the_link),
		cmocka_unit_test(a_bad_record_from_a_key_holder_places_nothing),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
