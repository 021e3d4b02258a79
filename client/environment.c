#include "client/environment.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/cli/config/apply.h"

#define RUNTIME_VARIABLE "RDMA_NBD_RUNTIME_DIR"
#define SOCKET_PATH_BYTES sizeof(((struct sockaddr_un *)NULL)->sun_path)
#define SOCKET_NAME_BYTES sizeof("/client-4194304-99.sock")

/* On failure the path stays as it is. `size` limits the new path, with its terminator. */
static int make_absolute(const char **path, size_t size, struct config_files *texts,
			 struct error *error)
{
	const char *absolute;

	if (*path == NULL || **path == '\0' || **path == '/')
		return 0;

	int err = config_absolute_path(texts, *path, &absolute, error);

	if (err == 0 && strlen(absolute) >= size)
		err = error_set(error, -ENAMETOOLONG,
				"the whole path of %s is too long; give a short, absolute one",
				*path);
	if (err == 0)
		*path = absolute;
	return err;
}

static int make_options_absolute(struct client_settings *settings, const char **socket,
				 struct process *process, struct config_files *texts,
				 struct error *error)
{
	const struct {
		const char *name;
		const char **path;
		size_t size;
	} options[] = {
		{"key", &settings->route.security.key, PATH_MAX},
		{"pidfile", &settings->service.pidfile, PATH_MAX},
		{"state-dir", &settings->service.state_dir, PATH_MAX},
		{"control", &settings->service.control, SOCKET_PATH_BYTES},
		{"socket", socket, SOCKET_PATH_BYTES},
	};
	int err = 0;

	for (size_t i = 0; i < ARRAY_LENGTH(options) && err == 0; i++) {
		if (options[i].path == NULL)
			continue;

		const char *given = *options[i].path;

		err = make_absolute(options[i].path, options[i].size, texts, error);
		if (*options[i].path != given)
			process_set_option(process, options[i].name, *options[i].path);
	}
	return err;
}

void environment_leave_directory(struct client_settings *settings, const char **socket,
				 struct process *process, struct config_files *texts)
{
	const char *runtime = getenv(RUNTIME_VARIABLE);
	struct error error;
	int err = make_options_absolute(settings, socket, process, texts, &error);

	if (err == 0)
		err = make_absolute(&runtime, SOCKET_PATH_BYTES - SOCKET_NAME_BYTES, texts, &error);
	if (err == 0 && runtime != NULL)
		setenv(RUNTIME_VARIABLE, runtime, 1);
	if (err == 0 && chdir("/") < 0)
		err = error_set(&error, -errno, "cannot change to /: %s; check its permissions",
				strerror(errno));
	if (err < 0)
		log_warning("the client keeps its working directory busy: %s", error.text);
}

/* The innermost of systemd's units in a line of /proc/self/cgroup, or NULL. Cuts up the line. */
static const char *unit_of(char *line)
{
	const char *unit = NULL;

	if (fnmatch("0::*", line, 0) != 0 && fnmatch("*:name=systemd:*", line, 0) != 0)
		return NULL;
	for (const char *part; (part = strsep(&line, "/")) != NULL;)
		if (fnmatch("*.service", part, 0) == 0 || fnmatch("*.scope", part, 0) == 0)
			unit = part;
	return unit;
}

/* Only warns: leaving the group would escape its limits, and break a unit that owns the client. */
void environment_check_control_group(const char *unit)
{
	char text[4096] = "", *rest = text;

	host_read_text("/proc/self/cgroup", text, sizeof(text));
	for (char *line; (line = strsep(&rest, "\n")) != NULL;) {
		const char *job = unit_of(line);

		if (job == NULL || fnmatch("*.service", job, 0) != 0)
			continue;
		log_warning("the client runs as part of %s, so systemd may kill it when that ends; "
			    "use %s, or put 'systemd-run --scope' before this command",
			    job, unit);
		return;
	}
}

/*
 * The last process of a mount namespace unmounts its file systems as it exits, before the kernel
 * releases its files. With our own device mounted there, the unmount would wait for I/O that ublk
 * still thinks we will serve, and nothing could end that. A descriptor of the namespace puts the
 * unmount after the release of the other files. It stays open for good.
 */
void environment_hold_mount_namespace(void)
{
	if (open("/proc/self/ns/mnt", O_RDONLY | O_CLOEXEC) < 0)
		log_warning("cannot open /proc/self/ns/mnt (%s), so killing the client in a "
			    "container may hang its device until a reboot; mount /proc",
			    strerror(errno));
}
