/* `add`, `remove`, `resize`, `set`, `move`, `evict` and `reload`: commands for a running server. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/base/file.h"
#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/control_client.h"
#include "common/json/report.h"
#include "server/cmd/commands.h"
#include "server/export/settings.h"
#include "server/session/client_names.h"

#define SERVER_TARGET ((struct control_target){.role = "server", .timeout = FOREVER})

enum {
	EXPORT_OPTIONS_MAX = 32,
	SESSION_DIGITS_MIN = 8,
	BAR_COLUMNS = 30,
};

/* What a command says of its result, unless it prints JSON. */
struct wording {
	const char *done;      /* goes before the export's name */
	const char *unchanged; /* goes after it */
	bool tells_size;
};

static void print_words(const struct wording *wording, json_object *result)
{
	struct report_text name = report_text(result, "export");

	if (!report_has(result, "export"))
		printf("%s.", wording->done);
	else if (report_flag(result, "changed"))
		printf("%s '%s'.", wording->done, name.text);
	else
		printf("'%s' %s.", name.text, wording->unchanged);
	if (wording->tells_size)
		printf(" Its size is %s.", size_text(report_number(result, "size_bytes")).text);
	if (report_has(result, "id"))
		printf(" Its id is %s.", report_text(result, "id").text);
	if (report_has(result, "saved"))
		printf(" The config is up to date: %s", report_text(result, "saved").text);
	putchar('\n');
}

/* Takes the result, and returns the exit status. */
static int print_result(const struct wording *wording, json_object *result)
{
	report_for_each(note, result, "notes")
		log_warning("%s", report_text(note.part, "text").text);
	if (command_prints_json())
		command_print_json(json_object_get(result));
	else
		print_words(wording, result);
	json_object_put(result);
	return EXIT_OK;
}

/* Takes the request, and returns the exit status. */
static int ask(const struct control_target *program, json_object *request,
	       const struct wording *wording)
{
	json_object *result;
	struct error error;

	if (control_ask(program, request, &result, &error) < 0)
		return command_failed(&error);
	return print_result(wording, result);
}

/* The flags of `add`, `remove` and `set`. */
struct edit_flags {
	bool saves, is_temporary, allows_all, is_forced;
};

#define FLAG(name) option_switch, .offset = offsetof(struct edit_flags, name)

static const struct option_spec keeping_options[] = {
	{"save", NULL, "fail if the change cannot be kept across restarts", FLAG(saves)},
	{"temporary", NULL, "let a restart undo the change", FLAG(is_temporary)},
	{0},
};

static const struct option_spec allow_all_options[] = {
	{"allow-all", NULL, "drop the --allow rules, which admits every key holder",
	 FLAG(allows_all)},
	{0},
};

/* As ask(). `error` is why the command is misused already; it is empty if it is not. */
static int ask_for_edit(const struct command *command, const struct control_target *program,
			json_object *request, const struct edit_flags *flags,
			const struct wording *wording, struct error *error)
{
	if (flags->saves && flags->is_temporary)
		error_set(error, -EINVAL, "--save contradicts --temporary; give one of them");
	report_for_each(option, request, "options")
		if (flags->allows_all &&
		    strcmp(report_text(option.part, "name").text, "allow") == 0)
			error_set(error, -EINVAL,
				  "--allow-all contradicts --allow; give one of them");
	report_put_flag(request, "save", flags->saves);
	report_put_flag(request, "temporary", flags->is_temporary);
	report_put_flag(request, "allow_all", flags->allows_all);
	report_put_flag(request, "force", flags->is_forced);
	if (error->text[0] == '\0')
		return ask(program, request, wording);
	json_object_put(request);
	return command_misused(command, error);
}

static json_object *request_about(const struct command *command, const char *export_name)
{
	json_object *request = request_create(command->name);

	state_json_put_text(request, "name", export_name);
	return request;
}

/* `add` and `set` check an export's options here, and pass on their text. */
struct option_recorder {
	struct option_spec specs[EXPORT_OPTIONS_MAX];
	const struct option_spec *originals[EXPORT_OPTIONS_MAX];
	struct export_settings settings;
	json_object *options;
};

static int record_option(const struct option_spec *spec, const char *text, void *field,
			 struct error *error)
{
	struct option_recorder *recorder = field;
	const struct option_spec *original = recorder->originals[spec - recorder->specs];
	json_object *option = report_add_item(recorder->options);

	state_json_put_text(option, "name", spec->name);
	state_json_put_text(option, "value", text);
	return original->parse(original, text, (char *)&recorder->settings + original->offset,
			       error);
}

static void recorder_init(struct option_recorder *recorder, bool only_live)
{
	unsigned count = 0;

	*recorder = (struct option_recorder){.options = json_object_new_array()};
	export_settings_init(&recorder->settings, "");
	for (const struct option_spec *spec = export_flag_options; spec->name != NULL; spec++) {
		if (only_live && !(spec->flags & OPTION_LIVE))
			continue;
		assert(count + 1 < EXPORT_OPTIONS_MAX);
		recorder->originals[count] = spec;
		recorder->specs[count] = *spec;
		recorder->specs[count].parse = record_option;
		recorder->specs[count++].offset = 0;
	}
}

/* The server's current directory is not ours. */
static int put_source(json_object *request, const char *source, struct error *error)
{
	struct file_path path;

	text_copy(path.text, sizeof(path.text), source);

	int err = source_is_memory(source) ? 0 : file_absolute_path(source, &path, error);

	state_json_put_text(request, "source", path.text);
	return err;
}

static int run_add(const struct command *command, int argc, char **argv)
{
	static const struct wording wording = {.done = "Added",
					       .unchanged = "has these settings already"};
	struct control_target program = SERVER_TARGET;
	struct edit_flags flags = {0};
	struct option_recorder recorder;
	const struct option_group groups[] = {
		{recorder.specs, &recorder},        {allow_all_options, &flags},
		{keeping_options, &flags},          JSON_OPTION_GROUP,
		{control_target_options, &program}, {0}};
	struct error error = {0};

	recorder_init(&recorder, false);

	char *operand = command_parse(command, argc, argv, groups, 1, 1).values[0];
	int err = export_settings_take_operand(&recorder.settings, operand, &error);
	json_object *request = request_about(command, recorder.settings.name);

	json_object_object_add(request, "options", recorder.options);
	if (err == 0)
		put_source(request, recorder.settings.source, &error);
	return ask_for_edit(command, &program, request, &flags, &wording, &error);
}

static int run_remove(const struct command *command, int argc, char **argv)
{
	static const struct wording wording = {.done = "Removed",
					       .unchanged = "has been removed already"};
	static const struct option_spec options[] = {
		{"force", NULL, "even if it is in use: its clients wait for it to come back",
		 FLAG(is_forced)},
		{0},
	};
	struct control_target program = SERVER_TARGET;
	struct edit_flags flags = {0};
	const struct option_group groups[] = {{options, &flags},
					      {keeping_options, &flags},
					      JSON_OPTION_GROUP,
					      {control_target_options, &program},
					      {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 1, 1);

	return ask_for_edit(command, &program, request_about(command, operands.values[0]), &flags,
			    &wording, &(struct error){0});
}

/* Adds nothing for an unknown export, which the server then reports. */
static int add_present_size(const struct control_target *program, const char *export_name,
			    uint64_t *size, struct error *error)
{
	json_object *status;
	int err = control_ask(program, request_create("status"), &status, error);

	if (err < 0)
		return err;

	uint64_t present = 0;

	report_for_each(export, status, "exports")
		if (strcmp(report_text(export.part, "name").text, export_name) == 0)
			present = report_number(export.part, "size_bytes");
	json_object_put(status);
	*size += present;
	return 0;
}

static int run_resize(const struct command *command, int argc, char **argv)
{
	static const struct wording wording = {
		.done = "Resized", .unchanged = "has not grown", .tells_size = true};
	static const struct option_spec size_spec = {.lowest = 1};
	struct control_target program = SERVER_TARGET;
	const struct option_group groups[] = {
		JSON_OPTION_GROUP, {control_target_options, &program}, {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 1, 2);
	const char *text = operands.count == 2 ? operands.values[1] : NULL;
	bool is_relative = text != NULL && text[0] == '+';
	struct error error;
	uint64_t size = 0;

	if (text != NULL && option_size(&size_spec, text + is_relative, &size, &error) < 0)
		return command_misused(command, &error);
	if (is_relative && add_present_size(&program, operands.values[0], &size, &error) < 0)
		return command_failed(&error);

	json_object *request = request_about(command, operands.values[0]);

	state_json_put_number(request, "size", size);
	return ask(&program, request, &wording);
}

static int run_set(const struct command *command, int argc, char **argv)
{
	static const struct wording wording = {.done = "Changed",
					       .unchanged = "has these settings already"};
	struct control_target program = SERVER_TARGET;
	struct edit_flags flags = {0};
	struct option_recorder recorder;
	const struct option_group groups[] = {
		{recorder.specs, &recorder},        {allow_all_options, &flags},
		{keeping_options, &flags},          JSON_OPTION_GROUP,
		{control_target_options, &program}, {0}};
	struct error error = {0};

	recorder_init(&recorder, true);

	struct operands operands = command_parse(command, argc, argv, groups, 1, 1);
	json_object *request = request_about(command, operands.values[0]);

	json_object_object_add(request, "options", recorder.options);
	if (!flags.allows_all && json_object_array_length(recorder.options) == 0)
		error_set(&error, -EINVAL,
			  "there is nothing to set; give --writers N, --allow or a limit");
	return ask_for_edit(command, &program, request, &flags, &wording, &error);
}

/* A terminal gets one line that is redrawn. A log gets a line for each tenth. */
static void show_progress(json_object *move, int *shown_percent)
{
	uint64_t copied = report_number(move, "copied_bytes");
	uint64_t total = max_u64(report_number(move, "total_bytes"), 1);
	int percent = (int)(100 * ((double)copied / (double)total));
	bool redraws = isatty(STDERR_FILENO);
	char bar[BAR_COLUMNS + 1] = "";

	if (!redraws && (command_prints_json() || percent / 10 * 10 <= *shown_percent))
		return;
	*shown_percent = percent;
	memset(bar, '#', min_u64((unsigned)percent, 100) * BAR_COLUMNS / 100);
	(void)fprintf(stderr, "%s[%-*s] %3d%%, %s of %s%s", redraws ? "\r" : "", BAR_COLUMNS, bar,
		      percent, size_text(copied).text, size_text(total).text,
		      redraws ? "\033[K" : "\n");
}

/* Takes the request. The server answers several times a second until the move has ended. */
static int follow_move(const struct control_target *program, json_object *request,
		       json_object **result, struct error *error)
{
	uint64_t deadline = time_add(clock_now(), program->timeout);
	struct socket_path path;
	int shown_percent = -1;
	int err = control_find(program, &path, error);

	while (err == 0) {
		err = control_ask_at(path.text, json_object_get(request), program->timeout, result,
				     error);
		if (err < 0 || !report_has(*result, "move"))
			break;
		show_progress(report_part(*result, "move"), &shown_percent);
		/* A different source means that this request has cancelled another command's move.
		 */
		if (strcmp(report_text(report_part(*result, "move"), "target").text,
			   report_text(request, "source").text) == 0)
			report_put_flag(request, "follows", true);
		json_object_put(*result);
		if (clock_now() >= deadline)
			err = error_set(error, -ETIMEDOUT,
					"the move has not ended within %s, and goes on; repeat the "
					"command to wait for it",
					duration_text(program->timeout).text);
	}
	if (shown_percent >= 0 && isatty(STDERR_FILENO))
		(void)fputs("\r\033[K", stderr);
	json_object_put(request);
	return err;
}

static int run_move(const struct command *command, int argc, char **argv)
{
	static const struct wording wording = {.done = "Moved", .unchanged = "is at that source"};
	static const struct option_spec options[] = {
		{"force", NULL, "overwrite a new source that holds data", FLAG(is_forced)},
		{0},
	};
	struct control_target program = SERVER_TARGET;
	struct edit_flags flags = {0};
	const struct option_group groups[] = {
		{options, &flags}, JSON_OPTION_GROUP, {control_target_options, &program}, {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 2, 2);
	json_object *request = request_about(command, operands.values[0]), *result = NULL;
	struct error error;

	report_put_flag(request, "force", flags.is_forced);
	if (put_source(request, operands.values[1], &error) < 0) {
		json_object_put(request);
		return command_misused(command, &error);
	}
	if (follow_move(&program, request, &result, &error) < 0)
		return command_failed(&error);
	return print_result(&wording, result);
}

static bool session_answers_to(json_object *session, const char *word)
{
	struct client_names names = client_names_get(session, report_text(session, "client").text);
	size_t length = strlen(word);

	if (length >= SESSION_DIGITS_MIN &&
	    strncmp(report_text(session, "id").text, word, length) == 0)
		return true;
	return length > 0 && (strcmp(names.host, word) == 0 || strcmp(names.address, word) == 0 ||
			      strcmp(names.identity, word) == 0);
}

/* Fails with -ENOENT if none answers to the word. */
static int choose_session(json_object *status, const char *export_name, const char *word,
			  struct report_text *id, struct error *error)
{
	char choices[512] = "";
	unsigned match_count = 0;

	report_for_each(export, status, "exports") {
		if (strcmp(report_text(export.part, "name").text, export_name) != 0)
			continue;
		report_for_each(session, export.part, "sessions") {
			text_append(choices, sizeof(choices), " %.8s (%s)",
				    report_text(session.part, "id").text,
				    report_text(session.part, "client").text);
			if (session_answers_to(session.part, word) && ++match_count == 1)
				*id = report_text(session.part, "id");
		}
	}
	if (match_count == 1)
		return 0;
	if (choices[0] == '\0')
		return error_set(error, -ENOENT, "no export '%s' has clients; see 'status'",
				 export_name);
	return error_set(error, match_count == 0 ? -ENOENT : -EINVAL,
			 "'%s' names %u clients of '%s'; give one session:%s", word, match_count,
			 export_name, choices);
}

static int run_evict(const struct command *command, int argc, char **argv)
{
	static const struct wording wording = {.done = "Evicted the client of",
					       .unchanged = "has lost that client already"};
	struct control_target program = SERVER_TARGET;
	const struct option_group groups[] = {
		JSON_OPTION_GROUP, {control_target_options, &program}, {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 2, 2);
	json_object *status = NULL, *result;
	struct report_text id = {""};
	struct error error, mismatch;

	if (control_ask(&program, request_create("status"), &status, &error) < 0)
		return command_failed(&error);

	int err = choose_session(status, operands.values[0], operands.values[1], &id, &mismatch);

	json_object_put(status);
	if (err < 0 && err != -ENOENT)
		return command_failed(&mismatch);

	/* With no session, the server knows whether this is a repeat. */
	json_object *request = request_about(command, operands.values[0]);

	state_json_put_text(request, "session", id.text);
	state_json_put_text(request, "client", operands.values[1]);
	if (control_ask(&program, request, &result, &error) < 0)
		return command_failed(err < 0 ? &mismatch : &error);
	return print_result(&wording, result);
}

static int run_reload(const struct command *command, int argc, char **argv)
{
	struct control_target program = SERVER_TARGET;
	const struct option_group groups[] = {
		JSON_OPTION_GROUP, {control_target_options, &program}, {0}};

	command_parse(command, argc, argv, groups, 0, 0);
	return ask(&program, request_create("reload"), &(struct wording){.done = "Reloaded"});
}

const struct command add_command = {
	.name = "add",
	.operands = "[NAME=]SOURCE",
	.summary = "Add an export to a running server",
	.examples = "rdma-nbd-server add vm2=/dev/vg0/vm2\n"
		    "rdma-nbd-server add new.img --size 10G --allow 192.0.2.0/24\n",
	.run = run_add,
};

const struct command remove_command = {
	.name = "remove",
	.operands = "EXPORT",
	.summary = "Sync and close an export; its source stays",
	.examples = "rdma-nbd-server remove vm2\n",
	.run = run_remove,
};

const struct command resize_command = {
	.name = "resize",
	.operands = "EXPORT [[+]SIZE]",
	.summary = "Grow an export to SIZE, by +SIZE, or to the size of its source",
	.examples = "rdma-nbd-server resize disk.img 20G\n"
		    "rdma-nbd-server resize disk.img +1.5G\n"
		    "lvextend -L +10G vg0/vm && rdma-nbd-server resize vm\n",
	.run = run_resize,
};

const struct command server_set_command = {
	.name = "set",
	.operands = "EXPORT",
	.summary = "Change an export's writers, rules or limits; the rest stays",
	.examples = "rdma-nbd-server set vm --writers 2\n"
		    "rdma-nbd-server set vm --max-iops 5000 --max-client-bandwidth 100M\n",
	.run = run_set,
};

const struct command move_command = {
	.name = "move",
	.operands = "EXPORT NEW_SOURCE",
	.summary = "Move an export to another file or device while it is in use",
	.examples = "rdma-nbd-server move vm /srv/big/vm.img\n"
		    "rdma-nbd-server move vm /dev/vg1/vm\n",
	.run = run_move,
};

const struct command evict_command = {
	.name = "evict",
	.operands = "EXPORT SESSION|HOST|ADDRESS|IDENTITY",
	.summary = "End a client's session for good, and free its lease",
	.examples = "rdma-nbd-server evict vm 36ba8deb\n"
		    "rdma-nbd-server evict vm 192.0.2.7\n",
	.run = run_evict,
};

const struct command reload_command = {
	.name = "reload",
	.summary = "Read the config file and the key file again",
	.examples = "rdma-nbd-server reload\n",
	.run = run_reload,
};
