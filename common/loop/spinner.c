#include "common/loop/spinner.h"

/* A thread that keeps the CPU this long has work of its own, and only a sleeper can preempt it. */
#define RIVAL_TIME MILLISECOND
/* Spinning stays off for this many times as long as it took to find that the CPU is shared. */
#define BAN_FACTOR 50
#define BAN_MAX SECOND

void spinner_init(struct spinner *spinner, enum spin_policy policy)
{
	*spinner = (struct spinner){.policy = policy, .is_spinning = policy >= SPIN_ALWAYS};
}

void spinner_note_load(struct spinner *spinner, uint64_t bytes)
{
	spinner->has_worked = true;
	spinner->load_bytes += bytes;
}

static void start_wait(struct spinner *spinner, uint64_t now)
{
	if (spinner->is_spinning && spinner->idle_turns > 0)
		spinner->miss_sleeps /= 2;
	if (spinner->load_bytes > SPIN_LOAD_BYTES_MAX)
		spinner->sleeps_left = SPIN_SLEEPS_MAX;

	spinner->is_spinning = spinner->sleeps_left == 0 && now >= spinner->banned_until;
	spinner->sleeps_left -= spinner->sleeps_left > 0;
	if (!spinner->is_spinning)
		spinner->spin_count = 0;
	spinner->has_worked = false;
	spinner->load_bytes = 0;
	spinner->idle_turns = 0;
}

static void give_up(struct spinner *spinner)
{
	spinner->is_spinning = false;
	spinner->miss_sleeps = (unsigned)min_u64(2 * spinner->miss_sleeps + 1, SPIN_SLEEPS_MAX);
	spinner->sleeps_left = spinner->miss_sleeps;
}

bool spinner_end_turn(struct spinner *spinner, uint64_t now)
{
	bool is_brief = spinner->policy == SPIN_BRIEFLY;

	if (is_brief && spinner->has_worked) {
		start_wait(spinner, now);
		return false;
	}
	if (!spinner->is_spinning || spinner->policy == SPIN_FOR_CALLER)
		return false;
	spinner->spin_count += spinner->idle_turns == 0;
	if (++spinner->idle_turns == SPIN_TURNS && is_brief)
		give_up(spinner);
	return spinner->is_spinning && spinner->idle_turns % SPIN_TURNS_PER_YIELD == 0;
}

static void ban(struct spinner *spinner, uint64_t began, uint64_t ended)
{
	spinner->is_spinning = false;
	spinner->spin_count = 0;
	spinner->banned_until = ended + min_u64(BAN_FACTOR * (ended - began), BAN_MAX);
}

void spinner_note_yield(struct spinner *spinner, uint64_t began, uint64_t ended)
{
	if (spinner->policy == SPIN_BRIEFLY && ended - began >= RIVAL_TIME)
		ban(spinner, began, ended);
}

/* After a spin's first turn, when the work before it has been submitted. */
bool spinner_wants_preemptions(const struct spinner *spinner)
{
	return spinner->policy == SPIN_BRIEFLY && spinner->is_spinning &&
	       spinner->idle_turns == 1 && spinner->spin_count % SPINS_PER_CHECK == 1;
}

/*
 * If every spin loses the CPU, the threads that we wait for have no other to run on, and spinning
 * only delays them. sched_yield() is no cure: it does not yield to another session or cgroup.
 */
void spinner_note_preemptions(struct spinner *spinner, uint64_t count, uint64_t now)
{
	if (spinner->spin_count > 1 && count - spinner->preemption_count >= SPINS_PER_CHECK)
		ban(spinner, spinner->checked_at, now);
	spinner->preemption_count = count;
	spinner->checked_at = now;
}
