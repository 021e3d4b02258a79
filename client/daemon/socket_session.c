#include "client/daemon/socket_session.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/file.h"
#include "common/base/log.h"
#include "common/cli/control.h"
#include "common/json/report.h"

/* A reader needs no state directory otherwise, so it may keep the file beside the socket. */
static int open_file(struct socket_session *saved, const struct client *client, const char *socket,
		     struct error *error)
{
	const struct state_store *store = &client->service.state.state_store;
	char copy[PATH_MAX], directory[PATH_MAX], name[64];
	struct error ignored;

	text_copy(copy, sizeof(copy), socket);
	if (realpath(dirname(copy), directory) == NULL)
		return error_set(error, -errno, "cannot find the directory of %s: %s; check it",
				 socket, strerror(errno));
	text_copy(copy, sizeof(copy), socket);
	text_format(saved->path, sizeof(saved->path), "%s/%s", directory, basename(copy));

	struct id hash = id_of_text(saved->path);

	text_format(name, sizeof(name), "socket-%s", id_text(&hash).text);

	int err = store->open(store, name, STATE_FILE_CREATE, &saved->file, error);

	if (err == -EBUSY)
		return error_set(error, err, "another client serves %s; stop it first", socket);
	store = &saved->beside_socket.state_store;
	if (err < 0 && state_directory_init(&saved->beside_socket, directory, &ignored) == 0 &&
	    store->open(store, name, STATE_FILE_CREATE, &saved->file, &ignored) == 0)
		return 0;
	return err;
}

/* The record changes with every write, so it belongs in memory: beside the control sockets. */
static void choose_record_path(const struct socket_session *saved, struct client *client)
{
	struct id hash = id_of_text(saved->path);
	struct socket_path control;
	struct error ignored;

	if (control_directory_reserve("client", &control, &ignored) == 0 &&
	    file_check_room(dirname(control.text)) == 0)
		text_format(client->record_path, PATH_MAX, "%s/socket-%s.record", control.text,
			    id_text(&hash).text);
	else
		text_format(client->record_path, PATH_MAX, "%s.record", saved->file->place);
}

static int plan_resume(const struct socket_session *saved, json_object *fields,
		       struct client_session_settings *settings, struct error *error)
{
	struct error failure;
	struct id boot;

	if (!state_json_get_id(fields, "boot", &boot))
		return state_json_damaged(saved->file, error);
	/* No user outlives a reboot. */
	if (!id_equal(&boot, &saved->boot))
		return 0;
	if (!state_json_get_id(fields, "export", &settings->resume) ||
	    !state_json_get_number(fields, "epoch", &settings->resume_epoch) ||
	    !state_json_get_number(fields, "size", &settings->resume_size))
		return state_json_damaged(saved->file, error);
	if (state_json_get_text(fields, "failure", failure.text, sizeof(failure.text)))
		return error_set(error, -ESTALE, "it had failed for good: %s", failure.text);
	if (report_flag(fields, "read_only") != settings->is_read_only)
		return error_set(error, -EINVAL, "it ran %s --read-only; do the same",
				 settings->is_read_only ? "without" : "with");
	return 0;
}

int socket_session_open(struct socket_session *saved, struct client *client, const char *socket,
			bool is_fresh, struct client_session_settings *settings,
			struct error *error)
{
	json_object *fields = NULL;
	int err = host_boot_id(&saved->boot, error);

	if (err == 0)
		err = open_file(saved, client, socket, error);
	if (err == 0)
		choose_record_path(saved, client);
	saved->is_wanted = err == 0 && !is_fresh && saved->file->text[0] != '\0';
	if (err < 0 || is_fresh || client->is_successor)
		return client_spare_successor(client, err, error);
	err = state_json_load(saved->file, &fields, error);
	if (err == 0 && fields != NULL)
		err = plan_resume(saved, fields, settings, error);
	json_object_put(fields);
	if (err == 0 && !id_is_set(&settings->resume))
		return 0;
	error_set(&client->start_context, -ESTALE,
		  "cannot resume the session that an earlier client left on this socket (for a new "
		  "one, stop the socket's users, then give --fresh or remove %s)",
		  saved->file->place);
	if (err < 0)
		return error_prefix(error, err, "%s", client->start_context.text);
	log_info("resuming the session that an earlier client left on %s", socket);
	return 0;
}

int socket_session_save(struct socket_session *saved, const struct client *client,
			struct error *error)
{
	const struct client_session_status *status = &client->snapshot;

	if (saved->file == NULL)
		return 0;

	json_object *fields = state_json_create();

	state_json_put_text(fields, "socket", saved->path);
	state_json_put_id(fields, "boot", &saved->boot);
	state_json_put_id(fields, "export", &client->volume->id);
	state_json_put_number(fields, "epoch", status->epoch);
	state_json_put_number(fields, "size", client->volume->size);
	report_put_flag(fields, "read_only", client->settings.is_read_only);
	/* After any other failure, such as a time-out, the server can tell whether to resume. */
	if (status->state == CLIENT_SESSION_FAILED && status->last_error->verdict == VERDICT_LOST)
		state_json_put_text(fields, "failure", status->last_error->text);

	int err = state_json_save(saved->file, fields, error);

	saved->is_wanted |= err == 0;
	return client_spare_successor(client, err, error);
}

void socket_session_close(struct socket_session *saved, const struct client *client, bool has_ended)
{
	struct error error;

	if (saved->file == NULL)
		return;
	if (client->has_started && !has_ended && socket_session_save(saved, client, &error) < 0)
		log_warning("%s", error.text);
	saved->file->close(saved->file, (client->has_started && has_ended) || !saved->is_wanted);
	saved->file = NULL;
}
