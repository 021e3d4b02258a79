#include "client/lib/multipath.h"

#include <string.h>

#include "common/base/log.h"

/* With another path to go to, a silent one is given up sooner. */
#define MULTIPATH_HEARTBEAT ((struct heartbeat){400 * MILLISECOND, 1200 * MILLISECOND, 0})

#define for_each_path(path, multipath)                                                             \
	for (typeof((multipath)->paths[0]) *(path) = (multipath)->paths;                           \
	     (path) < (multipath)->paths + (multipath)->count; (path)++)

static bool start_path(struct multipath *multipath, const struct destination *destination,
		       const char *export_name)
{
	struct client_conn_setup setup = multipath->conn_setup;

	for (setup.path = 0; setup.path < WIRE_PATHS_MAX; setup.path++) {
		if (path_is_stopped(&multipath->paths[setup.path])) {
			path_start(&multipath->paths[setup.path], destination, export_name, &setup);
			multipath->count += setup.path == multipath->count;
			return true;
		}
	}
	return false;
}

void multipath_start(struct multipath *multipath, const struct client_session_settings *settings,
		     const struct client_conn_setup *conn_setup)
{
	multipath->conn_setup = *conn_setup;
	multipath->origin = settings->destinations[0];
	for (unsigned i = 0; i < settings->path_count; i++)
		start_path(multipath, &settings->destinations[i], settings->export_names[i]);
}

static struct path *find_path(struct multipath *multipath, const struct target *target)
{
	for_each_path(path, multipath)
		if (!path_is_removed(path) && path_leads_to(path, target))
			return path;
	return NULL;
}

int multipath_add(struct multipath *multipath, const struct target *target,
		  const struct transport *transport, struct error *error)
{
	struct destination destination = multipath->origin;

	destination.address = target->address;
	destination.transport = transport;
	destination.reloads_key = true;
	if (find_path(multipath, target) != NULL ||
	    start_path(multipath, &destination, target->export_name))
		return 0;
	return error_set(error, -E2BIG, "a client has at most %d targets; remove one first",
			 WIRE_PATHS_MAX);
}

int multipath_remove(struct multipath *multipath, const struct target *target, struct error *error)
{
	struct path *path = find_path(multipath, target);

	if (path == NULL)
		return error_set(error, -ENOENT,
				 "the client has no such target; give one as 'status' shows it");
	if (multipath_target_count(multipath) == 1)
		return error_set(error, -EINVAL,
				 "%s is the client's only target; add another first",
				 address_text(&target->address).text);
	path_remove(path);
	return 0;
}

unsigned multipath_target_count(const struct multipath *multipath)
{
	unsigned count = 0;

	for_each_path(path, multipath)
		count += !path_is_removed(path);
	return count;
}

void multipath_status(const struct multipath *multipath, struct path_status *statuses)
{
	for_each_path(path, multipath)
		if (!path_is_removed(path))
			*statuses++ = path_status(path);
}

unsigned multipath_up_count(const struct multipath *multipath)
{
	unsigned count = 0;

	for_each_path(path, multipath)
		count += path_is_up(path);
	return count;
}

bool multipath_is_stopped(const struct multipath *multipath)
{
	for_each_path(path, multipath)
		if (!path_is_stopped(path))
			return false;
	return true;
}

bool multipath_is_hopeless(const struct multipath *multipath, unsigned passing)
{
	for_each_path(path, multipath) {
		const struct error *failure = path_last_failure(path);

		if (!path_is_removed(path) &&
		    (failure == NULL || (passing & BIT(failure->verdict))))
			return false;
	}
	return true;
}

const struct path *multipath_find_opened(const struct multipath *multipath)
{
	for_each_path(path, multipath)
		if (path_conn(path) != NULL && client_conn_was_opened(path_conn(path)))
			return path;
	return NULL;
}

void multipath_maintain(struct multipath *multipath, struct fences *fences, uint64_t lease_time)
{
	bool has_standby = multipath_up_count(multipath) > 1;

	for_each_path(path, multipath) {
		struct heartbeat heartbeat =
			has_standby && path_is_up(path) ? MULTIPATH_HEARTBEAT : HEARTBEAT_DEFAULT;

		heartbeat.lease = lease_time;
		path_set_heartbeat(path, heartbeat);
		if (path_is_up(path))
			fences_ask(fences, (unsigned)(path - multipath->paths), path_conn(path));
	}
}

int multipath_update_buffers(struct multipath *multipath, struct error *error)
{
	int result = 0;

	for_each_path(path, multipath) {
		struct client_conn *conn = path_conn(path);
		int err = conn != NULL ? client_conn_update_buffers(conn, error) : 0;

		if (err < 0 && result != -EINPROGRESS)
			result = err;
	}
	return result;
}

void multipath_log_failures(const struct multipath *multipath, const struct error *reported)
{
	for_each_path(path, multipath) {
		const struct error *failure = path_last_failure(path);

		if (failure != NULL && !path_is_up(path) &&
		    (reported == NULL || strcmp(failure->text, reported->text) != 0))
			log_warning("path down: %s", failure->text);
	}
}

void multipath_announce_restart(struct multipath *multipath)
{
	for_each_path(path, multipath)
		if (path_is_up(path))
			client_conn_announce_restart(path_conn(path));
}

bool multipath_is_restart_announced(const struct multipath *multipath)
{
	for_each_path(path, multipath)
		if (path_is_up(path) && !client_conn_awaits_pong(path_conn(path)))
			return true;
	return multipath_up_count(multipath) == 0;
}

void multipath_free_lease(struct multipath *multipath)
{
	bool has_asked = false;

	for_each_path(path, multipath)
		if (path_is_up(path))
			client_conn_report_usage(path_conn(path));
	for_each_path(path, multipath) {
		if (!path_is_up(path)) {
			path_stop(path);
		} else if (!has_asked) {
			client_conn_free_lease(path_conn(path));
			has_asked = true;
		}
	}
}

void multipath_stop(struct multipath *multipath)
{
	for_each_path(path, multipath)
		path_stop(path);
}
