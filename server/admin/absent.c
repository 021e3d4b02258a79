#include "server/admin/absent.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"

#define RETRY_INTERVAL SECOND
/* For a source that is there but broken, where a try may allocate memory or write warnings. */
#define SLOW_RETRY_INTERVAL (5 * SECOND)
#define RELOAD_CHECK_INTERVAL (50 * MILLISECOND)

struct retry {
	struct absent_export absent;
	struct daemon *daemon;
	struct timer timer;
	struct job job;
	bool is_trying; /* until the result has been dealt with */
	int result;
	struct error error;
	struct export *opened;
	char texts[]; /* those of the settings */
};

static bool is_dropped(const struct retry *retry)
{
	return !list_is_linked(&retry->absent.node);
}

void absent_log(const struct absent_export *absent)
{
	log_error("%s: not served for now: %s", absent->settings.name, absent->reason.text);
}

static void try_work(struct job *job)
{
	struct retry *retry = container_of(job, struct retry, job);

	retry->result = daemon_open_export(retry->daemon, &retry->absent.settings, &retry->opened,
					   &retry->error);
}

static void try_done(struct job *job);

static void on_retry_due(struct timer *timer)
{
	struct retry *retry = container_of(timer, struct retry, timer);

	retry->is_trying = true;
	retry->daemon->server.hold_count++;
	retry->job = (struct job){.work = try_work, .done = try_done};
	loop_offload(retry->daemon->service.main_loop, &retry->job);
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
	bool is_news = absent->code != retry->result;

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
	export_start(retry->opened);
	/* No client sees it, and retiring leaves its history marked clean. */
	if (is_dropped(retry))
		export_retire(retry->opened, on_retired, NULL);
	else if (retry->daemon->is_ready)
		banner_log(retry->daemon, retry->opened);
	list_remove(&retry->absent.node);
}

static void settle(struct timer *timer)
{
	struct retry *retry = container_of(timer, struct retry, timer);
	struct daemon *daemon = retry->daemon;

	/* A reload has planned for an export that is absent, and may bring other settings. */
	if (daemon->is_ready && !list_is_empty(&daemon->reloads)) {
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
	daemon->server.hold_count--;
	server_review(&daemon->server);
}

static void try_done(struct job *job)
{
	struct retry *retry = container_of(job, struct retry, job);

	retry->timer.expired = settle;
	settle(&retry->timer);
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

static struct retry *retry_create(struct daemon *daemon, const struct export_settings *settings,
				  int code, const struct error *reason)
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
	absent->code = code;
	absent->reason = *reason;
	absent->since = clock_now();
	schedule_retry(retry);
	return retry;
}

void absent_add(struct daemon *daemon, const struct export_settings *settings, int code,
		const struct error *reason)
{
	list_append(&daemon->server.absent_exports,
		    &retry_create(daemon, settings, code, reason)->absent.node);
}

void absent_drop(struct absent_export *absent)
{
	struct retry *retry = container_of(absent, struct retry, absent);

	list_remove(&absent->node);
	if (retry->is_trying)
		return;
	timer_stop(&retry->timer);
	free(retry);
}

void absent_drop_all(struct daemon *daemon)
{
	list_for_each(absent, &daemon->server.absent_exports, struct absent_export, node)
		absent_drop(absent);
}

void absent_apply_config(struct daemon *daemon, const struct config *config)
{
	list_for_each(old, &daemon->server.absent_exports, struct absent_export, node) {
		const struct export_settings *settings =
			config_find_export(config, old->settings.name);

		if (settings != NULL) {
			struct retry *retry =
				retry_create(daemon, settings, old->code, &old->reason);

			retry->absent.since = old->since;
			list_insert_after(old->node.prev, &retry->absent.node);
		}
		absent_drop(old);
	}
}
