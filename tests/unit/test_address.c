#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <netinet/in.h>
#include <string.h>

#include "common/link/address.h"

static struct error error;

static void addresses_come_back_in_their_shortest_form(void **state)
{
	static const struct {
		const char *text, *host, *shortest;
		enum link_kind kind;
		uint16_t port;
	} cases[] = {
		{"store", "store", "store", LINK_RDMA, 10810},
		{"rdma://store:10810/", "store", "store", LINK_RDMA, 10810},
		{"TCP://10.0.0.1:1", "10.0.0.1", "tcp://10.0.0.1:1", LINK_TCP, 1},
		{"[fd00::1]:65535", "fd00::1", "[fd00::1]:65535", LINK_RDMA, 65535},
		{"tcp://[fe80::1%lo]", "fe80::1%lo", "tcp://[fe80::1%lo]", LINK_TCP, 10810},
		{"tcp://", "", "tcp://", LINK_TCP, 10810},
		{"rdma://", "", "rdma://", LINK_RDMA, 10810},
		{":0", "", ":0", LINK_RDMA, 0},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		struct address address;

		assert_int_equal(address_parse_listen(cases[i].text, &address, &error), 0);
		assert_int_equal(address.kind, cases[i].kind);
		assert_string_equal(address.host, cases[i].host);
		assert_int_equal(address.port, cases[i].port);
		assert_string_equal(address_text(&address).text, cases[i].shortest);
	}
}

static void bad_addresses_are_explained(void **state)
{
	static const char *const cases[][2] = {
		{"", "host is missing"},   {"tcp://:1", "host is missing"},
		{"nbd://a", "scheme"},     {"fd00::1", "in brackets"},
		{"[fd00::1", "misplaced"}, {"[fd00::1]1", "misplaced"},
		{"a:", "not a port"},      {"a:0", "not a port"},
		{"a:65536", "not a port"}, {"a:+1", "not a port"},
		{"a b", "stray"},          {"a/disk", "leave out '/disk'"},
	};
	struct address address;

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		assert_int_equal(address_parse(cases[i][0], &address, &error), -EINVAL);
		assert_non_null(strstr(error.text, cases[i][1]));
	}
}

static void a_target_may_name_an_export(void **state)
{
	struct target target;

	assert_int_equal(target_parse("tcp://[::1]:7/vm:1/a://b", &target, &error), 0);
	assert_string_equal(address_text(&target.address).text, "tcp://[::1]:7");
	assert_string_equal(target.export_name, "vm:1/a://b");
	assert_int_equal(target_parse("store", &target, &error), 0);
	assert_string_equal(target.export_name, "");
}

static void long_parts_are_refused_and_never_cut(void **state)
{
	struct target target;
	char text[300];

	text_format(text, sizeof(text), "a/%0255d", 0);
	assert_int_equal(target_parse(text, &target, &error), 0);
	assert_int_equal(strlen(target.export_name), 255);
	text_format(text, sizeof(text), "a/%0256d", 0);
	assert_int_equal(target_parse(text, &target, &error), -EINVAL);
	text_format(text, sizeof(text), "%0256d", 0);
	assert_int_equal(target_parse(text, &target, &error), -EINVAL);
	text_format(text, sizeof(text), "a:%032d", 11);
	assert_int_equal(target_parse(text, &target, &error), -EINVAL);
}

static int resolve(const char *text, struct address_text *numeric)
{
	struct sockaddr_storage socket;
	struct address address;

	assert_int_equal(address_parse_listen(text, &address, &error), 0);
	int err = address_resolve(&address, &socket, &error);

	address = address_of_socket(address.kind, &socket);
	*numeric = address_text(&address);
	return err;
}

static void addresses_resolve(void **state)
{
	static const char *const cases[][2] = {
		{"localhost:5", "127.0.0.1:5"},
		{"[::1]", "[::1]"},
		{"[fe80::1%lo]:9", "[fe80::1%lo]:9"},
		{"[::ffff:127.0.0.1]:9", "127.0.0.1:9"},
	};
	struct address_text numeric;

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		assert_int_equal(resolve(cases[i][0], &numeric), 0);
		assert_string_equal(numeric.text, cases[i][1]);
	}
	assert_int_equal(resolve(":1", &numeric), 0);
	assert_true(strcmp(numeric.text, "[::]:1") == 0 || strcmp(numeric.text, "0.0.0.0:1") == 0);
}

/* None of these reaches a name server. */
static void what_cannot_be_resolved_is_explained(void **state)
{
	struct address_text numeric;

	assert_int_equal(resolve("[fe80::1%missing]", &numeric), -EADDRNOTAVAIL);
	assert_non_null(strstr(error.text, "cannot resolve 'fe80::1%missing'"));
	assert_int_equal(resolve("[fe80::1]", &numeric), -EINVAL);
	assert_non_null(strstr(error.text, "name its interface"));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(addresses_come_back_in_their_shortest_form),
		cmocka_unit_test(bad_addresses_are_explained),
		cmocka_unit_test(a_target_may_name_an_export),
		cmocka_unit_test(long_parts_are_refused_and_never_cut),
		cmocka_unit_test(addresses_resolve),
		cmocka_unit_test(what_cannot_be_resolved_is_explained),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
