#include "client/daemon/socket.h"

#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/log.h"
#include "common/cli/control.h"
#include "common/json/report.h"

/* The socket. */

/* `node` is the socket, or the temporary one that check_socket() makes. */
static int grant_access(const char *node, const struct served_socket *socket, struct error *error)
{
	if (socket->group != (gid_t)-1 && lchown(node, (uid_t)-1, socket->group) < 0)
		return error_set(error, -errno,
				 "cannot give the socket %s to group %u: %s; give --socket-group a "
				 "group that you are in",
				 socket->path, (unsigned)socket->group, strerror(errno));
	if (fchmodat(AT_FDCWD, node, socket->mode, AT_SYMLINK_NOFOLLOW) < 0)
		return error_set(error, -errno,
				 "cannot set the mode of the socket %s: %s; check that /proc is "
				 "mounted, or give %s a path on a local file system",
				 socket->path, strerror(errno), socket->flag);
	return 0;
}

/* Checks that the socket could be made, without creating anything at its path. */
static int check_socket(const struct served_socket *socket, struct error *error)
{
	struct id unique = id_random();
	char stand_in[PATH_MAX];
	int err = unix_socket_check(socket->path, socket->flag, error);

	if (err < 0)
		return err;
	text_format(stand_in, sizeof(stand_in), "%s.%s", socket->path, id_text(&unique).text);
	if (mknod(stand_in, S_IFSOCK, 0) < 0)
		return error_set(error, -errno,
				 "cannot create the socket %s: %s; give %s a path on a local "
				 "file system, such as /run",
				 socket->path, strerror(errno), socket->flag);
	err = grant_access(stand_in, socket, error);
	unlink(stand_in);
	return err;
}

int served_socket_open(struct served_socket *socket, const struct client *client,
		       struct error *error)
{
	int err = 0;

	if (socket->is_new)
		err = unix_socket_open(&socket->listening, socket->path, socket->flag, error);
	if (socket->is_new && err == 0)
		err = grant_access(socket->path, socket, error);
	if (err < 0)
		return err;
	if (realpath(socket->path, socket->real_path) == NULL)
		text_copy(socket->real_path, sizeof(socket->real_path), socket->path);
	return served_socket_save(socket, client, error);
}

/* Unless it `owns_name`, closing it leaves the name alone. The path is empty if it has none. */
static void take_socket(struct served_socket *socket, int fd, bool owns_name)
{
	static struct sockaddr_un address;
	struct stat status;

	getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address) - 1});
	socket->path = address.sun_path;
	socket->listening = (struct unix_socket){.fd = fd};
	if (owns_name && lstat(socket->path, &status) == 0)
		socket->listening = (struct unix_socket){fd, address, status.st_dev, status.st_ino};
}

int served_socket_take_activated(struct served_socket *socket, struct error *error)
{
	int count = sd_listen_fds(true), fd = SD_LISTEN_FDS_START;

	if (count == 0)
		return 0;
	/* Nobody is authenticated here, so a network socket would give the export to anybody. */
	if (count != 1 || sd_is_socket(fd, AF_UNIX, SOCK_STREAM, true) <= 0 ||
	    fcntl(fd, F_SETFL, O_NONBLOCK) < 0)
		return error_set(
			error, -EINVAL,
			"socket activation did not pass exactly one listening Unix stream "
			"socket; give the socket unit one ListenStream=PATH, and Accept=no");
	take_socket(socket, fd, false);
	return 0;
}

/*
 * A restart. Programs of different releases must agree on the handover: its subject begins with
 * "EXPORT_ID EPOCH SIZE OWNS_NAME", and its first socket is the listening one.
 */

void served_socket_hand_over(const struct served_socket *socket, const struct client *client,
			     struct handover *handover)
{
	const struct unix_socket *listening = &socket->listening;
	struct stat status;
	bool owns_name = lstat(listening->address.sun_path, &status) == 0 &&
			 status.st_dev == listening->device && status.st_ino == listening->inode;

	text_format(handover->subject, sizeof(handover->subject), "%s %" PRIu64 " %" PRIu64 " %d",
		    id_text(&client->volume->id).text, client->snapshot.epoch, client->size,
		    owns_name);
	handover->socket_fds[handover->socket_count++] = listening->fd;
}

/* Fills in what to resume, and returns whether the socket's name is ours to remove. */
static bool read_subject(const struct handover *handover, struct client_session_settings *settings)
{
	struct id_text export;
	char *rest;

	text_copy(export.text, sizeof(export.text), handover->subject);
	id_parse(export.text, &settings->resume);
	settings->resume_epoch = strtoull(handover->subject + strlen(export.text), &rest, 10);
	settings->resume_size = strtoull(rest, &rest, 10);
	return strtoul(rest, NULL, 10) != 0;
}

int served_socket_inherit(struct served_socket *socket, const struct handover *handover,
			  struct error *error)
{
	struct client_session_settings session = {0};
	bool owns_name = read_subject(handover, &session);

	if (handover->socket_count == 0 || !id_is_set(&session.resume))
		return error_set(error, -EINVAL,
				 "RDMA_NBD_RESTART was not set by a restart of 'serve'; unset it");
	take_socket(socket, handover->socket_fds[0], owns_name);
	return 0;
}

/* The state file. */

/* A reader needs no state directory otherwise, so it may keep the file beside the socket. */
static int open_file(struct served_socket *socket, const struct client *client, struct error *error)
{
	const struct state_store *store = &client->service.state.state_store;
	char copy[PATH_MAX], directory[PATH_MAX], name[64];
	struct error ignored;

	text_copy(copy, sizeof(copy), socket->path);
	if (realpath(dirname(copy), directory) == NULL)
		return error_set(error, -errno, "cannot find the directory of %s: %s; check it",
				 socket->path, strerror(errno));
	text_copy(copy, sizeof(copy), socket->path);
	text_format(socket->key, sizeof(socket->key), "%s/%s", directory, basename(copy));

	struct id hash = id_of_text(socket->key);

	text_format(name, sizeof(name), "socket-%s", id_text(&hash).text);

	int err = store->open(store, name, STATE_FILE_CREATE, &socket->file, error);

	if (err == -EBUSY)
		return error_set(error, err, "another client serves %s; stop it first",
				 socket->path);
	store = &socket->beside_socket.state_store;
	if (err < 0 && state_directory_init(&socket->beside_socket, directory, &ignored) == 0 &&
	    store->open(store, name, STATE_FILE_CREATE, &socket->file, &ignored) == 0)
		return 0;
	return err;
}

/* The record changes with every write, so it belongs in memory: beside the control sockets. */
static void choose_record_path(const struct served_socket *socket, struct client *client)
{
	struct id hash = id_of_text(socket->key);
	struct socket_path control;
	struct error ignored;

	if (control_directory_reserve("client", &control, &ignored) == 0 &&
	    file_check_room(dirname(control.text)) == 0)
		text_format(client->record_path, PATH_MAX, "%s/socket-%s.record", control.text,
			    id_text(&hash).text);
	else
		text_format(client->record_path, PATH_MAX, "%s.record", socket->file->place);
}

static int plan_resume(const struct served_socket *socket, json_object *fields,
		       struct client_session_settings *settings, struct error *error)
{
	struct error failure;
	struct id boot;

	if (!state_json_get_id(fields, "boot", &boot))
		return state_json_damaged(socket->file, error);
	/* After a reboot, no program still has the old session's data cached. */
	if (!id_equal(&boot, &socket->boot))
		return 0;
	if (!state_json_get_id(fields, "export", &settings->resume) ||
	    !state_json_get_number(fields, "epoch", &settings->resume_epoch) ||
	    !state_json_get_number(fields, "size", &settings->resume_size))
		return state_json_damaged(socket->file, error);
	if (state_json_get_text(fields, "failure", failure.text, sizeof(failure.text))) {
		error_set(error, -ESTALE, "it had failed for good: %s", failure.text);
		error->class = ERROR_LOST;
		return -ESTALE;
	}
	if (report_flag(fields, "read_only") != settings->is_read_only)
		return error_set(error, -EINVAL, "it ran %s --read-only; do the same",
				 settings->is_read_only ? "without" : "with");
	return 0;
}

static int load_session(struct served_socket *socket, struct client *client,
			struct client_session_settings *settings, struct error *error)
{
	json_object *fields = NULL;
	int err = host_boot_id(&socket->boot, error);

	if (err == 0)
		err = open_file(socket, client, error);
	if (err == 0)
		choose_record_path(socket, client);
	socket->is_wanted = err == 0 && !socket->is_fresh && socket->file->text[0] != '\0';
	if (err < 0 || socket->is_fresh || client->is_successor)
		return client_spare_successor(client, err, error);
	err = state_json_load(socket->file, &fields, error);
	if (err == 0 && fields != NULL)
		err = plan_resume(socket, fields, settings, error);
	json_object_put(fields);
	if (err == 0 && !id_is_set(&settings->resume))
		return 0;
	error_set(&client->start_context, -ESTALE,
		  "cannot resume the session that an earlier client left on this socket (for a new "
		  "one, stop the socket's users, then give --fresh or remove %s)",
		  socket->file->place);
	if (err < 0 && error->class == ERROR_LOST && client->front_end->reports_failed_resume)
		client->earlier_failure = *error;
	else if (err < 0)
		return error_prefix(error, err, "%s", client->start_context.text);
	log_info("resuming the session that an earlier client left on %s", socket->path);
	return 0;
}

int served_socket_prepare(struct served_socket *socket, struct client *client,
			  struct client_session_settings *settings, struct error *error)
{
	socket->is_new = socket->listening.fd < 0;
	if (client->is_successor)
		read_subject(&client->handover, settings);

	int err = socket->is_new ? check_socket(socket, error) : 0;

	if (err < 0 || socket->is_private || socket->path[0] == '\0')
		return err;
	return load_session(socket, client, settings, error);
}

int served_socket_save(struct served_socket *socket, const struct client *client,
		       struct error *error)
{
	const struct client_session_status *status = &client->snapshot;

	if (socket->file == NULL || client->has_failed_to_resume)
		return 0;

	json_object *fields = state_json_create();

	state_json_put_text(fields, "socket", socket->key);
	state_json_put_id(fields, "boot", &socket->boot);
	state_json_put_id(fields, "export", &client->volume->id);
	state_json_put_number(fields, "epoch", status->epoch);
	state_json_put_number(fields, "size", client->volume->size);
	report_put_flag(fields, "read_only", client->settings.is_read_only);
	/* After any other failure, such as a time-out, the server can tell whether to resume. */
	if (status->state == CLIENT_SESSION_FAILED && status->last_error->class == ERROR_LOST)
		state_json_put_text(fields, "failure", status->last_error->text);

	int err = state_json_save(socket->file, fields, error);

	socket->is_wanted |= err == 0;
	return client_spare_successor(client, err, error);
}

void served_socket_close(struct served_socket *socket, const struct client *client, bool has_ended)
{
	struct error error;

	unix_socket_close(&socket->listening);
	if (socket->file == NULL)
		return;
	if (client->has_started && !has_ended && served_socket_save(socket, client, &error) < 0)
		log_warning("%s", error.text);
	socket->file->close(socket->file, (client->has_started && has_ended) || !socket->is_wanted);
	socket->file = NULL;
}
