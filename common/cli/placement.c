#include "common/cli/placement.h"

#include <string.h>
#include <unistd.h>

#include "common/base/cpus.h"
#include "common/base/host.h"
#include "common/base/log.h"
#include "common/base/thread.h"

/* Goes by the main thread, which is never confined. */
static cpu_set_t usable_part(const cpu_set_t *cpus)
{
	cpu_set_t usable = {0};

	sched_getaffinity(getpid(), sizeof(usable), &usable);
	CPU_AND(&usable, &usable, cpus);
	return usable;
}

int option_cpus(const struct option_spec *spec, const char *text, void *field, struct error *error)
{
	cpu_set_t cpus = {0};

	if (strchr(text, ' ') != NULL)
		return error_set(error, -EINVAL,
				 "'%s' has a space in it; write a list such as 0-7,16", text);
	if (strcmp(text, "all") != 0 && !cpus_add_list(&cpus, text))
		return error_set(error, -EINVAL,
				 "'%s' is not a list of CPUs; give one such as 0-7,16, or all",
				 text);

	cpu_set_t usable = usable_part(&cpus);

	if (!CPU_EQUAL(&usable, &cpus))
		return error_set(error, -EINVAL,
				 "'%s' has a CPU that this process may not use; check 'lscpu', "
				 "and any taskset, CPUAffinity= or cpuset",
				 text);
	*(const char **)field = text;
	return 0;
}

static cpu_set_t default_cpus(void)
{
	cpu_set_t near = cpus_near_cards("*");
	cpu_set_t cpus = usable_part(&near);
	unsigned count = (unsigned)CPU_COUNT(&cpus);

	if (count == 0 || count == host_cpu_count())
		return (cpu_set_t){0};
	log_info("I/O keeps to the CPUs near the RDMA card, %u of %u; --cpus chooses others", count,
		 host_cpu_count());
	return cpus;
}

void placement_apply(const char *list, bool uses_rdma)
{
	cpu_set_t cpus = {0};

	if (list == NULL && uses_rdma)
		cpus = default_cpus();
	else if (list != NULL && strcmp(list, "all") != 0)
		cpus_add_list(&cpus, list);
	thread_confine_new(&cpus);
}
