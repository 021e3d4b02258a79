#include "common/cli/control.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/host.h"
#include "common/base/unix_socket.h"
#include "common/cli/log_output.h"

/* The control socket, as a running program serves it on its main loop. */

/* For the caller to send its request, and again to read the reply. */
#define TRANSFER_TIMEOUT (2 * SECOND)
/* For the kernel to close the socket of a program that has just been killed. */
#define HANDOVER_TIME SECOND

enum call_state { /* what it waits for */
	CALL_READING,
	CALL_WORKING, /* its handler's answer */
	CALL_WRITING,
	CALL_ABANDONED, /* its handler's answer, though its caller has gone; it takes no slot */
};

struct control_call {
	struct control *control;
	struct list node;
	enum call_state state;
	int fd;
	struct watch watch;
	struct timer deadline;
	json_object *request, *reply;
	const char *unsent; /* in `reply` */
	size_t unsent_bytes;
	size_t received_bytes;
	char received[CONTROL_REQUEST_BYTES_MAX + 1];
};

static void call_free(struct control_call *call)
{
	watch_stop(&call->watch);
	timer_stop(&call->deadline);
	fd_close(&call->fd);
	json_object_put(call->request);
	json_object_put(call->reply);
	list_remove(&call->node);
	call->control->call_count -= call->state != CALL_ABANDONED;
	free(call);
}

static void accept_again_if_full(struct control *control)
{
	if (control->call_count == CONTROL_CALLS_MAX)
		accept_watch_start(&control->watch, control->main_loop, control->socket.fd);
}

static void call_end(struct control_call *call)
{
	accept_again_if_full(call->control);
	call_free(call);
}

/* Free its slot, or commands that have timed out on a stalled disk would lock out all others. */
static void call_abandon(struct control_call *call)
{
	accept_again_if_full(call->control);
	watch_stop(&call->watch);
	fd_close(&call->fd);
	call->state = CALL_ABANDONED;
	call->control->call_count--;
}

static void call_write(struct control_call *call)
{
	while (call->unsent_bytes > 0) {
		ssize_t count = send(call->fd, call->unsent, call->unsent_bytes, MSG_NOSIGNAL);

		if (count < 0 && errno == EAGAIN)
			return;
		if (count < 0)
			break;
		call->unsent += count;
		call->unsent_bytes -= (size_t)count;
	}
	call_end(call);
}

static void call_reply(struct control_call *call, const char *name, json_object *value)
{
	struct loop *main_loop = call->control->main_loop;

	assert(call->state != CALL_WRITING);
	if (call->state == CALL_ABANDONED) {
		json_object_put(value);
		call_free(call);
		return;
	}
	call->state = CALL_WRITING;
	call->reply = json_object_new_object();
	json_object_object_add(call->reply, name, value);
	call->unsent = json_object_to_json_string_length(call->reply, JSON_C_TO_STRING_PLAIN,
							 &call->unsent_bytes);
	timer_start(&call->deadline, main_loop, TRANSFER_TIMEOUT);
	watch_start(&call->watch, main_loop, call->fd, POLLOUT);
	call_write(call);
}

void control_answer(struct control_call *call, json_object *result)
{
	call_reply(call, "result", result != NULL ? result : json_object_new_object());
}

void control_answer_status(struct control_call *call, json_object *report)
{
	state_json_put_number(report, "dropped_log_lines", log_dropped_count());
	control_answer(call, report);
}

void control_refuse(struct control_call *call, const struct error *error)
{
	struct error escaped;

	text_escape(escaped.text, sizeof(escaped.text), error->text);
	call_reply(call, "error", json_object_new_string(escaped.text));
}

int control_argument(json_object *request, const char *name, const char **text, struct error *error)
{
	json_object *field;

	*text = "";
	if (!json_object_object_get_ex(request, name, &field) ||
	    !json_object_is_type(field, json_type_string))
		return error_set(error, -EINVAL,
				 "the request has no text named '%s'; send a JSON object with one",
				 name);
	*text = json_object_get_string(field);
	return 0;
}

static int check_workload(struct control *control, struct error *error)
{
	unsigned count = 0;

	list_for_each(call, &control->calls, struct control_call, node)
		count += call->state == CALL_WORKING;
	if (count < CONTROL_WORKING_CALLS_MAX)
		return 0;
	return error_set(error, -EAGAIN, "%u commands are under way; wait for one to end", count);
}

static const struct control_handler *find_handler(struct control_call *call, struct error *error)
{
	const char *name;

	if (control_argument(call->request, "request", &name, error) < 0 ||
	    (strcmp(name, "status") != 0 && check_workload(call->control, error) < 0))
		return NULL;
	for (const struct control_handler *each = call->control->handlers; each->name; each++)
		if (strcmp(each->name, name) == 0)
			return each;
	error_set(error, -ENOENT,
		  "this %s " VERSION " knows no request '%.64s'; check that --control leads to the "
		  "right program, and that it has been restarted since its upgrade",
		  program_invocation_short_name, name);
	return NULL;
}

static void call_dispatch(struct control_call *call)
{
	struct error error;

	call->request = json_tokener_parse(call->received);

	const struct control_handler *handler = find_handler(call, &error);

	if (handler == NULL) {
		control_refuse(call, &error);
		return;
	}
	call->state = CALL_WORKING;
	timer_stop(&call->deadline);
	handler->handle(call->control->context, call, call->request);
}

static void call_read(struct control_call *call)
{
	struct error error;

	while (call->received_bytes < CONTROL_REQUEST_BYTES_MAX) {
		char *end = call->received + call->received_bytes;
		ssize_t count =
			recv(call->fd, end, CONTROL_REQUEST_BYTES_MAX - call->received_bytes, 0);

		if (count < 0 && errno == EAGAIN)
			return;
		if (count < 0 || (count == 0 && call->received_bytes == 0)) {
			call_end(call);
			return;
		}
		call->received_bytes += (size_t)count;
		if (count == 0 || memchr(end, '\n', (size_t)count) != NULL) {
			call_dispatch(call);
			return;
		}
	}
	error_set(&error, -E2BIG, "the request is too long; send at most %d bytes",
		  CONTROL_REQUEST_BYTES_MAX);
	control_refuse(call, &error);
}

static void on_call_ready(struct watch *watch, unsigned events)
{
	struct control_call *call = container_of(watch, struct control_call, watch);

	if (call->state == CALL_READING)
		call_read(call);
	else if (call->state == CALL_WRITING)
		call_write(call);
	else if (events & POLLHUP)
		call_abandon(call);
}

static void on_deadline(struct timer *timer)
{
	call_end(container_of(timer, struct control_call, deadline));
}

static void on_accepted(struct accept_watch *watch, int fd, const struct sockaddr_storage *peer)
{
	struct control *control = container_of(watch, struct control, watch);
	struct control_call *call = allocate(sizeof(*call));

	call->control = control;
	call->fd = fd;
	call->watch.ready = on_call_ready;
	call->deadline.expired = on_deadline;
	list_append(&control->calls, &call->node);
	if (++control->call_count == CONTROL_CALLS_MAX)
		accept_watch_stop(watch);
	timer_start(&call->deadline, control->main_loop, TRANSFER_TIMEOUT);
	watch_start(&call->watch, control->main_loop, fd, POLLIN);
}

int control_open(struct control *control, struct loop *main_loop, const char *path,
		 const struct control_handler *handlers, void *context, struct error *error)
{
	uint64_t end = clock_now() + HANDOVER_TIME;
	int err;

	while ((err = unix_socket_open(&control->socket, path, "--control", error)) ==
		       -EADDRINUSE &&
	       clock_now() < end)
		usleep(20 * 1000);
	if (err < 0)
		return err;
	control->main_loop = main_loop;
	control->handlers = handlers;
	control->context = context;
	control->watch.accepted = on_accepted;
	control->watch.what = "a connection to the control socket";
	list_init(&control->calls);
	accept_watch_start(&control->watch, main_loop, control->socket.fd);
	return 0;
}

void control_close(struct control *control)
{
	if (control->main_loop == NULL)
		return;
	list_for_each(call, &control->calls, struct control_call, node)
		call_free(call);
	accept_watch_stop(&control->watch);
	unix_socket_close(&control->socket);
	control->main_loop = NULL;
}

/* The user's runtime directory, which holds a server-*.sock or client-*.sock for each program. */

#define ADVICE "set RDMA_NBD_RUNTIME_DIR to a private directory, or give --control"

static bool is_ours(const char *path)
{
	struct stat status;

	return path != NULL && stat(path, &status) == 0 && status.st_uid == geteuid();
}

static struct socket_path directory_path(void)
{
	const char *chosen = getenv("RDMA_NBD_RUNTIME_DIR");
	const char *session = getenv("XDG_RUNTIME_DIR"); /* after su, another user's */
	struct socket_path directory;

	if (chosen != NULL && chosen[0] != '\0')
		text_copy(directory.text, sizeof(directory.text), chosen);
	else if (geteuid() == 0)
		text_copy(directory.text, sizeof(directory.text), "/run/rdma-nbd");
	else if (is_ours(session))
		text_format(directory.text, sizeof(directory.text), "%s/rdma-nbd", session);
	else
		text_format(directory.text, sizeof(directory.text), "/tmp/rdma-nbd-%u", geteuid());
	return directory;
}

static int cannot_read(const char *directory, struct error *error)
{
	return error_set(error, -errno, "cannot read the directory %s: %s; " ADVICE, directory,
			 strerror(errno));
}

/* Whoever can write to the directory can pose as one of our programs. */
static int check_private(const char *directory, struct error *error)
{
	struct stat status;

	if (lstat(directory, &status) != 0)
		return cannot_read(directory, error);
	if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
	    (status.st_mode & (S_IWGRP | S_IWOTH)) != 0)
		return error_set(error, -EPERM,
				 "%s is not a directory that you alone can write to; " ADVICE,
				 directory);
	return 0;
}

/* A symbolic link leads to another user's program, such as a server that has a user of its own. */
static bool is_in_use(const char *path)
{
	struct stat status;

	if (lstat(path, &status) == 0 && S_ISLNK(status.st_mode))
		return stat(path, &status) == 0 && S_ISSOCK(status.st_mode);
	return unix_socket_sweep(path);
}

int control_directory_list(const char *role, struct socket_paths *list, struct error *error)
{
	struct socket_path directory = directory_path();
	struct dirent **entries;
	char pattern[32];
	int err = check_private(directory.text, error);

	*list = (struct socket_paths){0};
	if (err < 0)
		return err == -ENOENT ? 0 : err;

	int count = scandir(directory.text, &entries, NULL, versionsort);

	if (count < 0)
		return cannot_read(directory.text, error);
	text_format(pattern, sizeof(pattern), "%s-*.sock", role);
	list->paths = allocate((size_t)count * sizeof(*list->paths));
	for (int i = 0; i < count; i++) {
		struct socket_path *path = &list->paths[list->count];

		text_format(path->text, sizeof(path->text), "%s/%s", directory.text,
			    entries[i]->d_name);
		if (fnmatch(pattern, entries[i]->d_name, 0) == 0 && is_in_use(path->text))
			list->count++;
		free(entries[i]);
	}
	free((void *)entries);
	return 0;
}

int control_directory_reserve(const char *role, struct socket_path *path, struct error *error)
{
	struct socket_path directory = directory_path();
	struct socket_paths others = {0};
	int err = host_make_directory(directory.text, error);

	if (err == 0)
		err = control_directory_list(role, &others, error);
	if (err < 0)
		return err;
	free(others.paths);
	text_format(path->text, sizeof(path->text), "%s/%s-%d.sock", directory.text, role,
		    getpid());
	/* Containers that share the directory may have the same process ids. */
	for (unsigned i = 2; access(path->text, F_OK) == 0; i++)
		text_format(path->text, sizeof(path->text), "%s/%s-%d-%u.sock", directory.text,
			    role, getpid(), i);
	return 0;
}
