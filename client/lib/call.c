#include "client/lib/call.h"

#include <string.h>

/* So that on a working disk, as on a local one, a signal does not fail a request. */
#define SIGNAL_GRACE (100 * MILLISECOND)

static _Thread_local struct error last_error;
static _Thread_local bool is_in_callback;

const char *rdma_nbd_last_error(void)
{
	return last_error.text;
}

/* The server's own reasons come only as text, and a newer server may have more of them. */
const char *rdma_nbd_last_reason(void)
{
	static _Thread_local char code[32];
	const char *bracket = strrchr(last_error.text, '[');
	size_t length = bracket != NULL ? strspn(bracket + 1, "abcdefghijklmnopqrstuvwxyz-") : 0;

	if (length == 0 || length >= sizeof(code) || strcmp(bracket + 1 + length, "]") != 0)
		return "";
	text_copy(code, length + 1, bracket + 1);
	return code;
}

const char *rdma_nbd_version(void)
{
	return VERSION;
}

static void begin_callback(struct callbacks *callbacks)
{
	pthread_mutex_lock(&callbacks->lock);
	is_in_callback = true;
}

static void end_callback(struct callbacks *callbacks)
{
	is_in_callback = false;
	pthread_mutex_unlock(&callbacks->lock);
}

static void write_line(const struct log_sink *sink, enum log_level level, const char *line)
{
	static const enum rdma_nbd_log_level levels[] = {
		[LOG_LEVEL_INFO] = RDMA_NBD_LOG_INFO,
		[LOG_LEVEL_WARNING] = RDMA_NBD_LOG_WARNING,
		[LOG_LEVEL_ERROR] = RDMA_NBD_LOG_ERROR,
	};
	struct callbacks *callbacks = container_of(sink, struct callbacks, sink);

	if (callbacks->log == NULL)
		return;
	begin_callback(callbacks);
	callbacks->log(callbacks->context, levels[level], line);
	end_callback(callbacks);
}

void callbacks_tell_change(struct callbacks *callbacks, const struct rdma_nbd_info *info)
{
	if (callbacks->changed == NULL)
		return;
	begin_callback(callbacks);
	callbacks->changed(callbacks->context, info);
	end_callback(callbacks);
}

void callbacks_init(struct callbacks *callbacks, const struct rdma_nbd_options *options)
{
	*callbacks = (struct callbacks){
		.sink = {.write = write_line, .limits = callbacks->log_limits},
		.log = options->log,
		.changed = options->changed,
		.context = options->context,
	};
	pthread_mutex_init(&callbacks->lock, NULL);
}

void callbacks_destroy(struct callbacks *callbacks)
{
	pthread_mutex_destroy(&callbacks->lock);
}

int call_begin(struct call *call, struct callbacks *callbacks)
{
	call->earlier_sink = log_thread_sink();
	if (is_in_callback)
		return error_set(&call->error, -EDEADLK,
				 "a callback has called the library; make that call after the "
				 "callback has returned");
	if (callbacks == NULL)
		return error_set(&call->error, -EINVAL,
				 "the handle or queue is NULL; check the result of the call that "
				 "should have given it");
	if (callbacks->sink.write == NULL)
		return error_set(&call->error, -EBADF,
				 "this handle was opened before a fork, and works only in the "
				 "parent; open one in this process");
	log_set_thread_sink(&callbacks->sink);
	return 0;
}

int call_end(struct call *call, int result)
{
	log_set_thread_sink(call->earlier_sink);
	/* It may quote the caller or the server. */
	if (result < 0)
		text_escape(last_error.text, sizeof(last_error.text), call->error.text);
	return result;
}

/* Waiting. */

void call_start_clock(struct call *call, uint64_t timeout)
{
	uint64_t now = clock_now();

	call->deadline = time_add(now, timeout);
	call->grace_end = min_u64(now + SIGNAL_GRACE, call->deadline);
}

/* ThreadSanitizer does not know sem_clockwait(). */
static int wait_until(sem_t *semaphore, uint64_t deadline)
{
	struct timespec time;

	if (deadline == FOREVER)
		return sem_wait(semaphore) == 0 ? 0 : -errno;
	clock_gettime(CLOCK_REALTIME, &time);

	uint64_t left = deadline - min_u64(deadline, clock_now()) + (uint64_t)time.tv_nsec;

	time.tv_sec += (time_t)(left / SECOND);
	time.tv_nsec = (long)(left % SECOND);
	return sem_timedwait(semaphore, &time) == 0 ? 0 : -errno;
}

int call_await(struct call *call, sem_t *semaphore)
{
	int err = sem_trywait(semaphore) == 0 ? 0 : -EINTR;

	while (err == -EINTR)
		err = wait_until(semaphore, call->grace_end);
	if (err < 0)
		err = wait_until(semaphore, call->deadline);
	if (err == -EINTR)
		return error_set(&call->error, err,
				 "a signal has ended the wait for the server; try again");
	if (err < 0)
		return error_set(
			&call->error, -ETIMEDOUT,
			"the server has not answered within the call's time-out; try again, "
			"or see the handle's state");
	return 0;
}

void await_regardless(sem_t *semaphore)
{
	while (sem_wait(semaphore) != 0)
		continue;
}

/* Arguments. */

int check_pointer(const void *pointer, const char *name, struct error *error)
{
	return pointer != NULL ? 0 : error_set(error, -EINVAL, "`%s` is NULL; give one", name);
}

int check_struct(const void *pointer, size_t known_size, const char *name, struct error *error)
{
	if (pointer == NULL)
		return check_pointer(pointer, name, error);

	const uint8_t *bytes = pointer;
	uint32_t size = *(const uint32_t *)pointer;

	if (size < known_size || size > 4 * KIB)
		return error_set(
			error, -EINVAL,
			"`%s` has a struct_size of %u; zero the struct, and set that field "
			"to its sizeof",
			name, size);
	for (size_t i = known_size; i < size; i++)
		if (bytes[i] != 0)
			return error_set(error, -E2BIG,
					 "`%s` sets a field that librdma-nbd " VERSION
					 " lacks; upgrade the library",
					 name);
	return 0;
}
