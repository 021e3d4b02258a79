#include "client/restart.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "client/session/session.h"
#include "common/base/file.h"
#include "common/base/log.h"
#include "common/link/rdma/abandoned.h"

void restart_requests_add(struct restart_requests *requests, struct control_call *call)
{
	requests->is_pending = true;
	if (call == NULL)
		return;
	assert(requests->call_count < ARRAY_LENGTH(requests->calls));
	requests->calls[requests->call_count++] = call;
}

void restart_requests_answer(struct restart_requests *requests, const struct error *refusal)
{
	if (refusal != NULL)
		log_warning("not restarting: %s", refusal->text);
	for (unsigned i = 0; i < requests->call_count; i++) {
		if (refusal != NULL)
			control_refuse(requests->calls[i], refusal);
		else
			control_answer(requests->calls[i], NULL);
	}
	*requests = (struct restart_requests){0};
}

static int check_key(const struct client *client, struct error *error)
{
	struct keyring *keyring;
	int err = security_load(&client->settings.route.security, false, &keyring, error);

	keyring_destroy(keyring);
	return err;
}

/* The successor finds the lease in this file, and must replace the file before it connects. */
static int check_lease_file(const struct client *client, struct error *error)
{
	const char *file = client->lease_file;

	if (file == NULL)
		return 0;

	int err = eaccess(file, W_OK) == 0 ? file_check_room(client->service.state.path) : -errno;

	if (err == 0)
		return 0;
	return error_set(error, err,
			 "a new client could not write %s: %s; fix that, or stop the client and "
			 "start another",
			 file, strerror(-err));
}

int restart_check_successor(const struct client *client, const struct process *process,
			    struct error *error)
{
	int err = check_key(client, error);

	if (err == 0)
		err = check_lease_file(client, error);
	if (err == 0)
		err = service_check_pidfile(&client->settings.service, error);
	if (err < 0)
		return error_prefix(error, err, "the old client carries on");
	return process_check_successor(process, error);
}

int restart_check_session(const struct client *client, struct error *error)
{
	if (client->is_stopping)
		return error_set(error, -EBUSY, "the client is stopping; start another after that");
	if (client->settings.service.run != NULL)
		return error_set(error, -EBUSY,
				 "the client has a --run command; wait for that to end");
	if (client_session_status(client->session).state != CLIENT_SESSION_LIVE)
		return error_set(error, -ENOTCONN,
				 "the client has lost its server; bring that back first");
	if (abandoned_connects_exist())
		return error_set(
			error, -EBUSY,
			"an iWARP connect on another path is unanswered, and a restart would "
			"pause I/O until it ends; bring that path back first");
	return 0;
}

static void pass_on_targets(const struct client *client, struct process *process)
{
	static struct target_text texts[WIRE_PATHS_MAX];
	struct client_session_status status = client_session_status(client->session);
	char *words[WIRE_PATHS_MAX];

	for (unsigned i = 0; i < status.path_count; i++) {
		texts[i] = client_session_target_text(&status, i);
		words[i] = texts[i].text;
	}
	process_set_operands(process, client->settings.target_words,
			     (struct operands){words, status.path_count});
}

/* Passes on what `set` has changed. */
static void pass_on_settings(const struct client *client, struct process *process)
{
	uint64_t timeout = client->settings.reconnect_timeout;
	char text[32] = "forever";

	if (timeout != FOREVER)
		text_format(text, sizeof(text), "%" PRIu64 "ms", timeout / MILLISECOND);
	process_set_option(process, "reconnect-timeout", text);
	if (client->has_new_targets)
		pass_on_targets(client, process);
}

void restart_exec(struct client *client, struct process *process, const struct handover *handover)
{
	pass_on_settings(client, process);
	log_info("restarting as %s", process->binary);
	/*
	 * execve() may cancel the workers' ublk commands before it ends their threads. A request
	 * that one of them then completed would be both reissued and freed, which crashes the
	 * kernel.
	 */
	workers_stop(&client->workers);
	/* Removes the socket's name, so that the successor finds that name free. */
	control_close(&client->service.control);
	process_replace(process, handover);
}
