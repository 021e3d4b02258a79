/* Chooses a program's loop driver. The library has no need of this file, nor so of liburing. */
#include <string.h>

#include "common/base/log.h"
#include "common/loop/driver.h"

int loop_create(struct loop **loop, struct error *error)
{
	static atomic_bool has_warned;
	int err = uring_loop_create(loop);

	if (err == 0)
		return 0;
	if (err != -EMFILE && err != -ENFILE && !atomic_exchange(&has_warned, true))
		log_warning(
			"io_uring is not available (%s), so epoll and threads are used, which is "
			"slower; check for Linux 5.18 or later, kernel.io_uring_disabled and the "
			"seccomp profile",
			strerror(-err));
	err = epoll_loop_create(loop);
	if (err < 0)
		return error_set(error, err, "cannot create an event loop: %s; check 'ulimit -n'",
				 strerror(-err));
	return 0;
}
