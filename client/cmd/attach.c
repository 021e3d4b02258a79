/* `attach`: the session as a block device of this host. */
#include <string.h>
#include <sys/mman.h>

#include "client/admin/admin.h"
#include "client/cmd/commands.h"
#include "client/config.h"
#include "client/device/attachment.h"
#include "client/device/choice.h"
#include "client/device/drivers.h"
#include "client/environment.h"
#include "common/base/log.h"
#include "common/cli/log_output.h"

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
	{"frontend", "nbd|ublk|auto", "the kernel driver (default: auto, ublk from Linux 6.16)",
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

static const struct block_driver *automatic_driver(const struct attach_settings *settings)
{
	struct device named;

	/* A device that has our name keeps its driver, so that a new client can take it back. */
	if (settings->name != NULL && device_of_name(settings->name, &named))
		return named.driver;
	if (settings->frontend == FRONTEND_UNSAID && settings->connection_count > 0)
		return &nbd_driver;
	return block_driver_choose();
}

static int choose_device(struct attachment *attachment, const struct attach_settings *settings,
			 struct error *error)
{
	const struct block_driver *driver =
		settings->frontend == FRONTEND_UBLK ? &ublk_driver : &nbd_driver;
	bool is_named = settings->frontend == FRONTEND_NBD || settings->frontend == FRONTEND_UBLK;
	struct device *device = &attachment->kdev.device;

	attachment->has_index = settings->device != NULL;
	if (!attachment->has_index) {
		device->driver = is_named ? driver : automatic_driver(settings);
		return 0;
	}

	int err = device_parse(settings->device, device, error);

	if (err == 0 && is_named && device->driver != driver)
		return error_set(error, -EINVAL,
				 "%s belongs to the other front end; drop --frontend",
				 settings->device);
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

static void inherit(struct attachment *attachment, struct attach_settings *own)
{
	static struct handover handover;
	struct kernel_device *kdev = &attachment->kdev;

	attachment->is_restarted = process_inherit(&handover);
	attachment->lockfile_fd = handover.lockfile_fd;
	if (!attachment->is_restarted)
		return;
	own->device = handover.subject;
	kdev->socket_count = (unsigned)min_u64(handover.socket_count, VOLUME_QUEUES_MAX);
	memcpy(kdev->socket_fds, handover.socket_fds, sizeof(kdev->socket_fds));
	if (attachment->is_background)
		log_use_syslog();
}

static int prepare_process(struct attachment *attachment, struct config_files *files,
			   struct error *error)
{
	struct client_settings *settings = &attachment->client.settings;
	int err = block_driver_prepare(attachment->kdev.device.driver, error);

	if (err == 0 && attachment->is_background && !attachment->is_restarted) {
		environment_check_control_group("rdma-nbd-disk@.service");
		err = process_fork(&attachment->process, error);
	}
	if (err < 0)
		return err;
	/* A --run command starts where its user is. */
	if (settings->service.run == NULL)
		environment_leave_directory(settings, NULL, &attachment->process, files);
	environment_hold_mount_namespace();
	attachment->client.needs_shield = true;
	/* Under memory pressure, getting a page back could wait for write-back through us. */
	if (host_pinnable_bytes() != UINT64_MAX ||
	    mlockall(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT) < 0)
		log_warning("cannot lock the client in memory, so a shortage of memory may stall "
			    "the device; give it CAP_IPC_LOCK");
	return 0;
}

static int run_attach(const struct command *command, int argc, char **argv)
{
	static struct attachment attachment;
	static struct client_config config;
	struct attach_settings own = {.frontend = FRONTEND_UNSAID};
	struct client_settings *settings = &attachment.client.settings;
	const struct option_group groups[] = {{client_config_options, &config},
					      {attach_options, &own},
					      {sector_size_options, &settings->sector_bytes},
					      CLIENT_OPTION_GROUPS(settings),
					      {0}};
	struct error error;

	client_settings_init(settings);
	config_files_init(&config.files);
	if (client_config_expand(&config.files, groups + 1, &argc, &argv, &error) < 0)
		return command_failed(&error);
	process_init(&attachment.process, argc, argv);

	struct operands targets = command_parse(command, argc, argv, groups, 1, WIRE_PATHS_MAX);

	/* To choose a driver would load its module. */
	if (config.only_checks && own.device == NULL)
		own.frontend = FRONTEND_NBD;
	attachment.name = own.name;
	attachment.is_background = !own.is_foreground && settings->service.run == NULL;
	inherit(&attachment, &own);
	if (client_settings_finish(settings, targets, &error) < 0 ||
	    choose_device(&attachment, &own, &error) < 0)
		return command_misused(command, &error);
	if (config.only_checks)
		return client_config_check(&config, settings);
	choose_queues(&attachment, &own);
	if (prepare_process(&attachment, &config.files, &error) < 0)
		return command_failed(&error);
	attachment.client.handlers = client_handlers;
	return attachment_run(&attachment);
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
