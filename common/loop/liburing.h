/* <liburing.h>, and what its releases since 2.1 have added that we use. The kernel fixes the
 * values. */
#pragma once

#include <errno.h>
#include <liburing.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef IORING_SETUP_SQE128 /* before 2.2 */
#define IORING_SETUP_SUBMIT_ALL (1U << 7)
#define IORING_SETUP_TASKRUN_FLAG (1U << 9)
#define IORING_SETUP_SQE128 (1U << 10)
#define IORING_SQ_TASKRUN (1U << 2)
#define IORING_OP_URING_CMD 46
#endif

#ifndef IORING_SETUP_DEFER_TASKRUN /* before 2.3 */
#define IORING_SETUP_SINGLE_ISSUER (1U << 12)
#define IORING_SETUP_DEFER_TASKRUN (1U << 13)

static inline int io_uring_enter2(unsigned fd, unsigned to_submit, unsigned min_complete,
				  unsigned flags, void *argument, size_t size)
{
	long result =
		syscall(SYS_io_uring_enter, fd, to_submit, min_complete, flags, argument, size);

	return result < 0 ? -errno : (int)result;
}

static inline int io_uring_register(unsigned fd, unsigned opcode, const void *argument,
				    unsigned count)
{
	long result = syscall(SYS_io_uring_register, fd, opcode, argument, count);

	return result < 0 ? -errno : (int)result;
}
#endif

#ifndef IORING_FEAT_NO_IOWAIT
#define IORING_FEAT_NO_IOWAIT (1U << 17)
#endif
#ifndef IORING_ENTER_NO_IOWAIT
#define IORING_ENTER_NO_IOWAIT (1U << 7)
#endif
