#include "client/lib/call.h"

#include <inttypes.h>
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

/* Checks a caller's request, and turns it into a disk operation. */

static_assert((int)RDMA_NBD_FUA == (int)DISK_FUA && (int)RDMA_NBD_NO_HOLE == (int)DISK_NO_HOLE &&
		      (int)RDMA_NBD_FAST_ZERO == (int)DISK_FAST_ZERO,
	      "flags pass through");
static_assert(sizeof(struct rdma_nbd_extent) == sizeof(struct disk_extent) &&
		      (int)RDMA_NBD_EXTENT_HOLE == (int)DISK_EXTENT_HOLE &&
		      (int)RDMA_NBD_EXTENT_ZERO == (int)DISK_EXTENT_ZERO,
	      "extents are decoded into the caller's array");

static const struct command_rules {
	const char *name;
	enum disk_command command;
	unsigned flags;
	bool has_data;
} commands[] = {
	[RDMA_NBD_CMD_READ] = {"read", DISK_READ, 0, true},
	[RDMA_NBD_CMD_WRITE] = {"write", DISK_WRITE, DISK_FUA, true},
	[RDMA_NBD_CMD_FLUSH] = {"flush", DISK_FLUSH, 0, false},
	[RDMA_NBD_CMD_TRIM] = {"trim", DISK_TRIM, DISK_FUA, false},
	[RDMA_NBD_CMD_ZERO] = {"zero", DISK_ZERO, DISK_FUA | DISK_NO_HOLE | DISK_FAST_ZERO, false},
	[RDMA_NBD_CMD_EXTENTS] = {"query for extents", DISK_EXTENTS, 0, true},
};

static int check_command(const struct rdma_nbd_request *request, struct error *error)
{
	if (request->command < ARRAY_LENGTH(commands))
		return 0;
	return error_set(error, -EINVAL, "there is no command %u; give one of RDMA_NBD_CMD_*",
			 request->command);
}

int request_check(const struct rdma_nbd_request *request, const struct volume *volume,
		  struct error *error)
{
	if (check_command(request, error) < 0)
		return -EINVAL;

	const struct command_rules *rules = &commands[request->command];
	uint64_t size = atomic_load_explicit(&volume->size, memory_order_relaxed);

	if (request->flags & ~rules->flags)
		return error_set(error, -EINVAL, "a %s does not take the flags %#x; drop them",
				 rules->name, request->flags & ~rules->flags);
	if (rules->command == DISK_FLUSH)
		return 0;
	if (disk_command_modifies(rules->command) && volume->is_read_only)
		return error_set(
			error, -EROFS,
			"%s is read-only for this client; check RDMA_NBD_READ_ONLY and the "
			"server's settings",
			volume->name);
	if (!range_fits(request->offset, request->length, size))
		return error_set(error, -EINVAL,
				 "a %s of %" PRIu64 " bytes at offset %" PRIu64
				 " goes past the end of %s; stay within its %" PRIu64 " bytes",
				 rules->name, request->length, request->offset, volume->name, size);
	if (rules->command == DISK_EXTENTS && request->extent_count == 0)
		return error_set(error, -EINVAL, "there is no room for extents; give room for one");
	return rules->has_data && request->length > 0 ? check_pointer(request->data, "data", error)
						      : 0;
}

void request_to_op(const struct rdma_nbd_request *request, struct disk_op *op)
{
	op->command = commands[request->command].command;
	op->flags = request->flags;
	op->offset = op->command != DISK_FLUSH ? request->offset : 0;
	op->length = op->command != DISK_FLUSH ? (uint32_t)request->length : 0;
	op->extent_count = (uint32_t)min_u64(request->extent_count, DISK_EXTENTS_MAX);
	op->data = request->data;
}

int request_explain(const struct rdma_nbd_request *request, const char *cause, struct error *error)
{
	char what[96];

	if (check_command(request, error) < 0)
		return -EINVAL;
	text_format(what, sizeof(what), "a %s", commands[request->command].name);
	if (request->command != RDMA_NBD_CMD_FLUSH)
		text_append(what, sizeof(what), " at offset %" PRIu64, request->offset);
	if (cause != NULL)
		return error_set(error, request->result, "%s failed: %s", what, cause);
	if (request->result == -ENOTSUP && (request->flags & RDMA_NBD_FAST_ZERO))
		return error_set(error, -ENOTSUP, "%s would be slow; drop RDMA_NBD_FAST_ZERO",
				 what);
	return error_set(error, request->result, "%s failed: %s; see the server's log", what,
			 strerror(-request->result));
}
