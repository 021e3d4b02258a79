#include "client/admin/admin.h"
#include "client/lib/session_report.h"
#include "common/base/log.h"
#include "common/base/quantity.h"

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
	struct client_session *session = client->session;
	struct error error;
	const char *text;
	uint64_t timeout = 0;
	int err = control_argument(request, "reconnect-timeout", &text, &error);

	if (err == 0)
		err = duration_parse(text, &timeout, &error);
	if (err == 0 && client_session_status(session).state == CLIENT_SESSION_FAILED &&
	    timeout > 0)
		err = error_set(&error, -EIO, "I/O has failed for good already: %s",
				client_session_status(session).last_error->text);
	if (err < 0) {
		control_refuse(call, &error);
		return;
	}
	log_info("the reconnect time-out is now %s", duration_text(timeout).text);
	client_set_reconnect_timeout(client, timeout);
	control_answer(call, NULL);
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
	{"restart", handle_restart},
	{"force-detach", handle_force_detach},
	{0},
};
