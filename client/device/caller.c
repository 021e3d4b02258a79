#include "client/device/caller.h"

#include "client/device/lockfile.h"
#include "common/cli/control/caller.h"
#include "common/report.h"

bool device_client_takes_requests(struct device device, pid_t client, uint64_t timeout)
{
	json_object *status;
	struct error ignored;

	caller_ask_at(lockfile_control(device).text, request_create("status"), timeout, &status,
		      &ignored);

	bool is_capable =
		report_has(status, "ready") && report_number(status, "pid") == (uint64_t)client;

	json_object_put(status);
	return is_capable;
}

int device_client_ask(struct device device, const char *request, uint64_t timeout,
		      struct error *error)
{
	return caller_ask_at(lockfile_control(device).text, request_create(request), timeout, NULL,
			     error);
}
