/* `detach`: removes a device that `attach` made, and waits for its client to exit. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "client/cmd/commands.h"
#include "client/device/lockfile.h"
#include "client/device/names.h"
#include "client/device/users.h"
#include "common/base/log.h"

enum {
	PAUSE_US = 20 * 1000,
	FLUSH_NOTICE_SECONDS = 3,
	FORCE_SECONDS_MAX = 30,
};

#define ANSWER_TIMEOUT SECOND
#define EXIT_TIMEOUT (3 * SECOND)

static const struct option_spec detach_options[] = {
	{.name = "force",
	 .help = "even if it is in use: pending I/O fails, and unwritten data is lost",
	 .parse = option_switch},
	{0},
};

static bool await_end(struct device device, pid_t client, uint64_t timeout)
{
	uint64_t deadline = time_add(clock_now(), timeout);

	while (client != 0 && lockfile_holder(device) == client) {
		if (clock_now() > deadline)
			return false;
		usleep(PAUSE_US);
	}
	return true;
}

static int claim_when_unused(struct device device, int *fd, struct error *error)
{
	struct user_wait wait = {0};
	int err;

	do
		err = device_claim(device, fd, error);
	while (err == -EBUSY && device_wait_for_user(device, &wait));
	if (err < 0)
		return error_set(error, err, "%s; release it first, or give --force", error->text);
	return 0;
}

struct flush {
	struct device device;
	int fd;
	int result;
};

static void *run_flush(void *context)
{
	struct flush *flush = context;

	flush->result = device_write_back(flush->device, flush->fd);
	if (fsync(flush->fd) < 0)
		flush->result = -errno;
	return NULL;
}

static int flush_device(struct device device, int fd, struct error *error)
{
	struct timespec notice_time = {.tv_sec = time(NULL) + FLUSH_NOTICE_SECONDS};
	struct flush flush = {.device = device, .fd = fd};
	pthread_t thread;

	if (pthread_create(&thread, NULL, run_flush, &flush) != 0) {
		run_flush(&flush);
	} else if (pthread_timedjoin_np(thread, NULL, &notice_time) != 0) {
		log_warning("waiting for the server to flush %s; 'detach --force' would give up",
			    device_path(device).text);
		pthread_join(thread, NULL);
	}
	if (flush.result < 0)
		return error_set(error, flush.result,
				 "%s is detached, but its last flush failed (%s), so writes may be "
				 "lost; see the client's log, and check the file system",
				 device_path(device).text, strerror(-flush.result));
	return 0;
}

static int remove_device(struct device device, uint64_t mark, struct error *error)
{
	if (device.driver->inspect(device.index).mark != mark)
		return 0;
	device_name_remove(device);
	return device.driver->remove(device.index, error);
}

static int detach_if_unused(struct device device, uint64_t mark, struct error *error)
{
	int fd;
	int err = claim_when_unused(device, &fd, error);

	if (err < 0)
		return err;

	pid_t client = lockfile_holder(device);
	int flush_result = client != 0 ? flush_device(device, fd, error) : 0;

	if (client == 0)
		log_warning("the client of %s has died, so nothing can be flushed; check the file "
			    "system if the server has lost power since",
			    device_path(device).text);
	err = remove_device(device, mark, error);
	fd_close(&fd);
	if (err < 0)
		return err;
	await_end(device, client, FOREVER);
	device_await_removal(device, mark);
	return flush_result;
}

static void ask_client_to_detach(struct device device, pid_t client)
{
	struct error ignored;

	if (!device_client_takes_requests(device, client, ANSWER_TIMEOUT) ||
	    device_client_ask(device, "force-detach", ANSWER_TIMEOUT, &ignored) < 0)
		kill(client, SIGNAL_FORCE_STOP);
}

static void end_client(struct device device, pid_t client)
{
	ask_client_to_detach(device, client);
	if (await_end(device, client, EXIT_TIMEOUT))
		return;
	/* Remove the name first: while it exists, the disk's unit restarts a client that is killed.
	 */
	device_name_remove(device);
	kill(client, SIGKILL);
	await_end(device, client, EXIT_TIMEOUT);
}

/* The kernel's removal waits for a living client, so the client must end first. */
static int detach_by_force(struct device device, uint64_t mark, struct error *error)
{
	pid_t client = lockfile_holder(device);

	if (client < 0)
		return error_set(error, -ESRCH,
				 "the client of %s is in another container; run this there",
				 device_path(device).text);
	if (client > 0)
		end_client(device, client);

	pid_t successor = lockfile_holder(device);

	return successor == 0 || successor == client ? remove_device(device, mark, error) : 0;
}

static int detach(const char *path, bool is_forced, struct error *error)
{
	struct device device;
	int err = device_find(path, &device, error);

	if (err < 0)
		return err;

	struct device_info info = device.driver->inspect(device.index);

	err = is_forced || info.is_incomplete ? detach_by_force(device, info.mark, error)
					      : detach_if_unused(device, info.mark, error);
	device.driver->reset(device.index);
	return err;
}

struct outcome {
	int result;
	struct error error;
};

/* The child closes stdout and stderr, since whoever started us may read them to their end. */
static _Noreturn void run_child(const char *path, int fd)
{
	int outcome_fd = STDERR_FILENO + 1, null_fd = open("/dev/null", O_RDWR);
	struct outcome outcome = {0};

	for (int standard = STDIN_FILENO; standard <= STDERR_FILENO; standard++)
		dup2(null_fd, standard);
	dup2(fd, outcome_fd);
	fcntl(outcome_fd, F_SETFD, FD_CLOEXEC);
	closefrom(outcome_fd + 1);
	outcome.result = detach(path, true, &outcome.error);
	_exit(write(outcome_fd, &outcome, sizeof(outcome)) < 0);
}

static int await_outcome(pid_t child, int fd, const char *path, struct error *error)
{
	struct outcome outcome;

	if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, FORCE_SECONDS_MAX * 1000) <= 0)
		return error_set(
			error, -ETIME,
			"the kernel has not removed %s within %ds, and the removal goes on in "
			"the background; if the device stays, only a reboot frees it",
			path, FORCE_SECONDS_MAX);

	ssize_t count = read(fd, &outcome, sizeof(outcome));

	waitpid(child, NULL, 0);
	if (count != sizeof(outcome))
		return error_set(error, -ECHILD,
				 "a helper process was killed; see dmesg, and try again");
	*error = outcome.error;
	return outcome.result;
}

/* In a process of its own, since a thread that is stuck in the kernel would block our exit. */
static int force_in_time(const char *path, struct error *error)
{
	int fds[2] = {-1, -1};
	pid_t child = pipe2(fds, O_CLOEXEC) == 0 ? fork() : -1;
	int err = child < 0 ? -errno : 0;

	if (child == 0)
		run_child(path, fds[1]);
	fd_close(&fds[1]);
	if (err < 0)
		error_set(error, err, "cannot start a helper process: %s; check 'ulimit -%c'",
			  strerror(-err), err == -EMFILE ? 'n' : 'u');
	else
		err = await_outcome(child, fds[0], path, error);
	fd_close(&fds[0]);
	return err;
}

static int run_detach(const struct command *command, int argc, char **argv)
{
	bool is_forced = false;
	const struct option_group groups[] = {{detach_options, &is_forced}, {0}};
	const char *path = command_parse(command, argc, argv, groups, 1, 1).values[0];
	struct error error;
	int err = is_forced ? force_in_time(path, &error) : detach(path, false, &error);

	return err < 0 ? command_failed(&error) : EXIT_OK;
}

const struct command detach_command = {
	.name = "detach",
	.operands = "DEV|NAME",
	.summary = "Flush and remove an attached device, and end its client",
	.examples = "rdma-nbd-client detach /dev/nbd0\n"
		    "rdma-nbd-client detach vm --force\n",
	.run = run_detach,
};
