/* Scenarios about requests. The export has 16 MiB. */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/library/support.h"

static char memory[BATCH_COUNT * MIB];

static bool is_zero(struct rdma_nbd *handle, size_t length, uint64_t offset)
{
	ok(rdma_nbd_read(handle, memory, length, offset));
	return memory[0] == 0 && memcmp(memory, memory + 1, length - 1) == 0;
}

static void simple(void)
{
	static const size_t lengths[] = {1, 4095, 8193, 256 * KIB + 1, 3 * MIB};
	struct rdma_nbd *handle = open_with(default_options());
	struct rdma_nbd_extent extents[4];

	require(info_of(handle).size == 16 * MIB && info_of(handle).state == RDMA_NBD_LIVE);
	for (unsigned i = 0; i < sizeof(lengths) / sizeof(*lengths); i++) {
		fill(memory + 1, lengths[i], 3, i);
		ok(rdma_nbd_write(handle, memory + 1, lengths[i], 3, i % 2 ? RDMA_NBD_FUA : 0));
		memset(memory, 0x5a, lengths[i] + 8);
		ok(rdma_nbd_read(handle, memory + 7, lengths[i], 3));
		require(is_filled(memory + 7, lengths[i], 3, i));
		require(memory[6] == 0x5a && memory[7 + lengths[i]] == 0x5a);
	}
	ok(rdma_nbd_zero(handle, 5000, 100, RDMA_NBD_NO_HOLE));
	require(is_zero(handle, 5000, 100) && !is_zero(handle, 5002, 99));
	ok(rdma_nbd_trim(handle, MIB, MIB, 0));
	ok(rdma_nbd_read(handle, NULL, 0, 16 * MIB));
	ok(rdma_nbd_flush(handle));

	int count = rdma_nbd_extents(handle, 3 * MIB, 0, extents, 4);

	ok(count);
	for (int i = 0; i < count; i++)
		printf("%u %u\n", extents[i].length, extents[i].flags);
	ok(rdma_nbd_write(handle, "the end", 7, 16 * MIB - 7, 0));
	ok(rdma_nbd_close(handle));
}

static void refuse_options(void)
{
	const char *nine[] = {"a", "b", "c", "d", "e", "f", "g", "h", NULL};
	struct rdma_nbd_options bad[] = {
		{0},
		{sizeof(*bad), .flags = 1U << 31},
		{sizeof(*bad), .flags = RDMA_NBD_READ_ONLY | RDMA_NBD_TAKEOVER},
		{sizeof(*bad), .flags = RDMA_NBD_NO_AUTH, .key_file = "key"},
		{sizeof(*bad), .queues = RDMA_NBD_QUEUES_MAX + 1},
		{sizeof(*bad), .queue_depth = UINT32_MAX},
		{sizeof(*bad), .tos = 4},
		{sizeof(*bad), .more_targets = nine},
	};
	struct {
		struct rdma_nbd_options options;
		uint64_t future;
	} newer = {default_options(), 1};
	struct rdma_nbd *handle = (void *)memory;

	for (size_t i = 0; i < sizeof(bad) / sizeof(*bad); i++)
		refused(rdma_nbd_open(targets[0], &bad[i], &handle), EINVAL);
	require(handle == NULL);
	refused(rdma_nbd_open(NULL, NULL, &handle), EINVAL);
	refused(rdma_nbd_open("ftp://\033[2J", NULL, &handle), EINVAL);
	require(strchr(rdma_nbd_last_error(), '\033') == NULL);
	refused(rdma_nbd_open(targets[0], NULL, NULL), EINVAL);
	newer.options.struct_size = sizeof(newer);
	refused(rdma_nbd_open(targets[0], &newer.options, &handle), E2BIG);
	newer.future = 0;
	ok(rdma_nbd_open(targets[0], &newer.options, &handle));
	ok(rdma_nbd_close(handle));
}

static void refuse_requests(struct rdma_nbd_queue *queue)
{
	const uint32_t size = sizeof(struct rdma_nbd_request);
	struct rdma_nbd_request good = {size, .length = 1, .data = memory}, *ended;
	struct rdma_nbd_request bad[] = {
		{0, .length = 1, .data = memory},
		{size, .command = 99},
		{size, .flags = RDMA_NBD_FUA, .length = 1, .data = memory},
		{size, .length = 0, .data = memory},
		{size, .length = 1},
		{size, .offset = UINT64_MAX, .length = 2, .data = memory},
		{size, .command = RDMA_NBD_CMD_EXTENTS, .length = 1, .data = memory},
	};

	for (size_t i = 0; i < sizeof(bad) / sizeof(*bad); i++) {
		struct rdma_nbd_request *two[] = {&good, &bad[i]};

		refused(rdma_nbd_submit(queue, two + 1, 1), EINVAL);
		require(rdma_nbd_submit(queue, two, 2) == 1);
		refused(rdma_nbd_submit(queue, two, 1), EAGAIN);
		require(rdma_nbd_poll(queue, &ended, 1, -1) == 1 && ended == &good);
	}
	refused(rdma_nbd_submit(queue, NULL, 1), EINVAL);
	refused(rdma_nbd_submit(queue, &(struct rdma_nbd_request *){NULL}, 1), EINVAL);
	refused(rdma_nbd_poll(queue, NULL, 1, 0), EINVAL);
	require(rdma_nbd_poll(queue, &ended, 1, -1) == 0);
}

static void refuse_buffers(struct rdma_nbd *handle)
{
	refused(rdma_nbd_register(handle, NULL, 1), EINVAL);
	refused(rdma_nbd_register(handle, memory, 0), EINVAL);
	refused(rdma_nbd_register(handle, memory, SIZE_MAX), EINVAL);
	refused(rdma_nbd_unregister(handle, memory), ENOENT);
	refused(rdma_nbd_unregister(handle, NULL), ENOENT);
	for (size_t i = 0; i < 64; i++)
		ok(rdma_nbd_register(handle, memory + 100 * i, 100));
	refused(rdma_nbd_register(handle, memory + 50, 100), EEXIST);
	refused(rdma_nbd_register(handle, memory + MIB, 100), ENOSPC);
}

static void bad_arguments(void)
{
	struct rdma_nbd_options options = default_options();
	struct rdma_nbd_queue *queue;

	refuse_options();
	refused(rdma_nbd_flush(NULL), EINVAL);
	refused(rdma_nbd_poll(NULL, NULL, 0, 0), EINVAL);
	refused(rdma_nbd_queue_fd(NULL), EINVAL);
	ok(rdma_nbd_close(NULL));
	options.flags |= RDMA_NBD_READ_ONLY;
	options.queue_depth = 1;

	struct rdma_nbd *handle = open_with(options);

	refused(rdma_nbd_write(handle, memory, 1, 0, 0), EROFS);
	refused(rdma_nbd_trim(handle, 1, 0, 1U << 16), EINVAL);
	refused(rdma_nbd_read(handle, NULL, 1, 0), EINVAL);
	refused(rdma_nbd_read(handle, memory, 2, 16 * MIB - 1), EINVAL);
	refused(rdma_nbd_get_info(handle, NULL), EINVAL);
	refused(rdma_nbd_get_info(handle, &(struct rdma_nbd_info){0}), EINVAL);
	refused(rdma_nbd_get_queue(handle, 1, &queue), EINVAL);
	refuse_requests(queue_of(handle, 0));
	refuse_buffers(handle);
	ok(rdma_nbd_shutdown(handle));
	refused(rdma_nbd_read(handle, memory, 1, 0), ESHUTDOWN);
	refused(rdma_nbd_register(handle, memory + MIB, 1), ESHUTDOWN);
	ok(rdma_nbd_close(handle));
}

/* Prints the bytes moved and copied by the library's count, then libc's counts and the requests. */
static void count_round_trips(struct rdma_nbd *handle, struct rdma_nbd_queue *queue)
{
	static const size_t lengths[] = {100, 4 * KIB, 4 * KIB, 64 * KIB};
	uint64_t copied = info_of(handle).copied_bytes;
	size_t moved = 0, request_count = 0;

	libc_counts = (struct libc_counts){0};
	for (unsigned i = 0; i < 8; i++) {
		round_trip(queue, memory + 1, lengths[i % 4], i, i);
		moved += lengths[i % 4] * 2 * BATCH_COUNT;
		request_count += (size_t)2 * BATCH_COUNT;
	}

	struct libc_counts counts = libc_counts;

	printf("%zu %zu %zu %zu %zu %zu\n", moved, (size_t)(info_of(handle).copied_bytes - copied),
	       counts.copied_bytes, counts.allocations, counts.locks, request_count);
}

static void copies(void)
{
	struct rdma_nbd *handle = open_with(default_options());
	struct rdma_nbd_queue *queue = queue_of(handle, 0);

	count_round_trips(handle, queue);
	ok(rdma_nbd_register(handle, memory + 1, MIB));
	count_round_trips(handle, queue);
	ok(rdma_nbd_unregister(handle, memory + 1));
	count_round_trips(handle, queue);
	ok(rdma_nbd_close(handle));
}

static void unpinnable(void)
{
	struct rdma_nbd *handle = open_with(default_options());
	char *pages = mmap(NULL, MIB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	refused(rdma_nbd_register(handle, pages, MIB), EFAULT);
	refused(rdma_nbd_unregister(handle, pages), ENOENT);
	ok(rdma_nbd_write(handle, pages, MIB, 0, 0));
	require(info_of(handle).reconnects == 0);
	ok(rdma_nbd_close(handle));
}

/* Never waits in the library, and gives the handle's thread time to take over, too. */
static void event_loop(void)
{
	struct rdma_nbd *handle = open_with(default_options());
	struct rdma_nbd_queue *queue = queue_of(handle, 0);
	struct pollfd watched = {.fd = rdma_nbd_queue_fd(queue), .events = POLLIN};
	struct epoll_event edge = {.events = EPOLLIN | EPOLLET};
	int epoll_fd = epoll_create1(0);
	struct rdma_nbd_request *ended[3];
	struct batch batch;

	ok(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, watched.fd, &edge));
	for (unsigned round = 0; round < 60; round++) {
		size_t length = round % 5 == 4 ? 300 * KIB : 4 * KIB;

		batch_submit(&batch, queue, round % 2 ? RDMA_NBD_CMD_READ : RDMA_NBD_CMD_WRITE,
			     memory, length, 0);
		if (round % 20 == 0)
			usleep(200000);
		for (int left = BATCH_COUNT, count; left > 0;) {
			require(epoll_wait(epoll_fd, &edge, 1, -1) == 1);
			while ((count = rdma_nbd_poll(queue, ended, 3, 0)) > 0)
				left -= count;
			ok(count);
		}
	}
	/* A descriptor that stayed readable would make the caller spin. */
	while (poll(&watched, 1, 0) > 0)
		require(rdma_nbd_poll(queue, ended, 3, 0) == 0);
	ok(rdma_nbd_close(handle));
}

/* Never polls, with more in flight than a link holds, until the data has arrived by itself. */
static void slow_caller(void)
{
	struct rdma_nbd *handle = open_with(default_options());
	struct rdma_nbd_queue *queue = queue_of(handle, 0);
	struct rdma_nbd_request *ended[BATCH_COUNT];
	struct batch batch;

	batch_submit(&batch, queue, RDMA_NBD_CMD_READ, memory, MIB, 0);
	for (bool is_done = false; !is_done; usleep(10000)) {
		char *json;

		ok(rdma_nbd_get_status(handle, &json));
		is_done = strstr(json, "\"read_bytes\":16777216") != NULL;
		free(json);
	}
	require(rdma_nbd_poll(queue, ended, BATCH_COUNT, 0) == BATCH_COUNT);
	require(info_of(handle).reconnects == 0);
	ok(rdma_nbd_close(handle));
}

struct worker {
	struct rdma_nbd *handle;
	uint32_t index;
	pthread_t thread;
};

static atomic_uint finished_count;

static void *work(void *argument)
{
	const struct worker *worker = argument;
	struct rdma_nbd_queue *queue = queue_of(worker->handle, worker->index);

	for (unsigned seed = 0; seed < 40; seed++)
		round_trip(queue, memory + worker->index * MIB, seed % 4 ? 4 * KIB : 20 * KIB,
			   worker->index * MIB, seed);
	finished_count++;
	return NULL;
}

/* Threads on their own queues, beside one that makes every other kind of call. */
static void threads(void)
{
	struct rdma_nbd_options options = default_options();
	struct worker workers[3];

	options.queues = 3;

	struct rdma_nbd *handle = open_with(options);

	for (uint32_t i = 0; i < 3; i++) {
		workers[i] = (struct worker){.handle = handle, .index = i};
		require(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0);
	}
	do {
		ok(rdma_nbd_register(handle, memory, 3 * MIB));
		ok(rdma_nbd_write(handle, "x", 1, 8 * MIB, 0));
		ok(rdma_nbd_flush(handle));
		ok(rdma_nbd_unregister(handle, memory));
	} while (finished_count < 3);
	for (uint32_t i = 0; i < 3; i++)
		pthread_join(workers[i].thread, NULL);
	require(info_of(handle).reconnects == 0);
	ok(rdma_nbd_close(handle));
}

const struct scenario io_scenarios[] = {
	{"simple", simple},         {"bad-arguments", bad_arguments},
	{"copies", copies},         {"unpinnable", unpinnable},
	{"event-loop", event_loop}, {"slow-caller", slow_caller},
	{"threads", threads},       {0},
};
