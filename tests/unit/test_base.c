/* The base library: arenas, quantities, lists, log lines, ids, errors and arithmetic. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/arena.h"
#include "common/base/host.h"
#include "common/base/list.h"
#include "common/base/log.h"
#include "common/base/quantity.h"

#include <cmocka.h>

#include "common/cli/log_output.h"

enum {
	PAGE_COUNT = 200, /* not a whole number of words */
};

static size_t lowest_free_run(const bool *is_used, size_t count)
{
	for (size_t page = 0, run = 0; page < PAGE_COUNT; page++) {
		run = is_used[page] ? 0 : run + 1;
		if (run == count)
			return page + 1 - count;
	}
	return PAGE_COUNT;
}

static void an_arena_gives_the_lowest_free_run(void **state)
{
	struct {
		size_t offset, size;
	} runs[16] = {0};
	bool is_used[PAGE_COUNT] = {0};
	unsigned short chance[3] = {1};
	struct arena arena;

	arena_init(&arena, (size_t)PAGE_COUNT * ARENA_PAGE_BYTES + 100);
	for (unsigned step = 0; step < 20000; step++) {
		size_t i = (size_t)nrand48(chance) % ARRAY_LENGTH(runs);
		size_t bound = (size_t)(step % 2 ? 8 : PAGE_COUNT + 8) * ARENA_PAGE_BYTES;
		bool is_taken = runs[i].size > 0;
		size_t size = is_taken ? runs[i].size : 1 + (size_t)nrand48(chance) % bound;
		size_t count = round_up(size, ARENA_PAGE_BYTES) / ARENA_PAGE_BYTES;
		size_t expected = lowest_free_run(is_used, count);

		if (is_taken) {
			arena_give_back(&arena, runs[i].offset, size);
		} else if (arena_take(&arena, size, &runs[i].offset)) {
			assert_int_equal(runs[i].offset, expected * ARENA_PAGE_BYTES);
		} else {
			assert_int_equal(expected, PAGE_COUNT);
			continue;
		}
		memset(is_used + runs[i].offset / ARENA_PAGE_BYTES, !is_taken, count);
		runs[i].size = is_taken ? 0 : size;
	}
	arena_destroy(&arena);
}

typedef int parser(const char *text, uint64_t *value, struct error *error);

static void expect_parsed(parser *parse, const char *text, uint64_t expected)
{
	struct error error;
	uint64_t value = 0;

	assert_int_equal(parse(text, &value, &error), 0);
	assert_int_equal(value, expected);
}

static void expect_refusal(parser *parse, const char *text)
{
	struct error error;
	uint64_t value;

	assert_int_equal(parse(text, &value, &error), -EINVAL);
	assert_non_null(strstr(error.text, text));
}

static int port_parse(const char *text, uint64_t *value, struct error *error)
{
	return number_parse(text, 1, 65535, value, error);
}

static void quantities_parse(void **state)
{
	expect_parsed(size_parse, "0", 0);
	expect_parsed(size_parse, "010", 10);
	expect_parsed(size_parse, "64k", 64 * KIB);
	expect_parsed(size_parse, "10GiB", 10 * GIB);
	expect_parsed(size_parse, "8388607T", 8388607 * KIB * GIB);
	expect_parsed(duration_parse, "30", 30 * SECOND);
	expect_parsed(duration_parse, "500ms", 500 * MILLISECOND);
	expect_parsed(duration_parse, "10m", 600 * SECOND);
	expect_parsed(duration_parse, "Forever", FOREVER);
	expect_parsed(size_parse, "1.5G", 1536 * MIB);
	expect_parsed(size_parse, "1.1G", 1181118464); /* the next multiple of 4 KiB */
	expect_parsed(size_parse, "0.5K", 512);
	expect_parsed(duration_parse, "10min", 600 * SECOND);
	expect_parsed(duration_parse, "0.25", 250 * MILLISECOND);
	expect_parsed(port_parse, "1", 1);
	expect_parsed(port_parse, "65535", 65535);
}

static void bad_quantities_are_quoted_back(void **state)
{
	static const char *const never_valid[] = {
		"",   "-1",  "+1",   " 1", "1 ",   "1.",
		".5", "1,5", "0x10", "K",  "10GG", "18446744073709551616",
	};

	for (size_t i = 0; i < ARRAY_LENGTH(never_valid); i++) {
		expect_refusal(size_parse, never_valid[i]);
		expect_refusal(duration_parse, never_valid[i]);
		expect_refusal(port_parse, never_valid[i]);
	}
	expect_refusal(size_parse, "8388608T");
	expect_refusal(size_parse, "16777216T");
	expect_refusal(duration_parse, "18446744074s");
	expect_refusal(size_parse, "1.5");
	expect_refusal(size_parse, "1.5GB");
	expect_refusal(size_parse, "16777215.999999999T");
	expect_refusal(port_parse, "1.0");
	expect_refusal(port_parse, "0");
	expect_refusal(port_parse, "65536");
}

static void quantities_print(void **state)
{
	assert_string_equal(size_text(0).text, "0 bytes");
	assert_string_equal(size_text(1023).text, "1023 bytes");
	assert_string_equal(size_text(1536).text, "1.5 KiB");
	assert_string_equal(size_text(10 * GIB).text, "10 GiB");
	assert_string_equal(size_text(UINT64_MAX).text, "16777216.0 TiB");
	assert_string_equal(duration_text(0).text, "0 s");
	assert_string_equal(duration_text(90 * SECOND).text, "1.5 min");
	assert_string_equal(duration_text(FOREVER).text, "forever");

	/* What a message prints can be given to an option. */
	for (uint64_t bytes = 768; bytes < KIB * KIB * GIB; bytes *= 2)
		expect_parsed(size_parse, size_text(bytes).text, bytes);
	for (uint64_t duration = 1500; duration <= 1500 * SECOND; duration *= 1000)
		expect_parsed(duration_parse, duration_text(duration).text, duration);
	expect_parsed(duration_parse, duration_text(5400 * SECOND).text, 5400 * SECOND);
}

struct item {
	char name;
	struct list node;
};

static void expect_names(struct list *head, const char *expected)
{
	char names[8] = "";

	list_for_each(item, head, struct item, node) {
		assert_ptr_equal(item->node.next->prev, &item->node);
		text_append(names, sizeof(names), "%c", item->name);
	}
	assert_string_equal(names, expected);
}

static void lists_keep_their_order(void **state)
{
	struct item items[] = {{.name = 'a'}, {.name = 'b'}, {.name = 'c'}, {.name = 'd'}};
	struct list one, two;

	list_init(&one);
	list_init(&two);
	list_remove(&items[0].node);
	list_splice(&one, &two);
	assert_null(list_pop(&one, struct item, node));
	for (size_t i = 0; i < ARRAY_LENGTH(items); i++)
		list_append(i % 2 ? &two : &one, &items[i].node);
	list_splice(&one, &two);
	expect_names(&one, "acbd");
	assert_true(list_is_empty(&two));

	list_for_each(item, &one, struct item, node)
		if (item->name >= 'c')
			list_remove(&item->node);
	assert_false(list_is_linked(&items[3].node));
	list_insert_after(&items[0].node, &items[3].node);
	assert_ptr_equal(list_pop(&one, struct item, node), &items[0]);
	expect_names(&one, "db");
}

static void escaping_leaves_only_printable_text(void **state)
{
	static const char *const cases[][2] = {
		{"d\xc3\xa9j\xe2\x82\xac\xf0\x9f\x92\xbe",
		 "d\xc3\xa9j\xe2\x82\xac\xf0\x9f\x92\xbe"},
		{"a\n\x1b[2J\x7f", "a\\x0a\\x1b[2J\\x7f"},
		{"\xc2\x9b", "\\xc2\\x9b"},                   /* a C1 control */
		{"\xc0\xaf", "\\xc0\\xaf"},                   /* overlong */
		{"\xed\xa0\x80", "\\xed\\xa0\\x80"},          /* a surrogate */
		{"\xf4\x90\x80\x80", "\\xf4\\x90\\x80\\x80"}, /* beyond Unicode */
		{"\xe2\x82", "\\xe2\\x82"},                   /* cut short */
	};
	char text[32], tight[5];

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		text_escape(text, sizeof(text), cases[i][0]);
		assert_string_equal(text, cases[i][1]);
	}
	text_escape(tight, sizeof(tight), "a\n");
	assert_string_equal(tight, "a");
	text_escape(tight, sizeof(tight), "abc\xc3\xa9");
	assert_string_equal(tight, "abc");
}

static void a_log_quota_runs_out_and_comes_back(void **state)
{
	struct log_limit limit = {0};
	unsigned admitted_count = 0;

	log_set_threshold(LOG_LEVEL_SILENT);
	for (unsigned i = 0; i < 100; i++)
		admitted_count += log_limit_admits(&limit);
	assert_int_equal(admitted_count, 20);
	limit.period_start -= 10 * SECOND;
	assert_true(log_limit_admits(&limit));
}

static void ids_survive_text(void **state)
{
	struct id id = id_random(), other = id_random(), parsed;

	assert_true(id_is_set(&id));
	assert_false(id_is_set(&(struct id){0}));
	assert_false(id_equal(&id, &other));
	assert_true(id_parse(id_text(&id).text, &parsed));
	assert_true(id_equal(&id, &parsed));

	/* Identities are kept on disk, so the hash may never change. */
	id = id_of_text("abc");
	assert_string_equal(id_text(&id).text, "ba7816bf8f01cfea414140de5dae2223");
	assert_false(id_parse("", &parsed));
	assert_false(id_parse("ba7816bf8f01cfea414140de5dae222", &parsed));
	assert_false(id_parse("ba7816bf8f01cfea414140de5dae222g", &parsed));
	assert_false(id_parse("ba7816bf8f01cfea414140de5dae222300", &parsed));
}

static void an_error_may_quote_itself(void **state)
{
	struct error error;

	assert_int_equal(error_set(&error, -EIO, "cause"), -EIO);
	error_set(&error, -EIO, "%s; next step", error.text);
	assert_int_equal(error_prefix(&error, -EPERM, "export %d", 1), -EPERM);
	assert_string_equal(error.text, "export 1: cause; next step");
}

static void sums_do_not_wrap_and_texts_do_not_overflow(void **state)
{
	char text[4];

	assert_true(range_fits(10, 0, 10));
	assert_false(range_fits(10, 1, 10));
	assert_false(range_fits(2, UINT64_MAX, 10));
	assert_int_equal(time_add(2, FOREVER - 1), FOREVER);
	text_copy(text, sizeof(text), "abcdef");
	text_append(text, sizeof(text), "g");
	assert_string_equal(text, "abc");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(an_arena_gives_the_lowest_free_run),
		cmocka_unit_test(quantities_parse),
		cmocka_unit_test(bad_quantities_are_quoted_back),
		cmocka_unit_test(quantities_print),
		cmocka_unit_test(lists_keep_their_order),
		cmocka_unit_test(escaping_leaves_only_printable_text),
		cmocka_unit_test(a_log_quota_runs_out_and_comes_back),
		cmocka_unit_test(ids_survive_text),
		cmocka_unit_test(an_error_may_quote_itself),
		cmocka_unit_test(sums_do_not_wrap_and_texts_do_not_overflow),
	};

	return cmocka_run_group_tests_name("base", tests, NULL, NULL);
}
