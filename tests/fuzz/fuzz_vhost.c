/*
 * vhost-user-blk: its messages and its rings. Input: steps, each a byte and a chunk. The byte says
 * whether the chunk is sent, and with which descriptors, or is put into the guest's memory.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/vhost/backend.h"
#include "tests/fuzz/fuzz.h"

enum step {
	SEND,
	SEND_WITH_MEMORY,
	SEND_WITH_EVENT,
	STORE_AND_KICK, /* the chunk's first byte is the place, in units of 256 bytes */
	COMPLETE,
	RECONNECT,
	STEP_COUNT
};

enum {
	MEMORY_BYTES = 128 * 1024
};

static struct volume volume = {.size = 2 * MIB, .block_bytes = 4096, .queue_count = 1};
static struct list ops;
static bool is_closed;

static void check_op(struct disk *disk, struct disk_op *op)
{
	const struct volume_queue *queue = &volume.queues[0];

	assert(op->command <= DISK_ZERO);
	if (op->command != DISK_FLUSH)
		assert(op->length > 0 && range_fits(op->offset, op->length, volume.size));
	if (disk_op_has_payload(op))
		assert(range_fits((uint64_t)((uint8_t *)op->data - queue->pool), op->length,
				  queue->pool_bytes));
	list_append(&ops, &op->node);
}

static void complete_ops(void)
{
	for (struct disk_op *op; (op = list_pop(&ops, struct disk_op, node)) != NULL;)
		op->done(op, op->offset % 7 == 1 ? -EIO : 0);
}

static void ignore_start(struct vhost_backend *backend)
{
}

static void note_closed(struct task *task)
{
	is_closed = true;
}

static void send_bytes(int fd, struct input bytes, int passed_fd)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
	struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes.data, bytes.size},
				 .msg_iovlen = 1,
				 .msg_control = control,
				 .msg_controllen = passed_fd >= 0 ? sizeof(control) : 0};

	*(struct cmsghdr *)control = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof(int)),
						      .cmsg_level = SOL_SOCKET,
						      .cmsg_type = SCM_RIGHTS};
	memcpy(control + CMSG_LEN(0), &passed_fd, sizeof(int));
	sendmsg(fd, &message, MSG_NOSIGNAL);
}

/* The listening socket has a name that the kernel chose. */
static int connect_to(int listening_fd)
{
	struct sockaddr_storage address;
	socklen_t size = sizeof(address);
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);

	if (getsockname(listening_fd, (struct sockaddr *)&address, &size) < 0 ||
	    connect(fd, (struct sockaddr *)&address, size) < 0)
		abort();
	return fd;
}

static void run_steps(struct input input, int listening_fd)
{
	int memory_fd = memfd_create("guest", 0), event_fd = eventfd(0, EFD_NONBLOCK);
	int fd = connect_to(listening_fd);

	if (ftruncate(memory_fd, MEMORY_BYTES) < 0)
		abort();
	while (input.size > 0) {
		enum step step = input_byte(&input) % STEP_COUNT;
		struct input chunk = input_chunk(&input);

		if (step <= SEND_WITH_EVENT) {
			send_bytes(fd, chunk, (int[]){-1, memory_fd, event_fd}[step]);
		} else if (step == STORE_AND_KICK) {
			off_t place = 256 * (off_t)input_byte(&chunk);

			if (pwrite(memory_fd, chunk.data, chunk.size, place) < 0)
				abort();
			eventfd_write(event_fd, 1);
		} else if (step == COMPLETE) {
			complete_ops();
		} else {
			close(fd);
			fd = connect_to(listening_fd);
		}
		fuzz_loop_settle();
	}
	fuzz_loop_wait(SECOND);
	close(fd);
	close(event_fd);
	close(memory_fd);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static _Alignas(4096) uint8_t pool[VOLUME_POOL_BYTES_MIN];
	static struct disk disk = {.submit = check_op};
	struct vhost_backend *backend = allocate(sizeof(*backend));
	struct task closed = {.run = note_closed};
	int listening_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);

	if (bind(listening_fd, &(struct sockaddr){.sa_family = AF_UNIX}, sizeof(sa_family_t)) < 0 ||
	    listen(listening_fd, 8) < 0)
		abort();
	list_init(&ops);
	volume.queues[0] = (struct volume_queue){fuzz_loop(), &disk, pool, sizeof(pool)};
	backend->guest_started = ignore_start;
	vhost_backend_open(backend, fuzz_loop(), &volume, 512, listening_fd);
	run_steps((struct input){data, size}, listening_fd);
	vhost_backend_close(backend, &closed);
	for (is_closed = false; !is_closed; fuzz_loop_settle())
		complete_ops();
	assert(list_is_empty(&ops));
	close(listening_fd);
	free(backend);
	return 0;
}
