#include "server/admin/admin_op.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/log.h"
#include "common/report.h"
#include "server/banner.h"
#include "server/open_export.h"

struct arrival {
	struct list node;
	const struct export_settings *settings;
	struct export *opened;
	struct name_entry by_name, by_id;
};

int daemon_check_serving(const struct daemon *daemon, struct error *error)
{
	if (daemon->is_ready && !server_is_stopping(&daemon->server))
		return 0;
	return error_set(error, -EAGAIN, "the server is %s; try again once it is serving",
			 daemon->is_ready ? "stopping" : "starting");
}

void admin_op_begin(struct admin_op *op, struct daemon *daemon, struct control_call *call)
{
	op->daemon = daemon;
	op->call = call;
	op->answer = json_object_new_object();
	op->notes = report_add_list(op->answer, "notes");
	list_init(&op->arrivals);
	server_env_hold(&daemon->server.env);
}

void admin_ops_resume(struct daemon *daemon)
{
	struct admin_op *op = list_first(&daemon->config_ops, struct admin_op, queue_node);

	if (op == NULL || op->start == NULL || !daemon->is_ready)
		return;

	void (*start)(struct admin_op * op) = op->start;

	op->start = NULL;
	start(op);
}

void admin_op_enqueue(struct admin_op *op, void (*start)(struct admin_op *op))
{
	op->start = start;
	list_append(&op->daemon->config_ops, &op->queue_node);
	admin_ops_resume(op->daemon);
}

void admin_op_take_result(struct admin_op *op, int result, const struct error *error)
{
	op->result = result;
	if (result < 0)
		op->error = *error;
}

static void forget_arrivals(struct admin_op *op)
{
	struct arrival_index *index = &op->daemon->arrivals;

	list_for_each(arrival, &op->arrivals, struct arrival, node) {
		name_index_remove(&index->names, &arrival->by_name);
		name_index_remove(&index->ids, &arrival->by_id);
		index->count--;
		free(arrival);
	}
	list_init(&op->arrivals);
}

void admin_op_end(struct admin_op *op)
{
	forget_arrivals(op); /* first, since the answer frees the texts of an `add` */
	if (op->call != NULL && op->result < 0)
		control_refuse(op->call, &op->error);
	else if (op->call != NULL)
		control_answer(op->call, json_object_get(op->answer));
	json_object_put(op->answer);
	list_remove(&op->queue_node);
	admin_ops_resume(op->daemon);
	server_env_release(&op->daemon->server.env);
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

static int check_room(const struct daemon *daemon, const char *name, struct error *error)
{
	const struct export_table *table = &daemon->server.exports;
	const struct export *present = export_table_find(table, name);
	bool is_arriving = name_index_find(&daemon->arrivals.names, name) != NULL;
	unsigned count = table->export_count + table->absent_count + daemon->arrivals.count;

	if (is_arriving || (present != NULL && !export_is_serving(present)))
		return error_set(error, -EAGAIN, "export '%s' is being %s; try again after that",
				 name, is_arriving ? "added" : "removed");
	if (present != NULL || export_table_find_absent(table, name) != NULL)
		return error_set(error, -EEXIST,
				 "there is an export '%s' already, with other settings; use 'set', "
				 "remove it, or give NAME=SOURCE",
				 name);
	if (count >= DAEMON_EXPORTS_MAX)
		return error_set(error, -E2BIG, "the server has %u exports; run a second one",
				 count);
	return 0;
}

static int check_id(const struct daemon *daemon, const char *id, struct error *error)
{
	const struct export *present = export_table_find_id(&daemon->server.exports, id);
	struct name_entry *arriving = name_index_find(&daemon->arrivals.ids, id);

	if (present == NULL && arriving == NULL)
		return 0;
	return error_set(
		error, -EEXIST, "export '%s' has the same --id; remove it, or choose another",
		present != NULL ? export_name(present)
				: container_of(arriving, struct arrival, by_id)->settings->name);
}

int admin_op_plan_arrival(struct admin_op *op, const struct export_settings *settings)
{
	struct daemon *daemon = op->daemon;
	const char *id = settings->backend.id;
	int err = daemon_check_serving(daemon, &op->error);

	if (err == 0)
		err = check_room(daemon, settings->name, &op->error);
	if (err == 0 && id != NULL)
		err = check_id(daemon, id, &op->error);
	if (err == 0)
		err = settings_check_export(&daemon->settings, settings, &op->error);
	if (err < 0)
		return err;

	struct arrival *arrival = allocate(sizeof(*arrival));

	arrival->settings = settings;
	list_append(&op->arrivals, &arrival->node);
	name_index_add(&daemon->arrivals.names, &arrival->by_name, settings->name);
	if (id != NULL)
		name_index_add(&daemon->arrivals.ids, &arrival->by_id, id);
	daemon->arrivals.count++;
	return 0;
}

static int open_work(struct blocking_call *call, struct error *error)
{
	struct admin_op *op = admin_op_of(call);

	list_for_each(arrival, &op->arrivals, struct arrival, node) {
		int err =
			daemon_open_export(op->daemon, arrival->settings, &arrival->opened, error);

		if (err < 0)
			return err;
	}
	return 0;
}

static void open_done(struct blocking_call *call, int result, const struct error *error)
{
	struct admin_op *op = admin_op_of(call);

	admin_op_take_result(op, result, error);
	if (op->result == 0)
		op->result = daemon_check_serving(op->daemon, &op->error);
	/* Retiring them leaves their state marked clean. */
	list_for_each(arrival, &op->arrivals, struct arrival, node)
		if (op->result < 0 && arrival->opened != NULL)
			admin_op_retire(op, arrival->opened);
	admin_op_await_retirements(op, op->next);
}

void admin_op_open_arrivals(struct admin_op *op, void (*next)(struct admin_op *op))
{
	op->next = next;
	blocking_call_start(&op->blocking, op->daemon->service.main_loop, open_work, open_done);
}

void admin_op_start_arrivals(struct admin_op *op)
{
	list_for_each(arrival, &op->arrivals, struct arrival, node) {
		export_start(arrival->opened, &op->daemon->server.exports);
		banner_log(op->daemon, arrival->opened);
	}
	forget_arrivals(op);
}
