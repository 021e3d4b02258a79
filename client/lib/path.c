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
	return path->conn != NULL && path->conn->state == CLIENT_CONN_UP;
}

struct address_text path_name(const struct path *path)
{
	return address_text(&path->session->settings.destinations[path->index].address);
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

	path->dialled = loop_now(path->session->world.main_loop);
	path->conn = client_conn_start(path, connect_timeout(path));
}

void path_start(struct path *path, struct client_session *session, unsigned index)
{
	path->session = session;
	path->index = index;
	path->since = loop_now(session->world.main_loop);
	path->retry.expired = dial;
	timer_start(&path->retry, session->world.main_loop, 0);
}

void path_stop(struct path *path)
{
	timer_stop(&path->retry);
	if (path->conn != NULL)
		client_conn_close(path->conn);
}

void path_came_up(struct path *path)
{
	struct client_session *session = path->session;
	const char *notice = path->conn->opened.notice;

	if (session->state == CLIENT_SESSION_LIVE)
		log_limited(LOG_LEVEL_INFO, "path %s is up", path_name(path).text);
	if (notice[0] != '\0' && strcmp(notice, path->notice.text) != 0)
		log_warning("%s: %s", path_name(path).text, notice);
	text_copy(path->notice.text, sizeof(path->notice.text), notice);
	path->has_been_up = true;
	path->since = loop_now(session->world.main_loop);
	client_session_review(session);
}

void path_log_start(const struct path *path)
{
	const struct client_session *session = path->session;
	bool is_told = session->state == CLIENT_SESSION_FAILED &&
		       strcmp(path->last_error.text, session->last_error.text) == 0;

	if (path->last_code != 0 && !path_is_up(path) && !is_told)
		log_warning("path down: %s", path->last_error.text);
}

static void log_failure(const struct path *path, bool was_up, const struct error *error)
{
	const struct client_session *session = path->session;
	bool is_news = strcmp(error->text, path->last_error.text) != 0;

	if (session->state == CLIENT_SESSION_STARTING) {
		if (is_news && timer_is_running(&session->give_up) && path->last_code != -EACCES)
			log_limited(LOG_LEVEL_INFO, "waiting for %s", error->text);
	} else if (client_session_paths_up(session) > 0) {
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
	struct client_session *session = path->session;
	uint64_t now = loop_now(session->world.main_loop);
	struct error error;

	if (!client_session_may_connect(session))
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
	if (code == -ESTALE &&
	    (was_up || (path->has_been_up && client_session_paths_up(session) == 0)))
		client_session_fail(session, code, &error);
	else
		log_failure(path, was_up, &error);
	path->last_error = error;
	client_session_note_failure(session, code, &error);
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
	struct client_session *session = path->session;
	uint64_t now = loop_now(session->world.main_loop);
	uint64_t next = path->dialled + backoff(path);

	path->conn = NULL;
	if (client_session_may_connect(session))
		timer_start(&path->retry, session->world.main_loop, next - min_u64(next, now));
	client_session_review(session);
}
