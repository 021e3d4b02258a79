/* Scenarios about a handle's life. The export has 16 MiB. */
#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/library/support.h"

static char memory[BATCH_COUNT * 256 * KIB];

static void *use_own_handle(void *argument)
{
	char **target = argument;
	unsigned index = (unsigned)(target - targets);
	struct rdma_nbd_options options = default_options();
	struct rdma_nbd *handle;

	ok(rdma_nbd_open(*target, &options, &handle));
	for (unsigned seed = 0; seed < 20; seed++)
		round_trip(queue_of(handle, 0), memory + index * MIB, 12 * KIB, 0, seed + index);
	ok(rdma_nbd_write(handle, *target, strlen(*target), 0, 0));
	ok(rdma_nbd_close(handle));
	return NULL;
}

static void two_handles(void)
{
	pthread_t other;

	require(pthread_create(&other, NULL, use_own_handle, &targets[1]) == 0);
	use_own_handle(&targets[0]);
	pthread_join(other, NULL);
}

static void close_in_flight(void)
{
	struct rdma_nbd *handle = open_with(default_options());
	struct batch batch;

	fill(memory, sizeof(memory), 0, 1);
	ok(rdma_nbd_register(handle, memory, MIB));
	batch_submit(&batch, queue_of(handle, 0), RDMA_NBD_CMD_WRITE, memory, 256 * KIB, 0);
	ok(rdma_nbd_close(handle));
	for (int i = 0; i < BATCH_COUNT; i++)
		require(batch.requests[i].result == 0);

	memset(memory, 0, sizeof(memory));
	handle = open_with(default_options());
	batch_submit(&batch, queue_of(handle, 0), RDMA_NBD_CMD_READ, memory, 256 * KIB, 0);
	ok(rdma_nbd_close(handle));
	require(is_filled(memory, sizeof(memory), 0, 1));
}

static size_t count_entries(const char *path)
{
	DIR *directory = opendir(path);
	size_t count = 0;

	require(directory != NULL);
	while (readdir(directory) != NULL)
		count++;
	closedir(directory);
	return count;
}

static size_t status_number(const char *name)
{
	FILE *file = fopen("/proc/self/status", "r");
	char line[256];

	require(file != NULL);
	do
		require(fgets(line, sizeof(line), file) != NULL);
	while (strncmp(line, name, strlen(name)) != 0);
	fclose(file);
	return strtoul(line + strlen(name), NULL, 10);
}

static void open_use_and_close(unsigned round)
{
	struct rdma_nbd_options options = default_options();

	options.flags |= round % 10 == 0 ? 0 : RDMA_NBD_READ_ONLY;
	options.flags |= round % 10 == 1 ? RDMA_NBD_OPEN_ASYNC : 0;
	options.log = NULL;

	struct rdma_nbd *handle = open_with(options);

	if (round % 10 == 0) {
		ok(rdma_nbd_register(handle, memory, 4 * KIB));
		ok(rdma_nbd_queue_fd(queue_of(handle, 0)));
		ok(rdma_nbd_write(handle, memory, 4 * KIB, 0, 0));
	}
	ok(rdma_nbd_close(handle));
}

/* The test counts the device's resources while this waits. */
static void open_and_close(void)
{
	unsigned count = (unsigned)strtoul(targets[1], NULL, 10);
	size_t thread_count = status_number("Threads:");

	/* What libc, OpenSSL and rdma-core keep for the process comes with the first opens. */
	for (unsigned round = 0; round < 10; round++)
		open_use_and_close(round);

	size_t fd_count = count_entries("/proc/self/fd"), heap = mallinfo2().uordblks;
	size_t mapped_kib = status_number("VmSize:");

	for (unsigned round = 0; round < count; round++)
		open_use_and_close(round);
	require(count_entries("/proc/self/fd") == fd_count && status_number("VmPin:") == 0);
	/* A thread that has been joined is counted for a moment longer. */
	while (status_number("Threads:") != thread_count)
		usleep(1000);
	printf("%zd %zd\n", (ssize_t)(mallinfo2().uordblks - heap),
	       (ssize_t)(status_number("VmSize:") - mapped_kib));
	fflush(stdout);
	require(getchar() == EOF);
}

static struct {
	struct rdma_nbd *_Atomic handle;
	sem_t changed;
	enum rdma_nbd_state states[16];
	unsigned told_count, seen_count;
} watcher;

static void on_changed(void *context, const struct rdma_nbd_info *info)
{
	require(context == &watcher && watcher.told_count < 16);
	refused(rdma_nbd_flush(watcher.handle), EDEADLK);
	require((info->state == RDMA_NBD_LIVE) == (info->reason[0] == '\0'));
	watcher.states[watcher.told_count++] = info->state;
	sem_post(&watcher.changed);
}

static void expect_state(enum rdma_nbd_state state)
{
	require(sem_wait(&watcher.changed) == 0);
	require(watcher.states[watcher.seen_count++] == state);
}

static void *poll_until_failed(void *queue)
{
	struct rdma_nbd_request *ended;
	int result;

	while ((result = rdma_nbd_poll(queue, &ended, 1, -1)) == -EBUSY)
		continue;
	require(result == 1 && ended->result == -EIO);
	refused(rdma_nbd_check(watcher.handle, ended), EIO);
	require(strstr(rdma_nbd_last_error(), "aborted") != NULL);
	return NULL;
}

/* The test starts the server late, kills it, starts it again, and kills it for good. */
static void outages(void)
{
	struct rdma_nbd_options options = default_options();
	struct rdma_nbd_request *ended;
	struct batch batch;
	pthread_t poller;

	sem_init(&watcher.changed, 0, 0);
	options.flags |= RDMA_NBD_OPEN_ASYNC;
	options.wait_ms = RDMA_NBD_FOREVER;
	options.changed = on_changed;
	options.context = &watcher;
	watcher.handle = open_with(options);
	require(info_of(watcher.handle).state == RDMA_NBD_STARTING);
	ok(rdma_nbd_register(watcher.handle, memory, sizeof(memory)));
	announce("starting");
	expect_state(RDMA_NBD_LIVE);

	struct rdma_nbd_queue *queue = queue_of(watcher.handle, 0);

	announce("live");
	expect_state(RDMA_NBD_RECONNECTING);
	batch_submit(&batch, queue, RDMA_NBD_CMD_WRITE, memory, 64 * KIB, 0);
	require(rdma_nbd_poll(queue, &ended, 1, 10) == 0);
	announce("waiting");
	expect_state(RDMA_NBD_LIVE);
	batch_await(queue, -1, 0);
	require(info_of(watcher.handle).copied_bytes == 0);

	announce("back");
	expect_state(RDMA_NBD_RECONNECTING);
	batch_submit(&batch, queue, RDMA_NBD_CMD_READ, memory, 64 * KIB, 0);
	require(pthread_create(&poller, NULL, poll_until_failed, queue) == 0);
	while (rdma_nbd_poll(queue, &ended, 1, 0) != -EBUSY)
		usleep(1000);
	ok(rdma_nbd_abort(watcher.handle));
	pthread_join(poller, NULL);
	expect_state(RDMA_NBD_FAILED);
	refused(rdma_nbd_close(watcher.handle), ECANCELED);
}

static void in_the_child(struct rdma_nbd *inherited, struct rdma_nbd_queue *queue)
{
	struct rdma_nbd_options options = default_options();
	struct rdma_nbd *own;

	refused(rdma_nbd_read(inherited, memory, 1, 0), EBADF);
	refused(rdma_nbd_queue_fd(queue), EBADF);
	refused(rdma_nbd_close(inherited), EBADF);
	options.flags |= RDMA_NBD_READ_ONLY;
	if (strncmp(targets[0], "tcp:", 4) != 0) {
		refused(rdma_nbd_open(targets[0], &options, &own), EPERM);
		return;
	}
	own = open_with(options);
	ok(rdma_nbd_read(own, memory, 1, 0));
	ok(rdma_nbd_close(own));
}

static void forks(void)
{
	struct rdma_nbd *handle = open_with(default_options());
	struct rdma_nbd_queue *queue = queue_of(handle, 0);
	int status;

	ok(rdma_nbd_register(handle, memory, MIB));
	round_trip(queue, memory, 4 * KIB, 0, 0);

	pid_t child = fork();

	if (child == 0) {
		in_the_child(handle, queue);
		_exit(0);
	}
	round_trip(queue, memory, 16 * KIB, 0, 1);
	require(waitpid(child, &status, 0) == child && status == 0);
	round_trip(queue, memory, 16 * KIB, 0, 2);
	require(info_of(handle).reconnects == 0);
	ok(rdma_nbd_close(handle));
}

const struct scenario life_scenarios[] = {
	{"two-handles", two_handles},
	{"close-in-flight", close_in_flight},
	{"open-and-close", open_and_close},
	{"outages", outages},
	{"forks", forks},
	{0},
};
