#include "client/lib/path.h"

#include <string.h>

#include "common/base/log.h"
#include "common/base/random.h"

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

void path_start(struct path *path, const struct destination *destination, const char *export_name,
		const struct client_conn_setup *conn_setup)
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

void path_remove(struct path *path)
{
	path->is_removed = true;
	path_stop(path);
}

void path_set_heartbeat(struct path *path, struct heartbeat heartbeat)
{
	path->heartbeat = heartbeat;
	if (path->conn != NULL)
		client_conn_set_heartbeat(path->conn, heartbeat);
}

bool path_is_up(const struct path *path)
{
	return path->state == PATH_UP;
}

bool path_is_stopped(const struct path *path)
{
	return path->state == PATH_STOPPED;
}

bool path_is_removed(const struct path *path)
{
	return path->is_removed;
}

bool path_leads_to(const struct path *path, const struct target *target)
{
	const struct address *address = &path->destination.address;

	return address->kind == target->address.kind && address->port == target->address.port &&
	       strcasecmp(address->host, target->address.host) == 0 &&
	       (target->export_name[0] == '\0' || path->export_name[0] == '\0' ||
		strcmp(path->export_name, target->export_name) == 0);
}

struct client_conn *path_conn(const struct path *path)
{
	return path->conn;
}

const struct error *path_last_failure(const struct path *path)
{
	return path->has_failed ? &path->last_error : NULL;
}

void path_forget_failure(struct path *path)
{
	path->has_failed = false;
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

struct client_conn *path_note_closed(struct path *path)
{
	struct client_conn *closed = path->conn;

	path->conn = NULL;
	enter(path, path->state == PATH_STOPPING ? PATH_STOPPED : PATH_BACKING_OFF);
	return closed;
}
