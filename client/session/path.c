#include "client/session/path.h"

#include <stdlib.h>
#include <string.h>

#include "client/session/session.h"
#include "common/base/log.h"
#include "common/base/random.h"

/* One path. */

#define BACKOFF_FIRST (50 * MILLISECOND)
#define BACKOFF_MAX (500 * MILLISECOND)
#define SHORT_TIMEOUT_MIN SECOND
/* A path that fails sooner than this keeps backing off. */
#define STEADY_TIME (2 * SECOND)

enum {
	LONG_TRY_EVERY = 16
};

static const unsigned may_follow[] = {
	[PATH_STOPPED] = BIT(PATH_BACKING_OFF),
	[PATH_BACKING_OFF] = BIT(PATH_CONNECTING) | BIT(PATH_STOPPED),
	[PATH_CONNECTING] = BIT(PATH_UP) | BIT(PATH_CLOSING) | BIT(PATH_STOPPING),
	[PATH_UP] = BIT(PATH_CLOSING) | BIT(PATH_STOPPING),
	[PATH_CLOSING] = BIT(PATH_BACKING_OFF) | BIT(PATH_STOPPING),
	[PATH_STOPPING] = BIT(PATH_STOPPED),
};

static uint64_t now_of(const struct path *path)
{
	return loop_now(path->conn_setup.main_loop);
}

static uint64_t backoff(const struct path *path)
{
	if (path->failure_count == 0)
		return 0;

	uint64_t most = min_u64(BACKOFF_FIRST << min_u64(path->failure_count - 1, 8), BACKOFF_MAX);

	return most / 2 + random_u64() % (most / 2);
}

static void enter(struct path *path, enum path_state state)
{
	uint64_t now = now_of(path);

	assert(may_follow[path->state] & BIT(state));
	if (state == PATH_UP || path->state == PATH_UP || path->state == PATH_STOPPED)
		path->since = now;
	path->state = state;
	timer_stop(&path->retry);
	if (state == PATH_BACKING_OFF) {
		uint64_t next = path->dialled + backoff(path);

		timer_start(&path->retry, path->conn_setup.main_loop, next - min_u64(next, now));
	}
	if (state == PATH_CLOSING || state == PATH_STOPPING)
		client_conn_close(path->conn);
	if (state == PATH_STOPPED)
		keyring_destroy(path->destination.reloaded);
}

static uint64_t short_timeout(const struct path *path)
{
	return min_u64(max_u64(SHORT_TIMEOUT_MIN, 3 * path->connect_time), CONNECT_TIMEOUT_DEFAULT);
}

/*
 * A connect that began during an outage includes the rest of that outage. So the estimate rises
 * only for a connect that the short time-out would have ended.
 */
static void note_connect_time(struct path *path, uint64_t time)
{
	if (path->connect_time == 0 || time < path->connect_time || time > short_timeout(path))
		path->connect_time = time;
}

/*
 * A request sent to a host that is off is not sent again for seconds, so short tries find its
 * return soonest. A long one now and then lets a server that has become slow be reached at all.
 */
static uint64_t connect_timeout(const struct path *path)
{
	if (!path->has_been_up || path->failure_count % LONG_TRY_EVERY == LONG_TRY_EVERY - 1)
		return CONNECT_TIMEOUT_DEFAULT;
	return short_timeout(path);
}

static void dial(struct timer *timer)
{
	struct path *path = container_of(timer, struct path, retry);

	enter(path, PATH_CONNECTING);
	path->dialled = now_of(path);
	path->conn = client_conn_start(&path->conn_setup, connect_timeout(path));
	path->destination.reloads_key = true;
	client_conn_set_heartbeat(path->conn, path->heartbeat);
}

/* Fills in the destination and export name of `conn_setup`. */
static void path_start(struct path *path, const struct destination *destination,
		       const char *export_name, const struct client_conn_setup *conn_setup)
{
	assert(path->state == PATH_STOPPED);
	*path = (struct path){
		.destination = *destination,
		.conn_setup = *conn_setup,
		.heartbeat = HEARTBEAT_DEFAULT,
		.retry.expired = dial,
	};
	text_copy(path->export_name, sizeof(path->export_name), export_name);
	path->conn_setup.destination = &path->destination;
	path->conn_setup.export_name = path->export_name;
	enter(path, PATH_BACKING_OFF);
}

void path_hang_up(struct path *path)
{
	if (path->state == PATH_CONNECTING || path->state == PATH_UP)
		enter(path, PATH_CLOSING);
}

void path_stop(struct path *path)
{
	if (path->state != PATH_STOPPING && path->state != PATH_STOPPED)
		enter(path, path->conn != NULL ? PATH_STOPPING : PATH_STOPPED);
}

/* Stops it, and frees its place once it has stopped. */
static void path_remove(struct path *path)
{
	path->is_removed = true;
	path_stop(path);
}

/* For this connection and all later ones. */
static void path_set_heartbeat(struct path *path, struct heartbeat heartbeat)
{
	path->heartbeat = heartbeat;
	if (path->conn != NULL)
		client_conn_set_heartbeat(path->conn, heartbeat);
}

static bool path_is_up(const struct path *path)
{
	return path->state == PATH_UP;
}

static bool path_is_stopped(const struct path *path)
{
	return path->state == PATH_STOPPED;
}

/* A target that names no export matches any. */
static bool path_leads_to(const struct path *path, const struct target *target)
{
	const struct address *address = &path->destination.address;

	return address->kind == target->address.kind && address->port == target->address.port &&
	       strcasecmp(address->host, target->address.host) == 0 &&
	       (target->export_name[0] == '\0' || path->export_name[0] == '\0' ||
		strcmp(path->export_name, target->export_name) == 0);
}

/* Its latest failure, or NULL if there has been none since it was last forgotten. */
static const struct error *path_last_failure(const struct path *path)
{
	return path->has_failed ? &path->last_error : NULL;
}

struct path_status path_status(const struct path *path)
{
	return (struct path_status){
		.address = address_text(&path->destination.address),
		.export_name = path->export_name,
		.is_up = path_is_up(path),
		.since = path->since,
		.last_error = path->last_error.text,
		.conn = path_is_up(path) ? client_conn_info(path->conn)
					 : (struct client_conn_info){0},
	};
}

void path_note_found(struct path *path, const char *export_name)
{
	/* An unnamed target stays the same export when the server gains another. */
	text_copy(path->export_name, sizeof(path->export_name), export_name);
}

void path_note_up(struct path *path)
{
	const char *notice = client_conn_info(path->conn).notice;

	enter(path, PATH_UP);
	path->has_been_up = true;
	if (notice[0] != '\0' && strcmp(notice, path->notice.text) != 0)
		log_warning("%s: %s", address_text(&path->destination.address).text, notice);
	text_copy(path->notice.text, sizeof(path->notice.text), notice);
}

struct path_failure path_note_failure(struct path *path, int code, const struct error *cause)
{
	struct path_failure failure = {path_is_up(path), path->has_been_up, .error = *cause};
	bool was_steady = failure.was_up && now_of(path) - path->since >= STEADY_TIME;
	uint64_t connect_time = client_conn_connect_time(path->conn);

	/* It may quote the server, and is kept for more than the log. */
	text_escape(failure.error.text, sizeof(failure.error.text), cause->text);
	error_prefix(&failure.error, code, "%s", address_text(&path->destination.address).text);
	failure.is_news = strcmp(failure.error.text, path->last_error.text) != 0;
	if (connect_time > 0)
		note_connect_time(path, connect_time);
	path->failure_count = was_steady ? 0 : path->failure_count + 1;
	path->has_failed = true;
	path->last_error = failure.error;
	enter(path, PATH_CLOSING);
	return failure;
}

/* Fences. */

enum {
	/* A stalled disk can hold up one fence for each path. The server allows more than this. */
	FENCES_AT_ONCE = 2 * WIRE_PATHS_MAX
};

struct fence {
	struct list node;
	struct client_conn *closed;
	uint64_t asked_by[WIRE_PATHS_MAX]; /* the generation on each path that has asked */
};

void multipath_note_closed(struct multipath *multipath, unsigned index)
{
	struct path *path = &multipath->paths[index];
	struct client_conn *closed = path->conn;

	path->conn = NULL;
	enter(path, path->state == PATH_STOPPING ? PATH_STOPPED : PATH_BACKING_OFF);
	if (!client_conn_was_up(closed)) {
		client_conn_release(closed);
		return;
	}

	struct fence *fence = allocate(sizeof(*fence));

	fence->closed = closed;
	list_append(&multipath->fences, &fence->node);
}

/* For a connection that is up. Each asks once for each fence, and the first answer counts. */
static void ask_for_fences(struct multipath *multipath, unsigned path,
			   struct client_conn *requester)
{
	uint64_t generation = client_conn_generation(requester);
	unsigned count = 0;

	list_for_each(fence, &multipath->fences, struct fence, node) {
		if (++count > FENCES_AT_ONCE)
			break;
		if (fence->asked_by[path] != generation)
			client_conn_ask_for_fence(requester, client_conn_generation(fence->closed));
		fence->asked_by[path] = generation;
	}
}

static void release(struct fence *fence)
{
	client_conn_release(fence->closed);
	list_remove(&fence->node);
	free(fence);
}

void multipath_confirm_fence(struct multipath *multipath, uint64_t generation)
{
	list_for_each(fence, &multipath->fences, struct fence, node)
		if (client_conn_generation(fence->closed) == generation)
			release(fence);
}

void multipath_drop_fences(struct multipath *multipath)
{
	list_for_each(fence, &multipath->fences, struct fence, node)
		release(fence);
}

/* All the paths. */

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
	list_init(&multipath->fences);
	multipath->conn_setup = *conn_setup;
	multipath->origin = settings->destinations[0];
	for (unsigned i = 0; i < settings->path_count; i++)
		start_path(multipath, &settings->destinations[i], settings->export_names[i]);
}

static struct path *find_path(struct multipath *multipath, const struct target *target)
{
	for_each_path(path, multipath)
		if (!path->is_removed && path_leads_to(path, target))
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
		count += !path->is_removed;
	return count;
}

void multipath_status(const struct multipath *multipath, struct path_status *statuses)
{
	for_each_path(path, multipath)
		if (!path->is_removed)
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

		if (!path->is_removed && (failure == NULL || (passing & BIT(failure->class))))
			return false;
	}
	return true;
}

const struct path *multipath_find_opened(const struct multipath *multipath)
{
	for_each_path(path, multipath)
		if (path->conn != NULL && client_conn_was_opened(path->conn))
			return path;
	return NULL;
}

void multipath_maintain(struct multipath *multipath, uint64_t lease_time)
{
	bool has_standby = multipath_up_count(multipath) > 1;

	for_each_path(path, multipath) {
		struct heartbeat heartbeat =
			has_standby && path_is_up(path) ? MULTIPATH_HEARTBEAT : HEARTBEAT_DEFAULT;

		heartbeat.lease = lease_time;
		path_set_heartbeat(path, heartbeat);
		if (path_is_up(path))
			ask_for_fences(multipath, (unsigned)(path - multipath->paths), path->conn);
	}
}

int multipath_update_buffers(struct multipath *multipath, struct error *error)
{
	int result = 0;

	for_each_path(path, multipath) {
		struct client_conn *conn = path->conn;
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
			client_conn_announce_restart(path->conn);
}

bool multipath_is_restart_announced(const struct multipath *multipath)
{
	for_each_path(path, multipath)
		if (path_is_up(path) && !client_conn_awaits_pong(path->conn))
			return true;
	return multipath_up_count(multipath) == 0;
}

void multipath_free_lease(struct multipath *multipath)
{
	bool has_asked = false;

	for_each_path(path, multipath)
		if (path_is_up(path))
			client_conn_report_usage(path->conn);
	for_each_path(path, multipath) {
		if (!path_is_up(path)) {
			path_stop(path);
		} else if (!has_asked) {
			client_conn_free_lease(path->conn);
			has_asked = true;
		}
	}
}

void multipath_stop(struct multipath *multipath)
{
	for_each_path(path, multipath)
		path_stop(path);
}
