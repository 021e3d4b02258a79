#include "client/client.h"

#include <libgen.h>
#include <string.h>
#include <unistd.h>

#include "client/admin/admin.h"
#include "common/base/log.h"
#include "common/base/quantity.h"

/* How long a stop waits for a server that is away. */
#define STOP_PATIENCE (10 * SECOND)

static void on_remote_stopped(struct task *task)
{
	loop_stop(container_of(task, struct client, remote_stopped)->service.home);
}

static void on_front_end_stopped(struct task *task)
{
	struct client *client = container_of(task, struct client, front_end_stopped);

	client->is_serving = false;
	remote_stop(client->remote, client->keeps_lease, &client->remote_stopped);
}

static void limit_patience(struct client *client)
{
	struct remote *remote = client->remote;
	uint64_t now = loop_now(client->service.home);
	uint64_t limit =
		STOP_PATIENCE + (remote->state == REMOTE_RECONNECTING ? now - remote->since : 0);

	if (!client->keeps_lease && limit < remote->settings.reconnect_timeout)
		remote_set_reconnect_timeout(remote, limit);
}

void client_stop(struct client *client)
{
	if (client->is_stopping)
		return;
	client->is_stopping = true;
	timer_stop(&client->held_stop_timer);
	limit_patience(client);
	if (client->is_serving)
		client->front_end->stop(client, &client->front_end_stopped);
	else
		on_front_end_stopped(&client->front_end_stopped);
}

static void abandon(struct client *client, const char *cause)
{
	struct error error;

	client->is_abandoned = true;
	remote_fail(client->remote, error_set(&error, -EINTR, "%s; check the file system", cause),
		    &error);
	client_stop(client);
}

static void on_held_stop_timer(struct timer *timer)
{
	struct client *client = container_of(timer, struct client, held_stop_timer);

	if (client->remote->state == REMOTE_STARTING)
		abandon(client, "told to stop while the server is away, so writes may be lost");
}

static void on_stop_asked(struct service *service)
{
	struct client *client = container_of(service, struct client, service);

	if (service->stop_count > 1)
		abandon(client, "told again to stop before all was flushed");
	else if (client->holds_stop && !client->is_stopping)
		timer_start(&client->held_stop_timer, service->home, STOP_PATIENCE);
	else
		client_stop(client);
}

void client_own_lease(struct client *client)
{
	client->keeps_lease = false;
	if (client->is_stopping)
		limit_patience(client);
}

void client_release_stop(struct client *client)
{
	client->holds_stop = false;
	if (client->service.stop_count > 0)
		client_stop(client);
}

static void give_up(struct client *client, const struct error *error)
{
	service_fail(&client->service, error);
	client_stop(client);
}

void client_ready(struct client *client, const char *variable, const char *value)
{
	bool starts_command = client->settings.service.run != NULL;
	struct error error;

	if (client->is_stopping)
		return;
	if (starts_command)
		shield_lower(&client->shield);

	int err = service_ready(&client->service, variable, value, &error);

	if (starts_command)
		shield_raise(&client->shield);
	if (err < 0)
		give_up(client, &error);
}

static void log_session(const struct remote *remote)
{
	const struct volume *volume = &remote->volume;

	for (unsigned i = 0; i < remote->settings.path_count; i++) {
		const struct path *path = &remote->paths[i];

		if (!path_is_up(path))
			continue;
		log_info("%s: %s, %s, from %s, %s%s, %u queue%s", volume->name,
			 size_text(volume->size).text,
			 volume->is_read_only ? "read-only" : "read-write", path_name(path).text,
			 connection_data_path(path->connection),
			 connection_is_encrypted(path->connection) ? ", encrypted" : "",
			 volume->queue_count, volume->queue_count == 1 ? "" : "s");
	}
}

static void show_state(const struct remote *remote)
{
	struct error text = {"connected"};

	if (remote->state != REMOTE_LIVE)
		text_format(text.text, sizeof(text.text), "%s: %s",
			    remote->state == REMOTE_FAILED ? "failed" : "reconnecting",
			    remote->last_error.text);
	service_show_status(text.text);
}

/* `attach HOST EXPORT` is two targets, of which the second leads nowhere. */
static void warn_of_export_as_host(const struct client *client)
{
	const struct remote *remote = client->remote;
	const struct target *targets = client->settings.targets;

	for (unsigned i = 1; i < client->settings.target_count; i++)
		if (!path_is_up(&remote->paths[i]) && targets[i].export_name[0] == '\0' &&
		    strcmp(targets[i].address.host, remote->volume.name) == 0)
			log_warning("'%s' is taken for a second address of the server; if it means "
				    "the export, write %s/%s as one word",
				    remote->volume.name, address_text(&targets[0].address).text,
				    remote->volume.name);
}

static void on_started(void *context, int result, const struct error *cause)
{
	struct client *client = context;
	struct error error = *cause;

	if (result == 0) {
		log_session(client->remote);
		show_state(client->remote);
		warn_of_export_as_host(client);
		client->is_serving = true;
		result = client->front_end->start(client, &error);
	}
	if (result < 0) {
		client->is_serving = false;
		give_up(client, &error);
	}
}

static void on_changed(void *context)
{
	struct client *client = context;

	show_state(client->remote);
	if (client->is_serving && client->front_end->changed != NULL)
		client->front_end->changed(client);
}

void client_set_reconnect_timeout(struct client *client, uint64_t timeout)
{
	client->settings.reconnect_timeout = timeout;
	remote_set_reconnect_timeout(client->remote, timeout);
	if (client->is_serving)
		on_changed(client);
}

int client_check_pidfile(const struct client_settings *settings, struct error *error)
{
	const char *path = settings->service.pidfile;
	char copy[PATH_MAX];

	if (path == NULL)
		return 0;
	text_copy(copy, sizeof(copy), path);
	if (eaccess(dirname(copy), W_OK | X_OK) == 0)
		return 0;
	return error_set(error, -errno,
			 "cannot write %s: %s; mend its directory, or choose another --pidfile",
			 path, strerror(errno));
}

static int start(struct client *client, struct error *error)
{
	static const struct service_events service_events = {.stop = on_stop_asked};
	static const struct remote_events remote_events = {on_started, on_changed};
	const struct front_end *front_end = client->front_end;
	struct remote_settings settings;
	int err = service_open(&client->service, &client->settings.service, &service_events, error);

	/* By the time that it is written, --takeover has ended another client's lease. */
	if (err == 0)
		err = client_check_pidfile(&client->settings, error);
	if (err == 0)
		err = service_listen(&client->service, "client", client_handlers, client, error);
	if (err == 0)
		err = security_load(&client->settings.route.security, false, &client->keyring,
				    error);
	if (err == 0)
		err = client_settings_plan(&client->settings, client->keyring,
					   front_end->pool_bytes, &settings, error);
	if (err == 0 && front_end->prepare != NULL)
		err = front_end->prepare(client, &settings, error);
	if (err == 0)
		err = workers_start(&client->workers, settings.queue_count,
				    spin_policy_of(client->settings.poll), error);
	if (err < 0)
		return err;

	struct remote_world world = {
		.home = client->service.home,
		.workers = client->workers.loops,
		.keeper = &client->service.state.keeper,
		.events = &remote_events,
		.context = client,
	};

	return remote_start(&settings, &world, &client->remote, error);
}

static void raise_shield(struct client *client)
{
	int err = shield_raise(&client->shield);

	if (err < 0 && client->needs_shield)
		log_warning(
			"cannot shield the client from the OOM killer and from reclaim (%s), so "
			"a shortage of memory may stall the device; give it CAP_SYS_RESOURCE",
			strerror(-err));
}

int client_run(struct client *client)
{
	struct service *service = &client->service;
	struct error error;

	client->front_end_stopped.run = on_front_end_stopped;
	client->remote_stopped.run = on_remote_stopped;
	client->held_stop_timer.expired = on_held_stop_timer;
	raise_shield(client);
	if (start(client, &error) < 0) {
		service_fail(service, &error);
	} else {
		loop_run(service->home);
		if (remote_destroy(client->remote, &error) < 0 && service->exit_status == EXIT_OK)
			service_fail(service, &error);
	}
	workers_stop(&client->workers);
	keyring_destroy(client->keyring);
	return service_close(service);
}
