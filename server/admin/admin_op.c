#include "server/admin/admin_op.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/report.h"

int daemon_check_serving(const struct daemon *daemon, struct error *error)
{
	if (daemon->is_ready && daemon->server.stopped == NULL)
		return 0;
	return error_set(error, -EAGAIN, "the server is %s; try again once it is serving",
			 daemon->is_ready ? "stopping" : "starting");
}

void admin_op_begin(struct admin_op *op, struct daemon *daemon, struct control_call *call)
{
	op->daemon = daemon;
	op->call = call;
	op->notes = json_object_new_array();
	list_append(&daemon->admin_ops, &op->node);
	daemon->server.hold_count++;
}

void admin_op_end(struct admin_op *op)
{
	json_object *result = json_object_new_object();

	json_object_object_add(result, "notes", op->notes);
	if (op->call != NULL && op->result < 0)
		control_refuse(op->call, &op->error);
	else if (op->call != NULL)
		control_answer(op->call, json_object_get(result));
	json_object_put(result);
	free((void *)op->arrivals);
	free((void *)op->opened);
	list_remove(&op->node);
	op->daemon->server.hold_count--;
	server_review(&op->daemon->server);
}

void admin_op_note(struct admin_op *op, const char *format, ...)
{
	struct error note;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(note.text, sizeof(note.text), format, arguments);
	va_end(arguments);
	log_warning("%s", note.text);
	report_put_text(report_add_item(op->notes), "text", note.text);
}

/* Retiring. */

static void on_retired(void *context, int result, const struct error *error)
{
	struct admin_op *op = context;

	if (result < 0)
		admin_op_note(op, "%s", error->text);
	if (--op->retiring_count == 0)
		op->next(op);
}

void admin_op_retire(struct admin_op *op, struct export *export)
{
	op->retiring_count++;
	export_retire(export, on_retired, op);
}

void admin_op_await_retirements(struct admin_op *op, void (*next)(struct admin_op *op))
{
	op->next = next;
	if (op->retiring_count == 0)
		next(op);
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
	list_for_each(other, &daemon->admin_ops, struct admin_op, node) {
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
	list_for_each(other, &daemon->admin_ops, struct admin_op, node)
		for (unsigned i = 0; i < other->arrival_count; i++) {
			const struct export_settings *arrival = other->arrivals[i];

			if (arrival->backend.id != NULL && strcmp(arrival->backend.id, text) == 0)
				twin = arrival->name;
		}
	if (twin == NULL)
		return 0;
	return error_set(error, -EEXIST,
			 "export '%s' has the same --id; remove it, or choose another", twin);
}

int admin_op_plan_arrival(struct admin_op *op, const struct export_settings *settings)
{
	struct daemon *daemon = op->daemon;
	int err = daemon_check_serving(daemon, &op->error);

	if (err == 0)
		err = check_room(daemon, settings->name, &op->error);
	if (err == 0 && settings->backend.id != NULL)
		err = check_id(daemon, settings->backend.id, &op->error);
	if (err == 0)
		err = settings_check_export(&daemon->settings, settings, 0, &op->error);
	if (err < 0)
		return err;
	if (op->arrivals == NULL) {
		op->arrivals = (const struct export_settings **)allocate(DAEMON_EXPORTS_MAX *
									 sizeof(void *));
		op->opened = (struct export **)allocate(DAEMON_EXPORTS_MAX * sizeof(void *));
	}
	op->arrivals[op->arrival_count++] = settings;
	return 0;
}

static void open_work(struct job *job)
{
	struct admin_op *op = container_of(job, struct admin_op, job);

	for (unsigned i = 0; i < op->arrival_count && op->result == 0; i++) {
		op->result =
			daemon_open_export(op->daemon, op->arrivals[i], &op->opened[i], &op->error);
		op->opened_count += op->result == 0;
	}
}

static void open_done(struct job *job)
{
	struct admin_op *op = container_of(job, struct admin_op, job);

	if (op->result == 0)
		op->result = daemon_check_serving(op->daemon, &op->error);
	/* No client sees these, and retiring leaves their history marked clean. */
	for (unsigned i = 0; i < op->opened_count && op->result < 0; i++) {
		export_start(op->opened[i]);
		admin_op_retire(op, op->opened[i]);
	}
	admin_op_await_retirements(op, op->next);
}

void admin_op_open_arrivals(struct admin_op *op, void (*next)(struct admin_op *op))
{
	op->next = next;
	op->job = (struct job){.work = open_work, .done = open_done};
	loop_offload(op->daemon->service.main_loop, &op->job);
}

void admin_op_start_arrivals(struct admin_op *op)
{
	for (unsigned i = 0; i < op->opened_count; i++) {
		export_start(op->opened[i]);
		banner_log(op->daemon, op->opened[i]);
	}
	op->arrival_count = 0;
}
