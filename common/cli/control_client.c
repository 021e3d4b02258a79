#include "common/cli/control_client.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "common/base/quantity.h"
#include "common/base/unix_socket.h"
#include "common/json/report.h"

#define REPLY_BYTES_MAX (64 * MIB)
#define FIELD(name) .offset = offsetof(struct control_target, name)

const struct option_spec control_target_options[] = {
	{"control", "SOCKET", "the control socket of the program to talk to", option_text,
	 FIELD(control)},
	{"timeout", "TIME", "how long to wait for its answer", option_duration, FIELD(timeout),
	 MILLISECOND},
	{0},
};

json_object *request_create(const char *name)
{
	json_object *request = json_object_new_object();

	state_json_put_text(request, "request", name);
	return request;
}

static int limit_waits(int fd, uint64_t timeout)
{
	struct timeval time = {(time_t)(timeout / SECOND),
			       (suseconds_t)(timeout % SECOND / MICROSECOND)};

	if (timeout != FOREVER && (setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &time, sizeof(time)) ||
				   setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof(time))))
		return -errno;
	return 0;
}

static int send_line(int fd, const char *text)
{
	for (size_t left = strlen(text); left > 0;) {
		ssize_t count = send(fd, text, left, MSG_NOSIGNAL);

		if (count < 0)
			return -errno;
		text += count;
		left -= (size_t)count;
	}
	return send(fd, "\n", 1, MSG_NOSIGNAL) < 0 ? -errno : 0;
}

static int receive_reply(int fd, json_object **reply)
{
	json_tokener *tokener = json_tokener_new();
	char bytes[16 * KIB];
	int err = 0;

	for (uint64_t total = 0; *reply == NULL && err == 0;) {
		ssize_t count = recv(fd, bytes, sizeof(bytes), 0);

		if (count < 0 && errno == EINTR)
			continue;
		if (count <= 0) {
			err = count < 0 ? -errno : -ECONNRESET;
			break;
		}
		total += (uint64_t)count;
		*reply = json_tokener_parse_ex(tokener, bytes, (int)count);
		if (*reply == NULL && (json_tokener_get_error(tokener) != json_tokener_continue ||
				       total > REPLY_BYTES_MAX))
			err = -EPROTO;
	}
	json_tokener_free(tokener);
	return err;
}

static int exchange(const struct sockaddr_un *address, json_object *request, uint64_t timeout,
		    json_object **reply)
{
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	int err = fd < 0 ? -errno : limit_waits(fd, timeout);

	if (err == 0 && connect(fd, (const struct sockaddr *)address, sizeof(*address)) < 0)
		err = -errno;
	if (err == 0)
		err = send_line(fd,
				json_object_to_json_string_ext(request, JSON_C_TO_STRING_PLAIN));
	/* A program that stops reading may have said why. */
	if (err == 0 || err == -EPIPE)
		err = receive_reply(fd, reply);
	fd_close(&fd);
	return err;
}

static int explain(int err, const char *path, uint64_t timeout, struct error *error)
{
	switch (err) {
	case -ENOENT:
	case -ECONNREFUSED:
		return error_set(error, -ENOENT,
				 "no program listens on %s; start it, or check --control", path);
	case -EAGAIN:
		return error_set(error, -ETIMEDOUT,
				 "the program on %s has not answered within %s, and may yet act; "
				 "check whether it is stopped or waits for a disk",
				 path, duration_text(timeout).text);
	case -ECONNRESET:
		return error_set(error, err,
				 "the program on %s ended before it answered; see its log", path);
	case -EPROTO:
		return error_set(error, err, "%s is not a control socket; check --control", path);
	default:
		return error_set(error, err,
				 "cannot use %s: %s; run this as the user who runs the program",
				 path, strerror(-err));
	}
}

int control_ask_at(const char *path, json_object *request, uint64_t timeout, json_object **result,
		   struct error *error)
{
	struct sockaddr_un address;
	json_object *reply = NULL;
	int err = unix_socket_address(path, &address, error);

	if (err == 0 && (err = exchange(&address, request, timeout, &reply)) < 0)
		err = explain(err, path, timeout, error);
	if (err == 0 && report_has(reply, "error"))
		err = error_set(error, -EREMOTE, "%s", report_text(reply, "error").text);
	if (err == 0 && !json_object_is_type(report_part(reply, "result"), json_type_object))
		err = explain(-EPROTO, path, timeout, error);
	if (result != NULL)
		*result = err == 0 ? json_object_get(report_part(reply, "result")) : NULL;
	json_object_put(reply);
	json_object_put(request);
	return err;
}

/* Finding a program. */

static const char *const naming_fields[] = {"device", "name", "socket", "export", "pid"};

/* NULL if it does not answer. */
static json_object *ask_status(const struct control_target *program, const char *path)
{
	json_object *status;
	struct error error;

	control_ask_at(path, request_create("status"),
		       min_u64(program->timeout, CONTROL_STATUS_TIMEOUT), &status, &error);
	return status;
}

/* `resolved` is the selector's real path, or NULL. */
static bool is_named(json_object *report, const char *selector, const char *resolved)
{
	for (size_t i = 0; i < ARRAY_LENGTH(naming_fields); i++) {
		struct report_text value = report_text(report, naming_fields[i]);

		if (value.text[0] != '\0' &&
		    (strcmp(value.text, selector) == 0 ||
		     (resolved != NULL && strcmp(value.text, resolved) == 0)))
			return true;
	}
	return false;
}

static bool is_selected(const struct control_target *program, const char *path)
{
	json_object *status = ask_status(program, path);
	char *resolved = realpath(program->selector, NULL);
	bool is_match = is_named(status, program->selector, resolved);

	report_for_each(item, status, "nbd_devices")
		is_match |= is_named(item.part, program->selector, resolved);
	free(resolved);
	json_object_put(status);
	return is_match;
}

static int explain_none(const struct control_target *program, struct error *error)
{
	if (program->selector != NULL)
		return error_set(
			error, -ENOENT,
			"no running %s answers to '%s'; see '%s status' for those that run",
			program->role, program->selector, program_invocation_short_name);
	return error_set(error, -ENOENT,
			 "no %s is running as this user; start one, run this as its user, or give "
			 "--control",
			 program->role);
}

int control_find_all(const struct control_target *program, struct socket_paths *list,
		     struct error *error)
{
	unsigned kept_count = 0;
	int err = 0;

	if (program->control != NULL) {
		*list = (struct socket_paths){allocate(sizeof(*list->paths)), 1};
		text_copy(list->paths->text, sizeof(list->paths->text), program->control);
	} else {
		err = control_directory_list(program->role, list, error);
	}
	for (unsigned i = 0; i < list->count; i++)
		if (program->selector == NULL || is_selected(program, list->paths[i].text))
			list->paths[kept_count++] = list->paths[i];
	list->count = kept_count;
	return err == 0 && kept_count == 0 ? explain_none(program, error) : err;
}

static void append_choice(const struct control_target *program, const char *path,
			  struct error *error)
{
	json_object *status = ask_status(program, path);
	json_object *first_export = report_item(status, "exports", 0);
	struct report_text name = report_text(first_export, "name");

	for (size_t i = 0; i < ARRAY_LENGTH(naming_fields) && name.text[0] == '\0'; i++)
		name = report_text(status, naming_fields[i]);
	text_append(error->text, sizeof(error->text), " --control %s (%s)", path,
		    status != NULL ? name.text : "no answer");
	json_object_put(status);
}

int control_find(const struct control_target *program, struct socket_path *path,
		 struct error *error)
{
	struct socket_paths list;
	int err = control_find_all(program, &list, error);

	if (err == 0 && list.count == 1) {
		*path = list.paths[0];
	} else if (err == 0) {
		err = error_set(error, -EINVAL, "%u %ss are running; choose one:", list.count,
				program->role);
		for (unsigned i = 0; i < list.count; i++)
			append_choice(program, list.paths[i].text, error);
	}
	free(list.paths);
	return err;
}

int control_ask(const struct control_target *program, json_object *request, json_object **result,
		struct error *error)
{
	struct socket_path path;
	int err = control_find(program, &path, error);

	if (err == 0)
		return control_ask_at(path.text, request, program->timeout, result, error);
	json_object_put(request);
	return err;
}
