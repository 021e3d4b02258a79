#include "server/manage/manage.h"

static void handle_status(void *context, struct control_call *call, json_object *request)
{
	control_answer(call, daemon_report(context));
}

const struct control_handler daemon_handlers[] = {
	{"status", handle_status},
	{0},
};
