#include "client/admin/admin.h"
#include "client/admin/set_request.h"
#include "client/session/session.h"
#include "common/base/log.h"
#include "common/report.h"

static void handle_status(void *context, struct control_call *call, json_object *request)
{
	struct client *client = context;
	json_object *report = client_session_report(client->session, client->is_stopping);

	if (client->front_end->describe != NULL)
		client->front_end->describe(client, report);
	control_answer_status(call, report);
}

static void handle_set(void *context, struct control_call *call, json_object *request)
{
	struct client *client = context;
	struct client_session_status status = client_session_status(client->session);
	const char *failure =
		status.state == CLIENT_SESSION_FAILED ? status.last_error->text : NULL;
	struct error error;
	uint64_t timeout;

	if (set_request_read(request, failure, &timeout, &error) < 0) {
		control_refuse(call, &error);
		return;
	}
	client_set_reconnect_timeout(client, timeout);
	control_answer(call, NULL);
}

static void answer_with_targets(const struct client *client, struct control_call *call)
{
	struct client_session_status status = client_session_status(client->session);
	json_object *answer = json_object_new_object();
	json_object *targets = report_add_list(answer, "targets");

	for (unsigned i = 0; i < status.path_count; i++)
		report_put_text(report_add_item(targets), "target",
				client_session_target_text(&status, i).text);
	control_answer(call, answer);
}

static void change_targets(struct client *client, struct control_call *call, json_object *request,
			   bool is_added)
{
	struct target target;
	struct error error;
	const char *text;
	int err = control_argument(request, "target", &text, &error);

	if (err == 0)
		err = target_parse(text, &target, &error);
	if (err == 0 && is_added)
		err = client_session_add_target(client->session, &target,
						transport_of(target.address.kind), &error);
	else if (err == 0)
		err = client_session_remove_target(client->session, &target, &error);
	if (err < 0) {
		control_refuse(call, &error);
		return;
	}
	log_info("%s is %s a target", text, is_added ? "now" : "no longer");
	client->has_new_targets = true;
	answer_with_targets(client, call);
}

static void handle_add_target(void *context, struct control_call *call, json_object *request)
{
	change_targets(context, call, request, true);
}

static void handle_remove_target(void *context, struct control_call *call, json_object *request)
{
	change_targets(context, call, request, false);
}

static void refuse_unsupported(struct control_call *call, const char *request)
{
	struct error error;

	error_set(&error, -EOPNOTSUPP,
		  "this kind of client does not take '%s'; stop it with SIGTERM instead", request);
	control_refuse(call, &error);
}

static void handle_restart(void *context, struct control_call *call, json_object *request)
{
	struct client *client = context;

	if (client->front_end->restart != NULL)
		client->front_end->restart(client, call);
	else
		refuse_unsupported(call, "restart");
}

static void handle_force_detach(void *context, struct control_call *call, json_object *request)
{
	struct client *client = context;

	if (client->front_end->force_detach == NULL) {
		refuse_unsupported(call, "force-detach");
		return;
	}
	client->front_end->force_detach(client);
	control_answer(call, NULL);
}

const struct control_handler client_handlers[] = {
	{"status", handle_status},
	{"set", handle_set},
	{"add-target", handle_add_target},
	{"remove-target", handle_remove_target},
	{"restart", handle_restart},
	{"force-detach", handle_force_detach},
	{0},
};
