#include "common/cli/program.h"

#include <malloc.h>
#include <sys/resource.h>

#include "common/cli/log_output.h"

void program_init(void)
{
	struct rlimit limit;

	log_set_default_sink(&log_output);
	/* Or each helper thread's arena would keep the memory of the links that it has set up. */
	mallopt(M_ARENA_MAX, 1);
	if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0) {
		limit.rlim_cur = limit.rlim_max;
		setrlimit(RLIMIT_MEMLOCK, &limit);
	}
}
