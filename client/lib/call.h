/* What every public function does on its way in and out, and how the caller is called back. */
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include "client/session/volume.h"
#include "common/base/log.h"

/* All else is hidden, and librdma-nbd.map gives these their version. */
#pragma GCC visibility push(default)
#include "client/lib/rdma-nbd.h"
#pragma GCC visibility pop

/* One handle's way back to the caller. In the child of a fork it is all zeroes. */
struct callbacks {
	struct log_sink sink;
	struct log_limit log_limits[LOG_SINK_LIMITS];
	pthread_mutex_t lock; /* so that they come one at a time */
	void (*log)(void *context, enum rdma_nbd_log_level level, const char *line);
	void (*changed)(void *context, const struct rdma_nbd_info *info);
	void *context;
};

void callbacks_init(struct callbacks *callbacks, const struct rdma_nbd_options *options);
void callbacks_destroy(struct callbacks *callbacks);
void callbacks_tell_change(struct callbacks *callbacks, const struct rdma_nbd_info *info);

struct call {
	const struct log_sink *earlier_sink;
	struct error error; /* filled by whatever fails */

	/* For a call that waits. */
	uint64_t grace_end; /* until then it takes no notice of signals */
	uint64_t deadline;
};

/*
 * Sends this thread's log lines to the handle. Fails for NULL, within a callback, and for a handle
 * of the parent process. call_end() follows in any case.
 */
int call_begin(struct call *call, struct callbacks *callbacks);
/* Returns `result`. If that is a failure, the call's error becomes the thread's last. */
int call_end(struct call *call, int result);

/* The time-out may be FOREVER. */
void call_start_clock(struct call *call, uint64_t timeout);
/*
 * Fails with -ETIMEDOUT at the deadline. After the grace it fails with -EINTR as a socket would: at
 * a signal handler that lacks SA_RESTART, or at any if there is a deadline.
 */
int call_await(struct call *call, sem_t *semaphore);
/* For a wait that must not be cut short. */
void await_regardless(sem_t *semaphore);

/* Fails with -EINVAL if the argument of that name is NULL. */
int check_pointer(const void *pointer, const char *name, struct error *error);
/*
 * For a struct that begins with `struct_size`, of which we know `known_size` bytes. That of a newer
 * program is accepted if it leaves the fields that we lack at 0.
 */
int check_struct(const void *pointer, size_t known_size, const char *name, struct error *error);

/* Checks a caller's request, and turns it into a disk operation. */

/* All but the limit on its length, which the calls that wait do not have. */
int request_check(const struct rdma_nbd_request *request, const struct volume *volume,
		  struct error *error);
/* For one that has been checked, and is no longer than RDMA_NBD_LENGTH_MAX. Leaves op->done. */
void request_to_op(const struct rdma_nbd_request *request, struct disk_op *op);
/* Puts the sentence for its result into `error`. `cause` is the session's failure, or NULL. */
int request_explain(const struct rdma_nbd_request *request, const char *cause, struct error *error);
