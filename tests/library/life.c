/* Scenarios about a handle's life. The export has 16 MiB. */
#include <dirent.h>
#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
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
	options.flags |= RDMA_NBD_READ_ONLY | RDMA_NBD_SHARED;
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

static void on_alarm(int number)
{
}

/* Every 30 ms, or never for -1. */
static void set_alarms(int flags)
{
	struct timeval period = {.tv_usec = flags < 0 ? 0 : 30000};

	if (flags >= 0)
		sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm, .sa_flags = flags},
			  NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL);
}

static void ask_test(const char *word)
{
	announce(word);
	require(getchar() == '\n');
}

/* The test pauses the server, so that the request is in flight. */
static void give_up_in_flight(struct rdma_nbd *handle, bool is_registered, const char *round)
{
	const size_t size = 512 * KIB;
	char *buffer = malloc(size), word[32];

	fill(buffer, size, 0, 1);
	if (is_registered)
		ok(rdma_nbd_register(handle, buffer, size));
	ok(rdma_nbd_write(handle, buffer, size, 0, 0));
	snprintf(word, sizeof(word), "stall %s", round);
	ask_test(word);
	ok(rdma_nbd_set_timeout(handle, 50));
	if (strstr(round, "read") != NULL)
		refused(rdma_nbd_read(handle, buffer, size, 0), ETIMEDOUT);
	else
		refused(rdma_nbd_write(handle, buffer, size, 0, 0), ETIMEDOUT);
	memset(buffer, 7, size);
	refused(rdma_nbd_flush(handle), ETIMEDOUT);
	ok(rdma_nbd_set_timeout(handle, RDMA_NBD_FOREVER));
	snprintf(word, sizeof(word), "go on %s", round);
	ask_test(word);
	ok(rdma_nbd_read(handle, memory, size, 0));
	require(is_filled(memory, size, 0, 1));
	require(buffer[0] == 7 && memcmp(buffer, buffer + 1, size - 1) == 0);
	if (is_registered)
		ok(rdma_nbd_unregister(handle, buffer));
	free(buffer);
}

static void deadlines(void)
{
	struct rdma_nbd *handle = open_with(default_options());

	refused(rdma_nbd_set_timeout(handle, 0), EINVAL);
	give_up_in_flight(handle, false, "read 1");
	give_up_in_flight(handle, true, "write 1");
	queue_of(handle, 0);
	give_up_in_flight(handle, true, "read 2");
	give_up_in_flight(handle, false, "write 2");
	ask_test("stall close");
	ok(rdma_nbd_set_timeout(handle, 50));
	refused(rdma_nbd_write(handle, memory, 1, 0, 0), ETIMEDOUT);

	int result = rdma_nbd_close(handle);

	require(result == 0 || result == -ETIMEDOUT);
}

/* The test starts the server late, kills it, starts it again, and kills it for good. */
static void signals(void)
{
	struct rdma_nbd_options options = default_options();
	struct rdma_nbd_request *ended;
	struct rdma_nbd *handle;
	struct batch batch;

	options.wait_ms = RDMA_NBD_FOREVER;
	set_alarms(0);
	refused(rdma_nbd_open(targets[0], &options, &handle), EINTR);
	set_alarms(SA_RESTART);
	announce("starting");
	handle = open_with(options);
	ask_test("live");
	set_alarms(0);
	refused(rdma_nbd_read(handle, memory, 1, 0), EINTR);
	batch_submit(&batch, queue_of(handle, 0), RDMA_NBD_CMD_WRITE, memory, KIB, 0);
	refused(rdma_nbd_poll(queue_of(handle, 0), &ended, 1, -1), EINTR);
	set_alarms(SA_RESTART);
	announce("waiting");
	batch_await(queue_of(handle, 0), -1, 0);
	ok(rdma_nbd_read(handle, memory, 1, 0));
	ask_test("back");
	batch_submit(&batch, queue_of(handle, 0), RDMA_NBD_CMD_WRITE, memory, KIB, 0);
	set_alarms(0);
	refused(rdma_nbd_close(handle), EINTR);
	set_alarms(-1);
}

static void refusals(void)
{
	struct rdma_nbd_options options = default_options();
	struct rdma_nbd *writer = open_with(options), *other;

	refused(rdma_nbd_open(targets[0], &options, &other), EAGAIN);
	require(strcmp(rdma_nbd_last_reason(), "lease-held") == 0);
	options.flags |= RDMA_NBD_READ_ONLY;
	refused(rdma_nbd_open(targets[0], &options, &other), EAGAIN);
	require(strcmp(rdma_nbd_last_reason(), "writer-present") == 0);
	refused(rdma_nbd_read(writer, NULL, 1, 0), EINVAL);
	require(strcmp(rdma_nbd_last_reason(), "") == 0);
	ok(rdma_nbd_close(writer));

	other = open_with(options);
	writer = open_with(default_options());
	refused(rdma_nbd_read(other, memory, 1, 0), EIO);
	require(strcmp(rdma_nbd_last_reason(), "writer-admitted") == 0);
	refused(rdma_nbd_close(other), ESTALE);
	ok(rdma_nbd_close(writer));
}

/* The second target is another way to the same export. */
static void new_target(void)
{
	struct rdma_nbd *handle = open_with(default_options());

	refused(rdma_nbd_remove_target(handle, targets[0]), EINVAL);
	refused(rdma_nbd_remove_target(handle, targets[1]), ENOENT);
	refused(rdma_nbd_add_target(handle, "ftp://x"), EINVAL);
	refused(rdma_nbd_add_target(handle, NULL), EINVAL);
	ok(rdma_nbd_add_target(handle, targets[1]));
	require(info_of(handle).paths == 2);
	ok(rdma_nbd_remove_target(handle, targets[0]));
	ask_test("moved");
	round_trip(queue_of(handle, 0), memory, 4 * KIB, 0, 0);
	require(info_of(handle).paths == 1);
	ok(rdma_nbd_close(handle));
}

/* The test restarts the server. Either all goes on, or the failure names its cause. */
static void dropped_privileges(void)
{
	struct rdma_nbd *handle = open_with(default_options());

	require(setgid(65534) == 0 && setuid(65534) == 0);
	ask_test("dropped");
	if (rdma_nbd_read(handle, memory, 1, 0) < 0)
		require(strncmp(targets[0], "tcp:", 4) != 0 &&
			strcmp(rdma_nbd_last_reason(), "credentials-changed") == 0);
	rdma_nbd_close(handle);
}

/* SIGPIPE keeps its default action. The test kills the server again and again. */
static void write_on(void)
{
	struct rdma_nbd *handle = open_with(default_options());

	require(nice(19) > 0);
	for (uint64_t told = UINT64_MAX;;) {
		ok(rdma_nbd_write(handle, memory, 2 * MIB, 0, 0));
		if (told != info_of(handle).reconnects) {
			told = info_of(handle).reconnects;
			announce("writing");
		}
	}
}

const struct scenario life_scenarios[] = {
	{"deadlines", deadlines},
	{"signals", signals},
	{"refusals", refusals},
	{"new-target", new_target},
	{"dropped-privileges", dropped_privileges},
	{"write-on", write_on},
	{"two-handles", two_handles},
	{"close-in-flight", close_in_flight},
	{"open-and-close", open_and_close},
	{"outages", outages},
	{"forks", forks},
	{0},
};
