/* `attach`: the session as a block device of this host. */
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/cmd/commands.h"
#include "client/daemon/config.h"
#include "client/device/attachment.h"
#include "client/device/names.h"
#include "common/base/log.h"

enum frontend_choice {
	FRONTEND_NBD,
	FRONTEND_UBLK,
	FRONTEND_AUTO,
	FRONTEND_UNSAID,
};

struct attach_settings {
	enum frontend_choice frontend;
	const char *device;
	const char *name;
	unsigned connection_count; /* 0 if not given */
	bool is_foreground;
};

#define FIELD(field) .offset = offsetof(struct attach_settings, field)

static const struct option_spec attach_options[] = {
	{"frontend", "nbd|ublk|auto",
	 "the kernel driver (default: ublk from Linux 6.16; nbd before, or with --connections)",
	 option_choice, FIELD(frontend)},
	{"device", "DEV", "this device, which is taken back if its client has died", option_text,
	 FIELD(device)},
	{"name", "NAME", "for /dev/disk/by-id/rdma-nbd-NAME (default: the export's)", option_text,
	 FIELD(name)},
	{"connections", "N", "for NBD: sockets, each with a queue (default: 1)", option_number,
	 FIELD(connection_count), 1, VOLUME_QUEUES_MAX},
	{"foreground", NULL, "do not return, and log to stderr", option_switch,
	 FIELD(is_foreground)},
	{0},
};

/* Leaves the driver NULL if the choice is ours. */
static int parse_device(struct attachment *attachment, const struct attach_settings *own,
			struct error *error)
{
	const struct client *client = &attachment->client;
	const char *path = client->is_successor ? client->handover.subject : own->device;
	const struct block_driver *named = own->frontend == FRONTEND_UBLK  ? &ublk_driver
					   : own->frontend == FRONTEND_NBD ? &nbd_driver
									   : NULL;
	struct device *device = &attachment->kdev.device;

	attachment->has_index = path != NULL;
	device->driver = named;
	if (path == NULL)
		return 0;

	int err = device_parse(path, device, error);

	if (err == 0 && named != NULL && device->driver != named && !client->is_successor)
		return error_set(error, -EINVAL,
				 "%s belongs to the other front end; drop --frontend", path);
	return err;
}

/* The kernel makes at most one queue for each CPU, and a later client counts its queues. */
static unsigned clamp_connections(unsigned given)
{
	unsigned cpu_count = host_cpu_count();

	if (given <= cpu_count)
		return given > 0 ? given : 1;
	log_warning("--connections %u is more than one for each CPU; using %u", given, cpu_count);
	return cpu_count;
}

static void choose_queues(struct attachment *attachment, const struct attach_settings *own)
{
	struct client_settings *settings = &attachment->client.settings;

	if (attachment->kdev.device.driver != &nbd_driver) {
		if (own->connection_count > 0 && own->frontend != FRONTEND_AUTO)
			log_warning("a ublk device has no connections; give --queues instead");
		return;
	}

	unsigned count = clamp_connections(own->connection_count);

	if (settings->queue_count > count)
		log_warning("an NBD device has at most one queue for each connection; give "
			    "--connections %u, or --frontend ublk",
			    settings->queue_count);
	if (settings->queue_count == 0 || settings->queue_count > count)
		settings->queue_count = count;
	attachment->kdev.connection_count = count;
}

static int prepare_device(struct attachment *attachment, const struct attach_settings *own,
			  struct error *error)
{
	struct device *device = &attachment->kdev.device;
	bool wants_nbd = own->frontend == FRONTEND_UNSAID && own->connection_count > 0;
	int err = attachment->client.is_successor || geteuid() != 0
			  ? 0
			  : attachment_find_orphan(attachment, error);

	if (err < 0)
		return err;
	if (device->driver == NULL)
		device->driver = wants_nbd ? &nbd_driver : block_driver_choose();
	choose_queues(attachment, own);
	attachment->client.pool_bytes = device->driver->pool_bytes(
		client_settings_queue_count(&attachment->client.settings),
		attachment->client.settings.queue_depth);
	return block_driver_prepare(device->driver, error);
}

/*
 * The last process of a mount namespace unmounts its file systems as it exits, before the kernel
 * releases its files. With our own device mounted there, the unmount would wait for I/O that ublk
 * still thinks we will serve, and nothing could end that. A descriptor of the namespace puts the
 * unmount after the release of the other files. It stays open for good.
 */
static void hold_mount_namespace(void)
{
	if (open("/proc/self/ns/mnt", O_RDONLY | O_CLOEXEC) < 0)
		log_warning("cannot open /proc/self/ns/mnt (%s), so killing the client in a "
			    "container may hang its device until a reboot; mount /proc",
			    strerror(errno));
}

static void prepare_process(struct client *client)
{
	int err = process_protect_from_oom(&client->process);

	if (err < 0)
		log_warning(
			"cannot protect the client from the OOM killer and from reclaim (%s), "
			"so a shortage of memory may stall the device; give it CAP_SYS_RESOURCE",
			strerror(-err));
	/* A --run command starts where its user is. */
	if (client->settings.service.run == NULL)
		process_leave_directory(&client->settings, NULL, NULL);
	hold_mount_namespace();
	/* Under memory pressure, getting a page back could wait for write-back through us. */
	if (host_pinnable_bytes() != UINT64_MAX ||
	    mlockall(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT) < 0)
		log_warning("cannot lock the client in memory, so a shortage of memory may stall "
			    "the device; give it CAP_IPC_LOCK");
}

static int run_attach(const struct command *command, int argc, char **argv)
{
	static struct attachment attachment = {.client.front_end = &attachment_front_end};
	struct attach_settings own = {.frontend = FRONTEND_UNSAID};
	struct client *client = &attachment.client;
	struct client_settings *settings = &client->settings;
	const struct option_group groups[] = {{client_config_options, settings},
					      {attach_options, &own},
					      {sector_size_options, settings},
					      CLIENT_OPTION_GROUPS(settings),
					      {0}};
	int status = client_parse(client, command, argc, argv, groups);
	struct error error;

	if (status != EXIT_OK)
		return status;
	attachment.name = own.name;
	if (parse_device(&attachment, &own, &error) < 0)
		return command_misused(command, &error);
	if (settings->only_checks)
		return client_check(settings);

	bool is_background = !own.is_foreground && settings->service.run == NULL;

	if ((is_background && process_fork(&client->process, client->is_successor, &error) < 0) ||
	    prepare_device(&attachment, &own, &error) < 0)
		return command_failed(&error);
	prepare_process(client);
	return client_run(client);
}

const struct command attach_command = {
	.name = "attach",
	.operands = "TARGET...",
	.summary = "Make an export a block device, and print its path",
	.examples = "rdma-nbd-client attach storage1/vm\n"
		    "rdma-nbd-client attach storage1/vm --name scratch\n"
		    "rdma-nbd-client attach storage1/vm --device /dev/nbd0\n"
		    "rdma-nbd-client attach --config /etc/rdma-nbd/disks/vm.conf\n",
	.run = run_attach,
};
