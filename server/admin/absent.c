#include "server/admin/absent.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "server/banner.h"
#include "server/open_export.h"

#define RETRY_INTERVAL SECOND
/* For a source that is there but broken, where a try may allocate memory or write warnings. */
#define SLOW_RETRY_INTERVAL (5 * SECOND)
#define RELOAD_CHECK_INTERVAL (50 * MILLISECOND)

struct retry {
	struct absent_export absent;
	struct daemon *daemon;
	struct timer timer;
	struct blocking_call call;
	bool is_trying; /* until the result has been dealt with */
	bool has_failed;
	int result;
	struct error error;
	struct export *opened;
	char texts[]; /* those of the settings */
};

static struct retry *retry_of(const struct absent_export *absent)
{
	return container_of(absent, struct retry, absent);
}

static bool is_dropped(const struct retry *retry)
{
	return !list_is_linked(&retry->absent.node);
}

bool absent_is_trying(const struct absent_export *absent)
{
	return retry_of(absent)->is_trying;
}

void absent_log(const struct absent_export *absent)
{
	log_error("%s: not served for now: %s", absent->settings.name, absent->reason.text);
}

static void on_retry_due(struct timer *timer)
{
	absent_try(&container_of(timer, struct retry, timer)->absent);
}

static void schedule_retry(struct retry *retry)
{
	int code = retry->absent.code;
	bool is_cheap = code == -ENOENT || code == -EBUSY || code == -EINPROGRESS;

	retry->timer.expired = on_retry_due;
	timer_start(&retry->timer, retry->daemon->service.main_loop,
		    is_cheap ? RETRY_INTERVAL : SLOW_RETRY_INTERVAL);
}

static void note_failure(struct retry *retry)
{
	struct absent_export *absent = &retry->absent;
	bool is_news = !retry->has_failed || absent->code != retry->result;

	retry->has_failed = true;
	absent->code = retry->result;
	absent->reason = retry->error;
	if (is_news && retry->daemon->is_ready)
		absent_log(absent);
	schedule_retry(retry);
}

static void on_retired(void *context, int result, const struct error *error)
{
	if (result < 0)
		log_error("%s", error->text);
}

static void start_export(struct retry *retry)
{
	struct daemon *daemon = retry->daemon;

	/* Retiring it leaves its state marked clean. */
	if (is_dropped(retry)) {
		export_retire(retry->opened, on_retired, NULL);
		return;
	}
	export_table_remove_absent(&daemon->server.exports, &retry->absent);
	export_start(retry->opened, &daemon->server.exports);
	if (daemon->is_ready)
		banner_log(daemon, retry->opened);
}

static void finish_try(struct timer *timer)
{
	struct retry *retry = container_of(timer, struct retry, timer);
	struct daemon *daemon = retry->daemon;

	/* A reload under way counts on this export being absent, and may bring other settings. */
	if (daemon->is_ready && !list_is_empty(&daemon->config_ops)) {
		timer_start(timer, daemon->service.main_loop, RELOAD_CHECK_INTERVAL);
		return;
	}
	retry->is_trying = false;
	if (retry->result == 0)
		start_export(retry);
	if (is_dropped(retry))
		free(retry);
	else
		note_failure(retry);
	server_env_release(&daemon->server.env);
	if (daemon->is_awaiting_open)
		loop_stop(daemon->service.main_loop);
}

static int try_work(struct blocking_call *call, struct error *error)
{
	struct retry *retry = container_of(call, struct retry, call);

	return daemon_open_export(retry->daemon, &retry->absent.settings, &retry->opened, error);
}

static void try_done(struct blocking_call *call, int result, const struct error *error)
{
	struct retry *retry = container_of(call, struct retry, call);

	retry->result = result;
	retry->error = *error;
	retry->timer.expired = finish_try;
	finish_try(&retry->timer);
}

void absent_try(struct absent_export *absent)
{
	struct retry *retry = retry_of(absent);

	if (retry->is_trying)
		return;
	retry->is_trying = true;
	timer_stop(&retry->timer);
	server_env_hold(&retry->daemon->server.env);
	blocking_call_start(&retry->call, retry->daemon->service.main_loop, try_work, try_done);
}

static size_t text_bytes(const char *text)
{
	return text != NULL ? strlen(text) + 1 : 0;
}

static const char *keep_text(char **room, const char *text)
{
	char *copy = *room;

	if (text == NULL)
		return NULL;
	*room = mempcpy(copy, text, text_bytes(text));
	return copy;
}

static struct retry *retry_create(struct daemon *daemon, const struct export_settings *settings)
{
	const struct backend_settings *backend = &settings->backend;
	struct retry *retry = allocate(sizeof(*retry) + text_bytes(settings->name) +
				       text_bytes(backend->source) + text_bytes(backend->id));
	struct absent_export *absent = &retry->absent;
	char *room = retry->texts;

	retry->daemon = daemon;
	absent->settings = *settings;
	absent->settings.name = keep_text(&room, settings->name);
	absent->settings.backend.source = keep_text(&room, backend->source);
	absent->settings.backend.id = keep_text(&room, backend->id);
	return retry;
}

struct absent_export *absent_add(struct daemon *daemon, const struct export_settings *settings)
{
	struct absent_export *absent = &retry_create(daemon, settings)->absent;

	absent->since = clock_now();
	absent->code =
		error_set(&absent->reason, -EINPROGRESS,
			  "%.300s is still being opened; if that lasts, check its disk or mount",
			  settings->backend.source);
	export_table_add_absent(&daemon->server.exports, absent);
	return absent;
}

void absent_drop(struct absent_export *absent)
{
	struct retry *retry = retry_of(absent);

	export_table_remove_absent(&retry->daemon->server.exports, absent);
	if (retry->is_trying)
		return;
	timer_stop(&retry->timer);
	free(retry);
}

void absent_drop_all(struct daemon *daemon)
{
	export_table_for_each_absent(absent, &daemon->server.exports) {
		if (absent_is_trying(absent) && !retry_of(absent)->has_failed)
			log_info("%s: waiting for the open of its source to end; SIGKILL stops "
				 "that wait",
				 absent->settings.name);
		absent_drop(absent);
	}
}

static void replace(struct retry *old, const struct export_settings *settings)
{
	struct retry *retry = retry_create(old->daemon, settings);

	retry->has_failed = old->has_failed;
	retry->absent.code = old->absent.code;
	retry->absent.reason = old->absent.reason;
	retry->absent.since = old->absent.since;
	export_table_replace_absent(&old->daemon->server.exports, &old->absent, &retry->absent);
	schedule_retry(retry);
}

void absent_apply_config(struct daemon *daemon, const struct config *config)
{
	export_table_for_each_absent(old, &daemon->server.exports) {
		const struct export_settings *settings =
			config_find_export(config, old->settings.name);

		if (settings != NULL)
			replace(retry_of(old), settings);
		absent_drop(old);
	}
}
