#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#include "common/auth/keyring.h"

#define HEX "00112233445566778899aabbccddeeff"
#define SECRET "\x00\x11\x22\x33\x44\x55\x66\x77\x88\x99\xaa\xbb\xcc\xdd\xee\xff"

static struct error error;

static void expect_words(const char *words)
{
	if (strstr(error.text, words) == NULL)
		fail_msg("'%s' lacks '%s'", error.text, words);
}

static void files_as_people_save_them_read_the_same(void **state)
{
	static const char *const texts[] = {
		"alice:" HEX,
		"alice:" HEX "\r\nbob:" HEX "\r\n",
		"# old Mac\ralice:" HEX "\r",
		"\xef\xbb\xbf"
		"alice:" HEX "\n",
		"\n  # a comment: with a colon\n\t alice : " HEX "  # her laptop\n\n",
		"alice:00112233445566778899AABBCCDDEEFF\n",
	};

	for (size_t i = 0; i < ARRAY_LENGTH(texts); i++) {
		struct keyring *keyring;

		assert_int_equal(keyring_parse("/k", texts[i], strlen(texts[i]), &keyring, &error),
				 0);
		assert_string_equal(keyring_key(keyring, 0)->identity, "alice");
		assert_int_equal(keyring_key(keyring, 0)->secret_size, 16);
		assert_memory_equal(keyring_key(keyring, 0)->secret, SECRET, 16);
		assert_false(keyring_has_identity(keyring, "alic"));
		keyring_destroy(keyring);
	}
}

static void expect_fault(const char *text, size_t size, const char *words)
{
	struct keyring *keyring;

	assert_true(keyring_parse("/k", text, size, &keyring, &error) < 0);
	expect_words(words);
	assert_null(strstr(error.text, "00112233"));
}

static void a_fault_gives_file_line_and_cause_but_no_secret(void **state)
{
	static const char *const cases[][2] = {
		{"\r\n" HEX, "/k, line 2: there is no ':'"},
		{":" HEX, "line 1: the identity has 0"},
		{"a\033b:" HEX, "character 2 of the identity"},
		{HEX ":alice", "character 2 of the key"},
		{"a:0x" HEX, "character 2 of the key"},
		{"a:" HEX "0", "33 hex digits"},
		{"a:00112233", "8 hex digits"},
		{"a:" HEX "\na:" HEX "\na:" HEX "\na:" HEX "\na:" HEX,
		 "line 5: an identity may have"},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++)
		expect_fault(cases[i][0], strlen(cases[i][0]), cases[i][1]);
	expect_fault("\xff\xfe"
		     "a\0:\0",
		     6, "save the file as UTF-8");
}

static void limits_are_refusals(void **state)
{
	static char text[64 * (KEYRING_KEYS_MAX + 1)];

	text_format(text, sizeof(text), "a:%0*d", 2 * KEY_BYTES_MAX + 2, 0);
	expect_fault(text, strlen(text), "514 hex digits");
	text_format(text, sizeof(text), "%0*d:" HEX, IDENTITY_BYTES, 0);
	expect_fault(text, strlen(text), "129 characters");
	text[0] = '\0';
	for (int i = 0; i <= KEYRING_KEYS_MAX; i++)
		text_append(text, sizeof(text), "%d:" HEX "\n", i);
	expect_fault(text, strlen(text), "line 1025: there are more than 1024");
}

static struct key load_first(const char *path)
{
	struct keyring *keyring;

	assert_int_equal(keyring_load(path, &keyring, &error), 0);

	struct key key = *keyring_key(keyring, 0);

	keyring_destroy(keyring);
	return key;
}

static void a_file_is_private_bounded_and_never_overwritten(void **state)
{
	char directory[] = "/tmp/rdma-nbd-keys-XXXXXX", path[64];
	struct keyring *keyring;

	text_format(path, sizeof(path), "%s/k", mkdtemp(directory));
	assert_int_equal(keyring_load_for_server(path, true, &keyring, &error), -ENOENT);
	assert_int_equal(key_file_create(path, "alice", &error), 0);

	struct key key = load_first(path);

	assert_int_equal(key.secret_size, 32);
	assert_int_equal(key_file_create(path, "bob", &error), -EEXIST);
	assert_memory_equal(load_first(path).secret, key.secret, key.secret_size);

	assert_int_equal(truncate(path, KEY_FILE_BYTES_MAX + 1), 0);
	assert_int_equal(keyring_load(path, &keyring, &error), -EFBIG);
	assert_int_equal(chmod(path, 0640), 0);
	assert_int_equal(keyring_load(path, &keyring, &error), -EPERM);
	expect_words("chmod 600");
	assert_int_equal(keyring_load(directory, &keyring, &error), -EINVAL);
	assert_int_equal(unlink(path), 0);
	assert_int_equal(rmdir(directory), 0); /* no draft is left */
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(files_as_people_save_them_read_the_same),
		cmocka_unit_test(a_fault_gives_file_line_and_cause_but_no_secret),
		cmocka_unit_test(limits_are_refusals),
		cmocka_unit_test(a_file_is_private_bounded_and_never_overwritten),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
