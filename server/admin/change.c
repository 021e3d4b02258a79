#include "server/admin/change.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/cli/status/report.h"

int daemon_check_serving(const struct daemon *daemon, struct error *error)
{
	if (daemon->is_ready && daemon->server.stopped == NULL)
		return 0;
	return error_set(error, -EAGAIN, "the server is %s; try again once it is serving",
			 daemon->is_ready ? "stopping" : "starting");
}

void change_begin(struct change *change, struct daemon *daemon, struct control_call *call)
{
	change->daemon = daemon;
	change->call = call;
	change->notes = json_object_new_array();
	list_append(&daemon->changes, &change->node);
	daemon->server.hold_count++;
}

void change_end(struct change *change)
{
	json_object *result = json_object_new_object();

	json_object_object_add(result, "notes", change->notes);
	if (change->call != NULL && change->result < 0)
		control_refuse(change->call, &change->error);
	else if (change->call != NULL)
		control_answer(change->call, json_object_get(result));
	json_object_put(result);
	free((void *)change->arrivals);
	free((void *)change->opened);
	list_remove(&change->node);
	change->daemon->server.hold_count--;
	server_review(&change->daemon->server);
}

void change_note(struct change *change, const char *format, ...)
{
	struct error note;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(note.text, sizeof(note.text), format, arguments);
	va_end(arguments);
	log_warning("%s", note.text);
	report_put_text(report_add_item(change->notes), "text", note.text);
}

/* Retiring. */

static void on_retired(void *context, int result, const struct error *error)
{
	struct change *change = context;

	if (result < 0)
		change_note(change, "%s", error->text);
	if (--change->retiring_count == 0)
		change->next(change);
}

void change_retire(struct change *change, struct export *export)
{
	change->retiring_count++;
	export_retire(export, on_retired, change);
}

void change_await_retirements(struct change *change, void (*next)(struct change *change))
{
	change->next = next;
	if (change->retiring_count == 0)
		next(change);
}

/* Arriving. */

static int check_room(struct daemon *daemon, const char *name, struct error *error)
{
	const struct export *present = server_find_export(&daemon->server, name);
	bool is_arriving = false;
	unsigned count = 0;

	list_for_each(export, &daemon->server.exports, struct export, node)
		count++;
	list_for_each(absent, &daemon->server.absent_exports, struct absent_export, node)
		count++;
	list_for_each(other, &daemon->changes, struct change, node) {
		count += other->arrival_count;
		for (unsigned i = 0; i < other->arrival_count; i++)
			is_arriving |= strcmp(other->arrivals[i]->name, name) == 0;
	}
	if (is_arriving || (present != NULL && present->state != EXPORT_SERVING))
		return error_set(error, -EAGAIN, "export '%s' is being %s; try again after that",
				 name, is_arriving ? "added" : "removed");
	if (present != NULL || server_find_absent(&daemon->server, name) != NULL)
		return error_set(error, -EEXIST,
				 "there is an export '%s' already; remove it, or give NAME=SOURCE",
				 name);
	if (count >= DAEMON_EXPORTS_MAX)
		return error_set(error, -E2BIG, "the server has %u exports; run a second one",
				 count);
	return 0;
}

static int check_id(struct daemon *daemon, const char *text, struct error *error)
{
	struct id id = id_of_text(text);
	const char *twin = NULL;

	list_for_each(export, &daemon->server.exports, struct export, node)
		if (id_equal(&export->given_id, &id))
			twin = export->name;
	list_for_each(other, &daemon->changes, struct change, node)
		for (unsigned i = 0; i < other->arrival_count; i++) {
			const struct export_settings *arrival = other->arrivals[i];

			if (arrival->store.id != NULL && strcmp(arrival->store.id, text) == 0)
				twin = arrival->name;
		}
	if (twin == NULL)
		return 0;
	return error_set(error, -EEXIST,
			 "export '%s' has the same --id; remove it, or choose another", twin);
}

int change_plan_arrival(struct change *change, const struct export_settings *settings)
{
	struct daemon *daemon = change->daemon;
	int err = daemon_check_serving(daemon, &change->error);

	if (err == 0)
		err = check_room(daemon, settings->name, &change->error);
	if (err == 0 && settings->store.id != NULL)
		err = check_id(daemon, settings->store.id, &change->error);
	if (err == 0)
		err = settings_check_export(&daemon->settings, settings, 0, &change->error);
	if (err < 0)
		return err;
	if (change->arrivals == NULL) {
		change->arrivals = (const struct export_settings **)allocate(DAEMON_EXPORTS_MAX *
									     sizeof(void *));
		change->opened = (struct export **)allocate(DAEMON_EXPORTS_MAX * sizeof(void *));
	}
	change->arrivals[change->arrival_count++] = settings;
	return 0;
}

static void open_work(struct job *job)
{
	struct change *change = container_of(job, struct change, job);

	for (unsigned i = 0; i < change->arrival_count && change->result == 0; i++) {
		change->result = daemon_open_export(change->daemon, change->arrivals[i],
						    &change->opened[i], &change->error);
		change->opened_count += change->result == 0;
	}
}

static void open_done(struct job *job)
{
	struct change *change = container_of(job, struct change, job);

	if (change->result == 0)
		change->result = daemon_check_serving(change->daemon, &change->error);
	/* No client sees these, and retiring leaves their history marked clean. */
	for (unsigned i = 0; i < change->opened_count && change->result < 0; i++) {
		export_start(change->opened[i]);
		change_retire(change, change->opened[i]);
	}
	change_await_retirements(change, change->next);
}

void change_open_arrivals(struct change *change, void (*next)(struct change *change))
{
	change->next = next;
	change->job = (struct job){.work = open_work, .done = open_done};
	loop_offload(change->daemon->service.main_loop, &change->job);
}

void change_start_arrivals(struct change *change)
{
	for (unsigned i = 0; i < change->opened_count; i++) {
		export_start(change->opened[i]);
		banner_log(change->daemon, change->opened[i]);
	}
	change->arrival_count = 0;
}
