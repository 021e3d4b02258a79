#include "server/admin/request.h"

#include <stdlib.h>

#include "common/report.h"

int request_find_export(struct admin_request *request)
{
	const struct export_table *table = &request->op.daemon->server.exports;
	struct error *error = &request->op.error;
	const char *name = request->name;
	char names[384] = "";

	request->export = export_table_find(table, name);
	if (request->export != NULL && !export_is_serving(request->export))
		return error_set(error, -EAGAIN, "export '%s' is being removed; see 'status'",
				 name);
	if (request->export != NULL)
		return 0;
	if (export_table_find_absent(table, name) != NULL)
		return error_set(error, -EAGAIN, "export '%s' is not served yet; see 'status'",
				 name);
	export_table_for_each(export, table)
		text_append(names, sizeof(names), "%s%s", names[0] != '\0' ? ", " : "",
			    export_name(export));
	return error_set(error, -ENOENT, "there is no export '%.255s'; %s%s", name,
			 names[0] != '\0' ? "choose from: " : "add one first", names);
}

void request_note_done(struct admin_request *request, bool has_changed)
{
	request->has_acted = true;
	report_put_text(request->op.answer, "export", request->name);
	report_put_flag(request->op.answer, "changed", has_changed);
	report_put_text(request->op.answer, "saved", NULL);
}

/* Ending. */

static void answer(struct admin_request *request)
{
	admin_op_end(&request->op);
	config_destroy(request->drop_in.staged);
	free(request);
}

static int commit_work(struct blocking_call *call, struct error *error)
{
	struct admin_request *request = request_of(admin_op_of(call));

	if (request->has_acted)
		return drop_in_commit(&request->drop_in, error);
	drop_in_abort(&request->drop_in);
	return 0;
}

#define KEEP_UNLESS_LIVE(field)                                                                    \
	(saved.field = saved.field == info->field ? saved.field : info->configured.field)

/* The file may hold edits by hand that are not in force. The next reload must still see those. */
static void note_config(struct export *export, struct export_settings saved)
{
	const struct export_info *info = export_info(export);

	if (!access_rules_equal(&saved.access, &info->access))
		saved.access = info->configured.access;
	KEEP_UNLESS_LIVE(writers);
	KEEP_UNLESS_LIVE(limits.export.iops);
	KEEP_UNLESS_LIVE(limits.export.bytes);
	KEEP_UNLESS_LIVE(limits.client.iops);
	KEEP_UNLESS_LIVE(limits.client.bytes);
	KEEP_UNLESS_LIVE(limits.burst);
	export_note_config(export, &saved);
}

static void note_saved(struct admin_request *request)
{
	struct export *export =
		export_table_find(&request->op.daemon->server.exports, request->name);

	report_put_text(request->op.answer, "saved", request->drop_in.path);
	if (export != NULL && request->drop_in.staged != NULL)
		note_config(export, request->drop_in.staged->exports[0]);
}

static void commit_done(struct blocking_call *call, int result, const struct error *error)
{
	struct admin_op *op = admin_op_of(call);

	if (result == 0 && request_of(op)->has_acted)
		note_saved(request_of(op));
	/* An earlier error may say that data is lost, which matters more. */
	if (result < 0 && op->result == 0)
		op->result = error_set(&op->error, result, "done, but not saved: %s", error->text);
	answer(request_of(op));
}

void request_end(struct admin_op *op)
{
	if (request_of(op)->is_staged)
		blocking_call_start(&op->blocking, op->daemon->service.main_loop, commit_work,
				    commit_done);
	else
		answer(request_of(op));
}

/* Starting. */

static void start(struct admin_request *request)
{
	struct admin_op *op = &request->op;
	int err = op->result < 0 ? op->result : daemon_check_serving(op->daemon, &op->error);

	if (err == 0)
		err = request->type->start(request);
	if (err < 0) {
		op->result = err;
		request_end(op);
	}
}

static int stage_work(struct blocking_call *call, struct error *error)
{
	return drop_in_stage(&request_of(admin_op_of(call))->drop_in, error);
}

static void stage_done(struct blocking_call *call, int result, const struct error *error)
{
	struct admin_request *request = request_of(admin_op_of(call));

	admin_op_take_result(&request->op, result, error);
	request->is_staged = result == 0;
	start(request);
}

static void start_staging(struct admin_op *op)
{
	struct admin_request *request = request_of(op);

	request->drop_in.origin = op->daemon->origin;
	request->drop_in.export_name = request->name;
	request->drop_in.change = request->type->change;
	request->drop_in.request = request->message;
	blocking_call_start(&op->blocking, op->daemon->service.main_loop, stage_work, stage_done);
}

void request_run(struct daemon *daemon, struct control_call *call, json_object *message,
		 const struct request_type *type)
{
	struct admin_request *request = allocate(sizeof(*request));
	struct admin_op *op = &request->op;
	bool saves = type->can_save && report_flag(message, "save");

	admin_op_begin(op, daemon, call);
	request->type = type;
	request->message = message;
	op->result = daemon_check_serving(daemon, &op->error);
	if (op->result == 0)
		op->result = control_argument(message, "name", &request->name, &op->error);
	if (op->result == 0 && saves && daemon->origin == NULL)
		op->result = error_set(&op->error, -EINVAL,
				       "the server has no config file to save to; start it with "
				       "'run --config', or drop --save");
	if (op->result == 0 && saves)
		admin_op_enqueue(op, start_staging);
	else
		start(request);
}
