#include "client/admin/set_request.h"

#include "common/base/log.h"
#include "common/base/quantity.h"

int set_request_read(json_object *request, const char *failure, uint64_t *timeout,
		     struct error *error)
{
	const char *text;
	int err = control_argument(request, "reconnect-timeout", &text, error);

	if (err == 0)
		err = duration_parse(text, timeout, error);
	if (err < 0)
		return err;
	if (failure != NULL && *timeout > 0)
		return error_set(error, -EIO, "I/O has failed for good already: %s", failure);
	log_info("the reconnect time-out is now %s", duration_text(*timeout).text);
	return 0;
}
