#include "client/shield.h"

#include <sys/prctl.h>

#include "common/base/host.h"

#define SCORE_PATH "/proc/self/oom_score_adj"
#define NEVER_KILL "-1000"

int shield_raise(struct shield *shield)
{
	int flusher_result = prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0) == 0 ? 0 : -errno;
	int err = host_read_text(SCORE_PATH, shield->inherited_score,
				 sizeof(shield->inherited_score));

	if (err == 0)
		err = host_write_text(SCORE_PATH, NEVER_KILL);
	return err < 0 ? err : flusher_result;
}

/* Errors are ignored: if these fail, raising the shield has failed too. */
void shield_lower(const struct shield *shield)
{
	prctl(PR_SET_IO_FLUSHER, 0, 0, 0, 0);
	host_write_text(SCORE_PATH, shield->inherited_score);
}
