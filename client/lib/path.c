#include "client/lib/path.h"

#include <string.h>

#include "client/lib/session.h"
#include "common/base/log.h"
#include "common/base/random.h"

#define BACKOFF_FIRST (50 * MILLISECOND)
#define BACKOFF_MAX (500 * MILLISECOND)
#define RECONNECT_STEP_TIMEOUT SECOND
/* A path that fails sooner than this keeps backing off. */
#define STEADY_TIME (2 * SECOND)

enum {
	PATIENT_TRY_EVERY = 16
};

bool path_is_up(const struct path *path)
{
	return path->connection != NULL && path->connection->state == CONNECTION_UP;
}

struct address_text path_name(const struct path *path)
{
	return address_text(&path->remote->settings.destinations[path->index].address);
}

static uint64_t short_timeout(const struct path *path)
{
	return min_u64(max_u64(RECONNECT_STEP_TIMEOUT, 3 * path->connect_time),
		       CONNECT_TIMEOUT_DEFAULT);
}

/* A try that began in an outage includes the end of that, so only a long try raises the figure. */
void path_note_connect_time(struct path *path, uint64_t time)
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
	if (!path->has_been_up || path->failure_count % PATIENT_TRY_EVERY == PATIENT_TRY_EVERY - 1)
		return CONNECT_TIMEOUT_DEFAULT;
	return short_timeout(path);
}

static void dial(struct timer *timer)
{
	struct path *path = container_of(timer, struct path, retry);

	path->dialled = loop_now(path->remote->world.home);
	path->connection = connection_start(path, connect_timeout(path));
}

void path_start(struct path *path, struct remote *remote, unsigned index)
{
	path->remote = remote;
	path->index = index;
	path->since = loop_now(remote->world.home);
	path->retry.expired = dial;
	timer_start(&path->retry, remote->world.home, 0);
}

void path_stop(struct path *path)
{
	timer_stop(&path->retry);
	if (path->connection != NULL)
		connection_close(path->connection);
}

void path_came_up(struct path *path)
{
	struct remote *remote = path->remote;
	const char *notice = path->connection->opened.notice;

	if (remote->state == REMOTE_LIVE)
		log_limited(LOG_LEVEL_INFO, "path %s is up", path_name(path).text);
	if (notice[0] != '\0' && strcmp(notice, path->notice.text) != 0)
		log_warning("%s: %s", path_name(path).text, notice);
	text_copy(path->notice.text, sizeof(path->notice.text), notice);
	path->has_been_up = true;
	path->since = loop_now(remote->world.home);
	remote_review(remote);
}

void path_log_start(const struct path *path)
{
	const struct remote *remote = path->remote;
	bool is_told = remote->state == REMOTE_FAILED &&
		       strcmp(path->last_error.text, remote->last_error.text) == 0;

	if (path->last_code != 0 && !path_is_up(path) && !is_told)
		log_warning("path down: %s", path->last_error.text);
}

static void log_failure(const struct path *path, bool was_up, const struct error *error)
{
	const struct remote *remote = path->remote;
	bool is_news = strcmp(error->text, path->last_error.text) != 0;

	if (remote->state == REMOTE_STARTING) {
		if (is_news && timer_is_running(&remote->give_up) && path->last_code != -EACCES)
			log_limited(LOG_LEVEL_INFO, "waiting for %s", error->text);
	} else if (remote_paths_up(remote) > 0) {
		if (was_up || is_news)
			log_limited(path->last_code == -ESHUTDOWN ? LOG_LEVEL_INFO
								  : LOG_LEVEL_WARNING,
				    "path down: %s", error->text);
	} else if (!was_up && is_news) {
		log_limited(LOG_LEVEL_INFO, "still reconnecting: %s", error->text);
	}
}

void path_failed(struct path *path, bool was_up, int code, const struct error *cause)
{
	struct remote *remote = path->remote;
	uint64_t now = loop_now(remote->world.home);
	struct error error;

	if (!remote_may_connect(remote))
		return;
	/* It may quote the server, and is kept for more than the log. */
	text_escape(error.text, sizeof(error.text), cause->text);
	error_prefix(&error, code, "%s", path_name(path).text);
	path->failure_count =
		was_up && now - path->since >= STEADY_TIME ? 0 : path->failure_count + 1;
	path->since = was_up ? now : path->since;
	path->last_code = code;
	survey_note_failure(path);
	/* A target that has never worked may be a mistake, and one that works has the last word. */
	if (code == -ESTALE && (was_up || (path->has_been_up && remote_paths_up(remote) == 0)))
		remote_fail(remote, code, &error);
	else
		log_failure(path, was_up, &error);
	path->last_error = error;
	remote_note_failure(remote, code, &error);
}

static uint64_t backoff(const struct path *path)
{
	if (path->failure_count == 0)
		return 0;

	uint64_t most = min_u64(BACKOFF_FIRST << min_u64(path->failure_count - 1, 8), BACKOFF_MAX);

	return most / 2 + random_u64() % (most / 2);
}

void path_closed(struct path *path)
{
	struct remote *remote = path->remote;
	uint64_t now = loop_now(remote->world.home);
	uint64_t next = path->dialled + backoff(path);

	path->connection = NULL;
	if (remote_may_connect(remote))
		timer_start(&path->retry, remote->world.home, next - min_u64(next, now));
	remote_review(remote);
}
