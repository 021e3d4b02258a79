/* Shares a range of seeds out among child processes, and names the first seed that fails. */
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/host.h"
#include "common/cli/options.h"
#include "tests/sim/records/scenario.h"
#include "tests/sim/scenario.h"
#include "tests/sim/tally.h"
#include "tests/sim/world/world.h"

enum {
	JOBS_MAX = 64,
	REPLAY_EVERY = 63,
	RECORDS_EVERY = 8,
	SEEDS_PER_CHILD = 5000, /* bounds what killed processes leave behind */
	SEED_SECONDS_MAX = 60,
	SEEDS_TO_COVER_ALL = 1000,
};

struct settings {
	unsigned first, count, jobs;
	bool keeps_going;
};

/* Shared with the children. */
static struct board {
	_Atomic uint64_t next_seed;
	uint64_t running_seeds[JOBS_MAX];
	_Atomic uint64_t tallies[TALLY_KIND_COUNT];
} * board;

static const char *program;

#define SANITIZER_HOOK(name) __asm__(name) __attribute__((visibility("default")))

/* A process that is killed leaves behind what libraries allocated for it. */
const char *leak_suppressions(void) SANITIZER_HOOK("__lsan_default_suppressions");
const char *leak_suppressions(void)
{
	return "leak:libjson-c\nleak:libcrypto\n";
}

const char *leak_options(void) SANITIZER_HOOK("__lsan_default_options");
const char *leak_options(void)
{
	return "print_suppressions=0";
}

void tally(enum tally_kind kind, uint64_t count)
{
	if (board != NULL && count > 0)
		board->tallies[kind] += count;
}

static uint64_t run_seed(uint64_t seed, bool is_traced)
{
	return (seed % RECORDS_EVERY == 0 ? records_scenario_run : scenario_run)(seed, is_traced);
}

static pid_t start_child(unsigned job, uint64_t end)
{
	pid_t child = fork();

	require(child >= 0, "cannot fork");
	if (child > 0)
		return child;
	for (uint64_t left = SEEDS_PER_CHILD, seed;
	     left-- > 0 && (seed = board->next_seed++) < end;) {
		board->running_seeds[job] = seed;
		alarm(SEED_SECONDS_MAX);

		uint64_t fingerprint = run_seed(seed, false);

		require(seed % REPLAY_EVERY != 0 || run_seed(seed, false) == fingerprint,
			"the seed does not replay");
	}
	exit(EXIT_OK);
}

static void report_failure(uint64_t seed)
{
	fprintf(stderr, "seed %" PRIu64 " failed; for its log, run: %s replay %" PRIu64 "\n", seed,
		program, seed);
}

static unsigned run_children(const struct settings *settings)
{
	uint64_t end = (uint64_t)settings->first + settings->count;
	pid_t children[JOBS_MAX] = {0};
	unsigned failure_count = 0;
	int status;

	board->next_seed = settings->first;
	for (unsigned job = 0; job < settings->jobs; job++)
		children[job] = start_child(job, end);
	for (pid_t child; (child = wait(&status)) > 0;) {
		unsigned job = 0;

		while (job + 1 < settings->jobs && children[job] != child)
			job++;
		if (status != 0) {
			failure_count++;
			report_failure(board->running_seeds[job]);
		}
		if (status != 0 && !settings->keeps_going)
			board->next_seed = end;
		if (board->next_seed < end)
			children[job] = start_child(job, end);
	}
	return failure_count;
}

/* False if something never happened. */
static bool print_tallies(void)
{
	static const char *const names[TALLY_KIND_COUNT] = {
		[TALLY_OPERATIONS] = "operations",
		[TALLY_FAULTS] = "faults",
		[TALLY_RECONNECTS] = "reconnects",
		[TALLY_BUFFERS_REGISTERED] = "buffers registered",
		[TALLY_BLOCKS_REWRITTEN] = "blocks written again by a replay",
		[TALLY_BLOCKS_LOST] = "acknowledged blocks lost with a cache",
		[TALLY_SYNCS_FAILED] = "failed syncs",
		[TALLY_WRITERS_DISPLACED] = "running writers displaced",
		[TALLY_SESSIONS_RESUMED] = "sessions resumed by a new client",
		[TALLY_CLIENTS_FAILED] = "clients that failed with cause",
		[TALLY_HISTORIES_FORKED] = "writers that faced an earlier copy of the state",
		[TALLY_TAKEOVERS_REFUSED] = "takeovers that could not be saved",
		[TALLY_STARTS_ON_TWO_DISKS] = "starts with targets on two disks",
		[TALLY_LIMITS_ON_GRANTS] = "limits set on an export with grants",
		[TALLY_MEMORY_READS] = "one-sided reads of memory",
		[TALLY_CACHE_READS] = "one-sided reads of a page cache",
		[TALLY_HOT_PARTS_PINNED] = "spells of reads that pinned hot parts",
		[TALLY_GRANTS_ORPHANED] = "grants whose pages were dropped",
		[TALLY_ORPHANS_WRITTEN] = "one-sided writes to dropped pages",
		[TALLY_TARGETS_REMOVED] = "targets removed from a running client",
		[TALLY_MOVES] = "exports moved under writes",
		[TALLY_CHANGES_UNSAVED] = "changes that were not saved",
		[TALLY_COMMANDS_CUT_OFF] = "commands cut off by the server's end",
		[TALLY_CONTENTS_REFUSED] = "resumes refused for the export's contents",
		[TALLY_READERS_ENDED] = "readers ended by a writer",
	};
	bool has_all = true;

	for (size_t i = 0; i < TALLY_KIND_COUNT; i++) {
		printf("%12" PRIu64 " %s\n", board->tallies[i], names[i]);
		has_all &= board->tallies[i] > 0;
	}
	return has_all;
}

static int run_seeds(const struct command *command, int argc, char **argv)
{
	static const struct option_spec specs[] = {
		{"first", "SEED", "default 1", option_number,
		 .offset = offsetof(struct settings, first), 0, UINT_MAX},
		{"count", "N", "default 1000", option_number,
		 .offset = offsetof(struct settings, count), 1, UINT_MAX},
		{"jobs", "N", "default: one for each CPU", option_number,
		 .offset = offsetof(struct settings, jobs), 1, JOBS_MAX},
		{"keep-going", NULL, "do not stop at a failure", option_switch,
		 .offset = offsetof(struct settings, keeps_going), 0, 0},
		{0},
	};
	struct settings settings = {1, 1000, (unsigned)min_u64(host_cpu_count(), JOBS_MAX), false};

	command_parse(command, argc, argv, (struct option_group[]){{specs, &settings}, {0}}, 0, 0);
	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		     0);
	require(board != MAP_FAILED, "out of memory");
	if (run_children(&settings) > 0)
		return EXIT_FAILED;
	printf("%u seeds from %u kept every promise, through:\n", settings.count, settings.first);
	if (print_tallies() || settings.count < SEEDS_TO_COVER_ALL)
		return EXIT_OK;
	fprintf(stderr, "one of these never happened; mend the scenario\n");
	return EXIT_FAILED;
}

static int replay_seed(const struct command *command, int argc, char **argv)
{
	struct operands operands = command_parse(command, argc, argv, NULL, 1, 1);

	run_seed(strtoull(operands.values[0], NULL, 10), true);
	return EXIT_OK;
}

int main(int argc, char **argv)
{
	static const struct command run = {"run", "", "Run a range of seeds.", NULL, run_seeds};
	static const struct command replay = {"replay", "SEED", "Run one seed, with its log.", NULL,
					      replay_seed};

	program = argv[0];
	return commands_run("Runs the server and its clients in a simulated world.",
			    (const struct command *[]){&run, &replay, NULL}, argc, argv);
}
