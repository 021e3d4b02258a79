#include "tests/fuzz/fuzz.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "common/base/log.h"
#include "common/cli/log_output.h"
#include "common/loop/driver.h"

unsigned fuzz_unheard_count;

enum {
	SETTLING_TURNS_MAX = 256,
	DRAINING_READS_MAX = 16,
};

int LLVMFuzzerInitialize(int *argc, char ***argv) // NOLINT(readability-non-const-parameter)
{
	log_set_threshold(LOG_LEVEL_SILENT);
	return 0;
}

struct input input_take(struct input *input, size_t size)
{
	struct input taken = {input->data, min_u64(size, input->size)};

	input->data += taken.size;
	input->size -= taken.size;
	return taken;
}

uint8_t input_byte(struct input *input)
{
	struct input byte = input_take(input, 1);

	return byte.size > 0 ? byte.data[0] : 0;
}

struct input input_chunk(struct input *input)
{
	size_t low = input_byte(input);
	size_t high = input_byte(input);

	return input_take(input, high << 8 | low);
}

char *input_text(struct input input)
{
	return memcpy(allocate(input.size + 1), input.data, input.size);
}

static const struct loop_driver *epoll_driver;
static uint64_t now = SECOND;

static uint64_t tick(struct loop *loop)
{
	return ++now;
}

static void wait_without_sleeping(struct loop *loop, uint64_t deadline)
{
	epoll_driver->wait(loop, 0);
}

static void work_at_once(struct job *job)
{
	job->work(job);
	job_finish(job);
}

struct loop *fuzz_loop(void)
{
	static struct loop_driver driver;
	static struct loop *loop;

	if (loop != NULL)
		return loop;
	if (epoll_loop_create(&loop) < 0)
		abort();
	epoll_driver = loop->driver;
	driver = *epoll_driver;
	driver.now = tick;
	driver.wait = wait_without_sleeping;
	driver.offload = work_at_once;
	loop->driver = &driver;
	loop->now = now; /* or the first input's timers would go by the real clock */
	return loop;
}

void fuzz_loop_settle(void)
{
	struct loop *loop = fuzz_loop();

	for (int turn = 0; turn < SETTLING_TURNS_MAX; turn++) {
		loop_turn(loop);
		if (turn > 0 && loop_next_deadline(loop) > now + 1)
			return;
	}
}

void fuzz_loop_wait(uint64_t duration)
{
	now += duration;
	fuzz_loop_settle();
}

const struct keyring *fuzz_keyring(void)
{
	static const char text[] = "fuzz:00112233445566778899aabbccddeeff";
	static struct keyring *keyring;
	struct error error;

	if (keyring == NULL && keyring_parse("/key", text, strlen(text), &keyring, &error) < 0)
		abort();
	return keyring;
}

static void drain(int fd)
{
	static uint8_t dropped[256 * 1024];

	for (int i = 0; i < DRAINING_READS_MAX; i++) {
		fuzz_loop_settle();
		if (recv(fd, dropped, sizeof(dropped), MSG_DONTWAIT) <= 0)
			return;
	}
}

void fuzz_pour(int fd, struct input input, size_t piece_bytes)
{
	drain(fd);
	while (input.size > 0) {
		ssize_t sent = send(fd, input.data, min_u64(piece_bytes, input.size),
				    MSG_DONTWAIT | MSG_NOSIGNAL);

		if (sent <= 0)
			return;
		input_take(&input, (size_t)sent);
		drain(fd);
	}
}
