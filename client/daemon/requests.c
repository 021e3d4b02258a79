/* What a running client answers on its control socket. */
#include "client/daemon/client.h"
#include "common/base/log.h"
#include "common/base/quantity.h"

static void handle_status(void *context, struct control_call *call, json_object *request)
{
	struct client *client = context;
	json_object *report = client_session_report(client->session, client->is_stopping);

	if (client->front_end->suspend != NULL)
		report_put_flag(report, "ready",
				client->is_published && client->state != CLIENT_SUSPENDING &&
					client->state != CLIENT_ANNOUNCING);
	if (client->front_end->describe != NULL)
		client->front_end->describe(client, report);
	control_answer_status(call, report);
}

static void handle_set(void *context, struct control_call *call, json_object *request)
{
	struct client *client = context;
	struct client_session_status status = client_session_status(client->session);
	struct error error;
	const char *text;
	uint64_t timeout = 0;
	int err = control_argument(request, "reconnect-timeout", &text, &error);

	if (err == 0)
		err = duration_parse(text, &timeout, &error);
	if (err == 0 && status.state == CLIENT_SESSION_FAILED && timeout > 0)
		err = error_set(&error, -EIO, "I/O has failed for good already: %s",
				status.last_error->text);
	if (err < 0) {
		control_refuse(call, &error);
		return;
	}
	log_info("the reconnect time-out is now %s", duration_text(timeout).text);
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

static void handle_restart(void *context, struct control_call *call, json_object *request)
{
	client_ask_restart(context, call);
}

static void handle_stop(void *context, struct control_call *call, json_object *request)
{
	struct client *client = context;
	struct error error;

	if (client->service.child > 0) {
		error_set(&error, -EBUSY, "the client has a --run command; end process %d",
			  client->service.child);
		control_refuse(call, &error);
		return;
	}
	log_info("a stop is asked for");
	client_ask_stop(client, report_flag(request, "force"), call);
}

static void handle_force_detach(void *context, struct control_call *call, json_object *request)
{
	client_ask_stop(context, true, NULL);
	control_answer(call, NULL);
}

const struct control_handler client_handlers[] = {
	{"status", handle_status},
	{"set", handle_set},
	{"add-target", handle_add_target},
	{"remove-target", handle_remove_target},
	{"restart", handle_restart},
	{"stop", handle_stop},
	{"force-detach", handle_force_detach},
	{0},
};
