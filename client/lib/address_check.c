#include "client/lib/address_check.h"

#include <stdlib.h>

/* Every start waits this long for an address that is silent, as one behind a firewall is. */
#define PROBE_TIMEOUT SECOND

struct address_probe {
	struct address_check *check;
	struct destination destination;
	struct ctrl_conn ctrl;
	bool has_ended;
};

static void on_ready(void *context)
{
	struct address_probe *probe = context;

	ctrl_conn_send_name(&probe->ctrl, WIRE_LOOKUP, probe->check->found.name);
}

/* A failure is the only way to close a control connection, so an answer ends in one too. */
static int on_received(void *context, enum wire_type type, const void *message, size_t size,
		       struct error *error)
{
	struct address_probe *probe = context;
	struct address_check *check = probe->check;
	const struct wire_export *export = message;

	if (type != WIRE_EXPORT)
		return 0;
	if (!id_equal(&export->instance, &check->found.instance))
		check->result = error_set_reason(
			&check->error, REASON_TARGETS_DIFFER,
			"this name leads to two servers, %s and %s, and each has an export '%s'; "
			"give "
			"the address of the one that you mean",
			address_of_socket(LINK_TCP, &check->destination->route.peer).host,
			probe->destination.address.host, check->found.name);
	return error_set(error, -ECANCELED, "it has answered");
}

static void on_failed(void *context, int code, const struct error *error)
{
	struct address_probe *probe = context;

	probe->has_ended = true;
	ctrl_conn_end(&probe->ctrl, &probe->check->asking);
	wait_group_done(&probe->check->asking, probe->ctrl.msgs.main_loop);
}

void address_check_start(struct address_check *check, const struct ctrl_conn *ctrl,
			 const struct found_export *found, struct task *ended)
{
	static const struct ctrl_conn_events events = {on_ready, on_received, on_failed};
	const struct destination *destination = ctrl->destination;
	unsigned count = ctrl->resolved.count - ctrl->tried_count;

	if (count == 0)
		return;
	*check = (struct address_check){
		.probes = allocate(count * sizeof(*check->probes)),
		.probe_count = count,
		.found = *found,
		.destination = destination,
		.asking = {ended, count},
	};
	for (unsigned i = 0; i < count; i++) {
		struct address_probe *probe = &check->probes[i];

		probe->check = check;
		probe->destination = (struct destination){
			.address =
				address_of_socket(destination->address.kind,
						  &ctrl->resolved.sockets[ctrl->tried_count + i]),
			.transport = destination->transport,
			.keyring = destination->keyring,
			.route = {.source = destination->route.source,
				  .tos = destination->route.tos},
		};
		ctrl_conn_start(&probe->ctrl, ctrl->msgs.main_loop, &probe->destination,
				PROBE_TIMEOUT, &events, probe);
	}
}

void address_check_cancel(struct address_check *check)
{
	struct error error;
	int code = error_set(&error, -ECANCELED, "its answer is no longer needed");

	for (unsigned i = 0; i < check->probe_count; i++)
		if (!check->probes[i].has_ended)
			ctrl_conn_fail(&check->probes[i].ctrl, code, &error);
}

void address_check_destroy(struct address_check *check)
{
	free(check->probes);
}
