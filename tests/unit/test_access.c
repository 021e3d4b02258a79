#include <arpa/inet.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "server/export/access.h"

static struct error error;

static struct sockaddr_storage peer_at(const char *text)
{
	struct sockaddr_storage peer = {0};

	if (inet_pton(AF_INET, text, &((struct sockaddr_in *)&peer)->sin_addr) == 1)
		peer.ss_family = AF_INET;
	else if (inet_pton(AF_INET6, text, &((struct sockaddr_in6 *)&peer)->sin6_addr) == 1)
		peer.ss_family = AF_INET6;
	return peer;
}

static void rules_give_these_grades(void **state)
{
	static const struct {
		const char *rules[3], *identity, *peer;
		enum access_grade grade;
	} cases[] = {
		{{NULL}, "", "192.0.2.1", ACCESS_WRITE},
		{{"alice", "bob,ro"}, "alice", "192.0.2.1", ACCESS_WRITE},
		{{"alice", "bob,ro"}, "bob", "192.0.2.1", ACCESS_READ},
		{{"alice", "bob,ro"}, "Alice", "192.0.2.1", ACCESS_NONE},
		{{"alice"}, "", "192.0.2.1", ACCESS_NONE},
		{{"alice", "alice,ro"}, "alice", "192.0.2.1", ACCESS_READ},
		{{"192.0.2.0/25"}, "bob", "192.0.2.127", ACCESS_WRITE},
		{{"192.0.2.0/25"}, "bob", "192.0.2.128", ACCESS_NONE},
		{{"192.0.2.0/25"}, "bob", "::ffff:192.0.2.1", ACCESS_WRITE},
		{{"::ffff:192.0.2.0/120"}, "bob", "192.0.2.1", ACCESS_WRITE},
		{{"192.0.2.0/24,ro", "192.0.2.7"}, "", "192.0.2.7", ACCESS_WRITE},
		{{"192.0.2.7,ro", "192.0.2.0/24"}, "", "192.0.2.7", ACCESS_READ},
		{{"2001:db8::/32"}, "", "2001:db8::1", ACCESS_WRITE},
		{{"2001:db8::/32"}, "", "2001:db9::1", ACCESS_NONE},
		{{"::/0"}, "", "192.0.2.1", ACCESS_NONE},
		{{"0.0.0.0/0"}, "", "2001:db8::1", ACCESS_NONE},
		{{"0.0.0.0/0", "::/0"}, "", "of no family", ACCESS_NONE},
		{{"alice", "192.0.2.0/24"}, "alice", "192.0.2.1", ACCESS_WRITE},
		{{"alice", "192.0.2.0/24"}, "alice", "198.51.100.1", ACCESS_NONE},
		{{"alice", "192.0.2.0/24"}, "bob", "192.0.2.1", ACCESS_NONE},
		{{"alice", "192.0.2.0/24,ro"}, "alice", "192.0.2.1", ACCESS_READ},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		struct sockaddr_storage peer = peer_at(cases[i].peer);
		struct access_rules rules = {0};

		for (const char *const *rule = cases[i].rules; *rule != NULL; rule++)
			assert_int_equal(access_add_rule(&rules, *rule, &error), 0);
		if (access_grade(&rules, cases[i].identity, &peer) != cases[i].grade)
			fail_msg("case %zu", i);
	}
}

static void a_stray_space_is_named(void **state)
{
	static const char *const texts[] = {"alice, ro", "alice ,ro", "192.0.2.0/24 ro"};
	struct access_rules rules = {0};

	for (size_t i = 0; i < ARRAY_LENGTH(texts); i++) {
		assert_int_equal(access_add_rule(&rules, texts[i], &error), -EINVAL);
		assert_non_null(strstr(error.text, "a space"));
	}
	assert_int_equal(access_add_rule(&rules, "alice smith,ro", &error), 0);
}

static void a_mistyped_rule_is_refused(void **state)
{
	static const char *const texts[] = {
		"",          ",ro",        "alice,rw",  "alice,bob",    "alice,ro,ro",
		"192.0.2",   "192.0.2.*",  "1.2.3.256", "192.0.2.0/33", "192.0.2.0/",
		"0.0.0.0/x", "0.0.0.0/-0", "::/129",    "[::1]",        "192.0.2.5/24",
	};
	struct access_rules rules = {0};

	for (size_t i = 0; i < ARRAY_LENGTH(texts); i++) {
		if (access_add_rule(&rules, texts[i], &error) != -EINVAL)
			fail_msg("took '%s'", texts[i]);
	}
	assert_non_null(strstr(error.text, "write 192.0.2.0/24"));
	for (int i = 0; i < ACCESS_RULES_MAX; i++)
		assert_int_equal(access_add_rule(&rules, "alice", &error), 0);
	assert_int_equal(access_add_rule(&rules, "alice", &error), -E2BIG);
}

static void an_identity_must_have_a_key(void **state)
{
	const char *text = "alice:00112233445566778899aabbccddeeff";
	struct access_rules rules = {0};
	struct keyring *keyring;

	assert_int_equal(keyring_parse("/k", text, strlen(text), &keyring, &error), 0);
	assert_int_equal(access_add_rule(&rules, "192.0.2.1", &error), 0);
	assert_int_equal(access_check_rules(&rules, NULL, &error), 0);
	assert_int_equal(access_add_rule(&rules, "alice,ro", &error), 0);
	assert_int_equal(access_check_rules(&rules, keyring, &error), 0);
	assert_int_equal(access_check_rules(&rules, NULL, &error), -EINVAL);
	assert_int_equal(access_add_rule(&rules, "host.example", &error), 0);
	assert_int_equal(access_check_rules(&rules, keyring, &error), -EINVAL);
	keyring_destroy(keyring);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(rules_give_these_grades),
		cmocka_unit_test(a_stray_space_is_named),
		cmocka_unit_test(a_mistyped_rule_is_refused),
		cmocka_unit_test(an_identity_must_have_a_key),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
