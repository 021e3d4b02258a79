/* For the backend's tests: scratch files, and a backend with one disk that is driven op by op. */
#pragma once

#include <fcntl.h>
#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/loop/driver.h"
#include "server/backend/backend.h"

#include <cmocka.h>

#include "common/base/pages.h"

#define DISK_DIRECTORY "/var/tmp"
#define TMPFS_DIRECTORY "/dev/shm"
#define PENDING 1

struct scratch_file {
	char path[PATH_MAX];
	int fd;
};

/* A sparse file. */
static inline void scratch_create(struct scratch_file *file, const char *directory, uint64_t size)
{
	text_format(file->path, sizeof(file->path), "%s/rdma-nbd-test-XXXXXX", directory);
	file->fd = mkstemp(file->path);
	assert_true(file->fd >= 0);
	assert_int_equal(ftruncate(file->fd, (off_t)size), 0);
}

static inline void scratch_remove(struct scratch_file *file)
{
	unlink(file->path);
	fd_close(&file->fd);
}

static inline struct stat status_of(const char *path)
{
	struct stat status;

	assert_int_equal(stat(path, &status), 0);
	return status;
}

static inline struct backend_settings settings_for(const char *source)
{
	return (struct backend_settings){
		.source = source, .cache = BACKEND_CACHE_DEFAULT, .pinnable_bytes = UINT64_MAX};
}

static inline struct backend *open_backend(struct backend_settings settings)
{
	struct backend *backend = NULL;
	struct error error;

	if (backend_open(&settings, &backend, &error) < 0)
		fail_msg("%s", error.text);
	return backend;
}

static inline bool is_filled_with(const uint8_t *bytes, size_t length, uint8_t value)
{
	return length == 0 || (bytes[0] == value && memcmp(bytes, bytes + 1, length - 1) == 0);
}

struct rig {
	struct backend *backend;
	struct loop *loop;
	struct disk *disk;
	uint8_t *data; /* 1 MiB */
};

struct call {
	struct disk_op op;
	int result;
};

static inline struct rig rig_open(struct backend_settings settings)
{
	struct rig rig = {.backend = open_backend(settings), .data = pages_map(MIB)};
	struct error error;

	assert_int_equal(loop_create(&rig.loop, &error), 0);
	rig.disk = rig.backend->ops->open_disk(rig.backend, rig.loop);
	return rig;
}

static inline void rig_close(struct rig *rig)
{
	rig->backend->ops->close_disk(rig->disk);
	rig->backend->ops->close(rig->backend);
	loop_destroy(rig->loop);
	pages_unmap(rig->data, MIB);
}

static inline void call_done(struct disk_op *op, int result)
{
	container_of(op, struct call, op)->result = result;
}

static inline void call_start(struct rig *rig, struct call *call, struct disk_op op)
{
	*call = (struct call){.op = op, .result = PENDING};
	call->op.done = call_done;
	call->op.data = op.data != NULL ? op.data : rig->data;
	call->op.extent_count = DISK_EXTENTS_MAX;
	disk_submit(rig->disk, &call->op);
	assert_int_equal(call->result, PENDING);
}

static inline int call_wait(struct rig *rig, struct call *call)
{
	while (call->result == PENDING)
		loop_turn(rig->loop);
	return call->result;
}

static inline int rig_do(struct rig *rig, enum disk_command command, unsigned flags,
			 uint64_t offset, uint32_t length)
{
	struct call call;

	call_start(rig, &call,
		   (struct disk_op){
			   .command = command, .flags = flags, .offset = offset, .length = length});
	return call_wait(rig, &call);
}

static inline void rig_fill(struct rig *rig, uint64_t offset, uint32_t length, uint8_t value)
{
	memset(rig->data, value, length);
	assert_int_equal(rig_do(rig, DISK_WRITE, 0, offset, length), 0);
}

static inline void rig_expect(struct rig *rig, uint64_t offset, uint32_t length, uint8_t value)
{
	memset(rig->data, ~value, length);
	assert_int_equal(rig_do(rig, DISK_READ, 0, offset, length), 0);
	assert_true(is_filled_with(rig->data, length, value));
}
