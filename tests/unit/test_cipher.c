/* Includes the source, to bring a key to its limit without encrypting 16 TiB. */
#include "common/auth/cipher.c" // NOLINT(bugprone-suspicious-include)

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

static struct error error;

/* With one key for both directions, a cipher opens what it has encrypted. */
static int set_up(void **state)
{
	const struct cipher_keys zeroes = {0};

	return cipher_create(&zeroes, (struct cipher **)state, &error);
}

static int tear_down(void **state)
{
	cipher_destroy(*state);
	return 0;
}

struct message {
	uint8_t bytes[16 + CIPHER_TAG_BYTES];
};

static struct message encrypt_zeroes(struct cipher *cipher)
{
	struct message message = {0};

	assert_int_equal(cipher_encrypt(cipher, message.bytes, 16, message.bytes, &error), 0);
	return message;
}

static int open_copy(struct cipher *cipher, struct message message, size_t size)
{
	return cipher_decrypt(cipher, message.bytes, &size, &error);
}

/* Test case 14 of McGrew and Viega's GCM specification: all zeroes. */
static void the_first_message_matches_the_published_vector(void **state)
{
	struct message message = encrypt_zeroes(*state);
	size_t size = sizeof(message);

	assert_memory_equal(message.bytes,
			    "\xce\xa7\x40\x3d\x4d\x60\x6b\x6e\x07\x4e\xc5\xd3\xba\xf3\x9d\x18"
			    "\xd0\xd1\xc8\xa7\x99\x99\x6b\xf0\x26\x5b\x98\xb5\xd4\x8a\xb9\x19",
			    sizeof(message));
	assert_int_equal(cipher_decrypt(*state, message.bytes, &size, &error), 0);
	assert_int_equal(size, 16);
	assert_memory_equal(message.bytes, (uint8_t[16]){0}, 16);
}

static void a_replay_ends_the_stream(void **state)
{
	struct message first = encrypt_zeroes(*state);

	encrypt_zeroes(*state);

	struct message third = encrypt_zeroes(*state);

	assert_int_equal(open_copy(*state, first, sizeof(first)), 0);
	assert_int_equal(open_copy(*state, first, sizeof(first)), -EBADMSG);
	assert_int_equal(open_copy(*state, third, sizeof(third)), -EBADMSG);
}

static void every_flipped_bit_and_every_cut_is_caught(void **state)
{
	for (size_t i = 0; i < 9 * sizeof(struct message); i++) {
		void *cipher = NULL;

		set_up(&cipher);
		assert(cipher != NULL);

		struct message message = encrypt_zeroes(cipher);
		size_t size = sizeof(message);

		if (i < 8 * size)
			message.bytes[i / 8] ^= BIT(i % 8);
		else
			size = i - 8 * size;
		assert_int_equal(open_copy(cipher, message, size), -EBADMSG);
		tear_down(&cipher);
	}
}

static void a_key_expires_at_its_limit(void **state)
{
	struct cipher *cipher = *state;

	cipher->send.block_count = KEY_BLOCKS_MAX - 2;

	struct message message = encrypt_zeroes(cipher);

	assert_int_equal(cipher_encrypt(cipher, "x", 1, message.bytes, &error), -EKEYEXPIRED);
}

#define CIPHER_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		CIPHER_TEST(the_first_message_matches_the_published_vector),
		CIPHER_TEST(a_replay_ends_the_stream),
		cmocka_unit_test(every_flipped_bit_and_every_cut_is_caught),
		CIPHER_TEST(a_key_expires_at_its_limit),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
