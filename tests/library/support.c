/* exercise_library SCENARIO KEY_FILE STATE_DIR FLAGS TARGET...  An empty KEY_FILE means none. */
#include "tests/library/support.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

char **targets;
static struct rdma_nbd_options given = {.struct_size = sizeof(given)};

static void on_log(void *context, enum rdma_nbd_log_level level, const char *line)
{
	warnx("%s", line);
}

struct rdma_nbd_options default_options(void)
{
	return given;
}

struct rdma_nbd *open_with(struct rdma_nbd_options options)
{
	struct rdma_nbd *handle;

	ok(rdma_nbd_open(targets[0], &options, &handle));
	return handle;
}

struct rdma_nbd_info info_of(struct rdma_nbd *handle)
{
	struct rdma_nbd_info info = {.struct_size = sizeof(info)};

	ok(rdma_nbd_get_info(handle, &info));
	return info;
}

struct rdma_nbd_queue *queue_of(struct rdma_nbd *handle, uint32_t index)
{
	struct rdma_nbd_queue *queue;

	ok(rdma_nbd_get_queue(handle, index, &queue));
	return queue;
}

void announce(const char *word)
{
	puts(word);
	fflush(stdout);
}

static unsigned char byte_at(uint64_t offset, unsigned seed)
{
	return (unsigned char)(offset + (offset >> 8) + (offset >> 16) + seed);
}

void fill(void *data, size_t length, uint64_t offset, unsigned seed)
{
	for (size_t i = 0; i < length; i++)
		((unsigned char *)data)[i] = byte_at(offset + i, seed);
}

bool is_filled(const void *data, size_t length, uint64_t offset, unsigned seed)
{
	for (size_t i = 0; i < length; i++)
		if (((const unsigned char *)data)[i] != byte_at(offset + i, seed))
			return false;
	return true;
}

void batch_submit(struct batch *batch, struct rdma_nbd_queue *queue, enum rdma_nbd_command command,
		  char *memory, size_t length, uint64_t offset)
{
	for (size_t i = 0; i < BATCH_COUNT; i++) {
		batch->requests[i] = (struct rdma_nbd_request){
			.struct_size = sizeof(struct rdma_nbd_request),
			.command = command,
			.offset = offset + i * length,
			.length = length,
			.data = memory + i * length,
			.result = 1,
		};
		batch->pointers[i] = &batch->requests[i];
	}
	require(rdma_nbd_submit(queue, batch->pointers, BATCH_COUNT) == BATCH_COUNT);
}

void batch_await(struct rdma_nbd_queue *queue, int timeout_ms, int result)
{
	struct rdma_nbd_request *ended[5];

	for (int left = BATCH_COUNT; left > 0;) {
		int count = rdma_nbd_poll(queue, ended, 5, timeout_ms);

		require(count > 0 || (count == 0 && timeout_ms >= 0));
		for (int i = 0; i < count; i++, left--) {
			require(ended[i]->result == result && ended[i]->context == NULL);
			ended[i]->context = queue;
		}
	}
}

void round_trip(struct rdma_nbd_queue *queue, char *memory, size_t length, uint64_t offset,
		unsigned seed)
{
	struct batch batch;

	fill(memory, BATCH_COUNT * length, offset, seed);
	batch_submit(&batch, queue, RDMA_NBD_CMD_WRITE, memory, length, offset);
	batch_await(queue, -1, 0);
	memset(memory, 0, BATCH_COUNT * length);
	batch_submit(&batch, queue, RDMA_NBD_CMD_READ, memory, length, offset);
	batch_await(queue, seed % 2 == 0 ? -1 : 0, 0);
	require(is_filled(memory, BATCH_COUNT * length, offset, seed));
}

_Thread_local struct libc_counts libc_counts;

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__) && !defined(__clang__)
#pragma GCC visibility push(default)
void *__libc_calloc(size_t count, size_t size);

static void *count_copy(void *to, const void *from, size_t size)
{
	void *(*volatile move)(void *, const void *, size_t) = memmove;

	libc_counts.copied_bytes += size;
	return move(to, from, size);
}

void *counting_memcpy(void *to, const void *from, size_t size) __asm__("memcpy");
void *counting_memcpy(void *to, const void *from, size_t size)
{
	return count_copy(to, from, size);
}

void *calloc(size_t count, size_t size)
{
	libc_counts.allocations++;
	return __libc_calloc(count, size);
}

int pthread_mutex_lock(pthread_mutex_t *mutex)
{
	static int (*_Atomic real)(pthread_mutex_t *);

	if (real == NULL)
		real = dlsym(RTLD_NEXT, "pthread_mutex_lock");
	libc_counts.locks++;
	return real(mutex);
}
#pragma GCC visibility pop
#endif

static void run_if_named(const struct scenario *scenario, const char *name)
{
	for (; scenario->name != NULL; scenario++) {
		if (strcmp(scenario->name, name) == 0) {
			scenario->run();
			exit(0);
		}
	}
}

int main(int argc, char **argv)
{
	require(argc > 5);
	given.key_file = argv[2][0] != '\0' ? argv[2] : NULL;
	given.state_dir = argv[3];
	given.flags = (uint32_t)strtoul(argv[4], NULL, 0);
	given.log = on_log;
	targets = argv + 5;
	run_if_named(io_scenarios, argv[1]);
	run_if_named(life_scenarios, argv[1]);
	errx(2, "there is no scenario %s", argv[1]);
}
