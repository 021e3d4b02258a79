#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/cli/options.h"
#include "common/cli/service.h"

struct settings {
	bool is_read_only;
	enum toggle encrypt;
	const char *key;
	unsigned queues;
	uint64_t size, wait;
	int cache;
};

#define FIELD(name) .offset = offsetof(struct settings, name)

static const struct option_spec specs[] = {
	{"read-only", NULL, "refuse writes", option_switch, FIELD(is_read_only)},
	{"encrypt", NULL, "seal the data", option_toggle, FIELD(encrypt)},
	{"key", "FILE", "the secret", option_text, FIELD(key)},
	{"queues", "N", "how many", option_number, FIELD(queues), .lowest = 1, .highest = 16},
	{"size", "SIZE", "how large", option_size, FIELD(size)},
	{"wait", "TIME", "how long", option_duration, FIELD(wait)},
	{"cache", "writeback|none", "which cache", option_choice, FIELD(cache)},
	{0},
};

static int run_serve(const struct command *command, int argc, char **argv)
{
	struct settings settings = {.key = "-"};
	const struct option_group groups[] = {{specs, &settings}, {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 1, 2);

	raise(SIGPIPE);
	raise(SIGXFSZ);
	printf("%d %d %s %u %" PRIu64 " %" PRIu64 " %d", settings.is_read_only, settings.encrypt,
	       settings.key, settings.queues, settings.size, settings.wait, settings.cache);
	for (unsigned i = 0; i < operands.count; i++)
		printf(" <%s>", operands.values[i]);
	return EXIT_OK;
}

static const struct command serve = {"serve", "TARGET...", "Serve it.", "tool serve a\n",
				     run_serve};
static char output[4096];

static void run_in_child(const char *line)
{
	char words[256], *argv[32] = {program_invocation_short_name};
	int argc = 1;

	text_copy(words, sizeof(words), line);
	for (char *word = strtok(words, " "); word != NULL; word = strtok(NULL, " "))
		argv[argc++] = word;
	program_init();

	int status = commands_run("A tool.", (const struct command *[]){&serve, NULL}, argc, argv);

	fflush(stdout);
	_exit(status);
}

/* The program must end with that status, having printed `part`. */
static void expect(const char *line, int expected_status, const char *part)
{
	FILE *file = tmpfile();
	int status;

	fflush(NULL);
	pid_t child = fork();

	if (child == 0) {
		dup2(fileno(file), expected_status == EXIT_OK ? STDOUT_FILENO : STDERR_FILENO);
		run_in_child(line);
	}
	assert_int_equal(waitpid(child, &status, 0), child);
	rewind(file);
	output[fread(output, 1, sizeof(output) - 1, file)] = '\0';
	fclose(file);
	if (status != W_EXITCODE(expected_status, 0) || strstr(output, part) == NULL)
		fail_msg("'%s' gave status %#x and: %s", line, status, output);
}

static void options_and_operands_mix(void **state)
{
	expect("serve a", EXIT_OK, "0 0 - 0 0 0 0 <a>");
	expect("serve --read-only a --key=k=1 --queues 16 b --size 2K --wait=1ms --cache none",
	       EXIT_OK, "1 0 k=1 16 2048 1000000 1 <a> <b>");
	expect("serve --encrypt - --read-only --read-only=off", EXIT_OK, "0 1 - 0 0 0 0 <->");
	expect("serve --key=--k --read-only off", EXIT_OK, "1 0 --k 0 0 0 0 <off>");
	expect("serve --key -k a -- --", EXIT_OK, "0 0 -k 0 0 0 0 <a> <-->");
	expect("serve --encrypt=off -- --help --key", EXIT_OK, "0 2 - 0 0 0 0 <--help> <--key>");
}

static void wrong_usage_gets_one_line(void **state)
{
	static const char *const cases[][2] = {
		{"", "a command is missing"},
		{"sevre", "did you mean 'serve'?"},
		{"unrelated", "no command 'unrelated'; see"},
		{"--key k serve", "a command must come before '--key'"},
		{"serve", "'serve' needs TARGET...; see"},
		{"serve a b c", "'c' is one argument too many"},
		{"serve a --readonly", "did you mean '--read-only'?"},
		{"serve a --read", "did you mean '--read-only'?"},
		{"serve a --que 3", "did you mean '--queues'?"},
		{"serve a --size 1K b --=1", "no option '--'"},
		{"serve a --usage", "no option '--usage'"},
		{"serve a --read-only -rw", "no option '-rw'"},
		{"serve a --key --", "--key needs a value"},
		{"serve a --unrelated=1", "no option '--unrelated'; see"},
		{"serve a -r", "no option '-r'"},
		{"serve a --key", "--key needs a value"},
		{"serve a --key --read-only", "--key needs a value"},
		{"serve a --key=", "--key: the value is empty"},
		{"serve a --queues 17", "from 1 to 16"},
		{"serve a --queues -1", "from 1 to 16"},
		{"serve a --size 1X", "--size: '1X' is not a size"},
		{"serve a --wait soon", "--wait: 'soon' is not a time"},
		{"serve a --cache write", "one of writeback|none"},
		{"serve a --encrypt=maybe", "give on or off"},
	};

	for (size_t i = 0; i < ARRAY_LENGTH(cases); i++) {
		expect(cases[i][0], EXIT_USAGE, cases[i][1]);
		assert_string_equal(strchr(output, '\n'), "\n");
	}
}

static void help_and_version_go_to_stdout(void **state)
{
	expect("--version", EXIT_OK, " " VERSION "\n");
	expect("--help", EXIT_OK, "  serve                      Serve it.\n");
	expect("serve --bad --help", EXIT_OK, "serve [OPTION...] TARGET...\n");
	expect("serve -h", EXIT_OK, "  --encrypt[=on|off]     seal the data\n");
	expect("help serve", EXIT_OK, "Examples:\n  tool serve a\n");
}

static void options_apply_by_name(void **state)
{
	struct settings settings = {0};
	const struct option_group groups[] = {{specs, &settings}, {0}};
	struct error error;

	assert_int_equal(options_apply(groups, "queues", "3", &error), 0);
	assert_int_equal(options_apply(groups, "queues", "0", &error), -EINVAL);
	assert_int_equal(settings.queues, 3);
	assert_int_equal(options_apply(groups, "queus", "3", &error), -ENOENT);
	assert_string_equal(error.text, "there is no option 'queus'; did you mean 'queues'?");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(options_and_operands_mix),
		cmocka_unit_test(wrong_usage_gets_one_line),
		cmocka_unit_test(help_and_version_go_to_stdout),
		cmocka_unit_test(options_apply_by_name),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
