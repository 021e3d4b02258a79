/* `add`, `remove`, `resize`, `set`, `evict` and `reload`: commands for a running server. */
#include <stdio.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/quantity.h"
#include "common/cli/config/apply.h"
#include "common/cli/control/caller.h"
#include "common/report.h"
#include "server/cmd/commands.h"
#include "server/settings.h"

#define SERVER_CALLER ((struct caller){.role = "server", .timeout = FOREVER})

enum {
	EXPORT_OPTIONS_MAX = 32,
	SESSION_DIGITS_MIN = 8,
};

static void log_notes(json_object *result)
{
	report_for_each(note, result, "notes")
		log_warning("%s", report_text(note.part, "text").text);
}

/* Takes the request, and returns the exit status. */
static int ask(const struct caller *caller, json_object *request)
{
	json_object *result;
	struct error error;

	if (caller_ask(caller, request, &result, &error) < 0)
		return command_failed(&error);
	log_notes(result);
	json_object_put(result);
	return EXIT_OK;
}

/* What `add`, `remove` and `set` share. */
struct change {
	const char *verb; /* says what was done */
	bool saves, prints_json;
};

static const struct option_spec change_options[] = {
	{"save", NULL, "keep the change across restarts, in a drop-in of the config file",
	 option_switch, .offset = offsetof(struct change, saves)},
	{"json", NULL, "print the result as JSON", option_switch,
	 .offset = offsetof(struct change, prints_json)},
	{0},
};

static void print_change(const struct change *change, const char *name, json_object *result)
{
	if (change->prints_json) {
		puts(json_object_to_json_string_ext(result, JSON_C_TO_STRING_NOSLASHESCAPE));
		return;
	}
	if (report_has(result, "changed") && !report_flag(result, "changed"))
		printf("'%s' has these settings already.", name);
	else
		printf("%s '%s'.", change->verb, name);
	if (report_has(result, "id"))
		printf(" Its id is %s.", report_text(result, "id").text);
	if (report_has(result, "saved"))
		printf(" The config is up to date: %s", report_text(result, "saved").text);
	putchar('\n');
}

/* As ask(), and says what was done. */
static int ask_for_change(const struct caller *caller, const struct change *change,
			  json_object *request)
{
	struct report_text name = report_text(request, "name");
	json_object *result = NULL;
	struct error error;

	report_put_flag(request, "save", change->saves);

	int err = caller_ask(caller, request, &result, &error);

	if (err == 0 && change->saves && !report_has(result, "saved"))
		err = error_set(&error, -ENOTSUP,
				"done but not saved, as the running server is release 0.1.0; edit "
				"its config file, and restart it");
	log_notes(result);
	if (err == 0)
		print_change(change, name.text, result);
	json_object_put(result);
	return err < 0 ? command_failed(&error) : EXIT_OK;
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
	export_settings_init(&recorder->settings);
	for (const struct option_spec *spec = export_options; spec->name != NULL; spec++) {
		if (only_live && !export_option_is_live(spec->name))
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
	struct config_files texts;

	config_files_init(&texts);

	int err =
		source_is_memory(source) ? 0 : config_absolute_path(&texts, source, &source, error);

	state_json_put_text(request, "source", source);
	config_files_free(&texts);
	return err;
}

static int run_add(const struct command *command, int argc, char **argv)
{
	struct caller caller = SERVER_CALLER;
	struct change change = {.verb = "Added"};
	struct option_recorder recorder;
	const struct option_group groups[] = {{recorder.specs, &recorder},
					      {change_options, &change},
					      {caller_options, &caller},
					      {0}};
	struct error error;

	recorder_init(&recorder, false);

	char *operand = command_parse(command, argc, argv, groups, 1, 1).values[0];
	int err = export_settings_take_operand(&recorder.settings, operand, &error);
	json_object *request = request_about(command, recorder.settings.name);

	json_object_object_add(request, "options", recorder.options);
	if (err == 0 && put_source(request, recorder.settings.backend.source, &error) == 0)
		return ask_for_change(&caller, &change, request);
	json_object_put(request);
	return command_misused(command, &error);
}

static int run_remove(const struct command *command, int argc, char **argv)
{
	static const struct option_spec options[] = {
		{"force", NULL, "even if it is in use: its clients wait for it to come back",
		 option_switch, .offset = 0},
		{0},
	};
	struct caller caller = SERVER_CALLER;
	struct change change = {.verb = "Removed"};
	bool is_forced = false;
	const struct option_group groups[] = {
		{options, &is_forced}, {change_options, &change}, {caller_options, &caller}, {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 1, 1);
	json_object *request = request_about(command, operands.values[0]);

	report_put_flag(request, "force", is_forced);
	return ask_for_change(&caller, &change, request);
}

static int run_resize(const struct command *command, int argc, char **argv)
{
	static const struct option_spec size_spec = {.lowest = 1};
	struct caller caller = SERVER_CALLER;
	const struct option_group groups[] = {{caller_options, &caller}, {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 1, 2);
	struct error error;
	uint64_t size = 0;

	if (operands.count == 2 && option_size(&size_spec, operands.values[1], &size, &error) < 0)
		return command_misused(command, &error);

	json_object *request = request_about(command, operands.values[0]);

	state_json_put_number(request, "size", size);
	return ask(&caller, request);
}

static int check_set(const struct option_recorder *recorder, bool allows_all, struct error *error)
{
	if (allows_all && recorder->settings.access.count > 0)
		return error_set(error, -EINVAL,
				 "--allow-all contradicts --allow; give one of them");
	if (!allows_all && json_object_array_length(recorder->options) == 0)
		return error_set(error, -EINVAL,
				 "there is nothing to set; give --writers N, --allow or a limit");
	return 0;
}

static int run_set(const struct command *command, int argc, char **argv)
{
	static const struct option_spec options[] = {
		{"allow-all", NULL, "drop the --allow rules, which admits every key holder",
		 option_switch, .offset = 0},
		{0},
	};
	struct caller caller = SERVER_CALLER;
	struct change change = {.verb = "Changed"};
	struct option_recorder recorder;
	bool allows_all = false;
	const struct option_group groups[] = {{recorder.specs, &recorder},
					      {options, &allows_all},
					      {change_options, &change},
					      {caller_options, &caller},
					      {0}};
	struct error error;

	recorder_init(&recorder, true);

	struct operands operands = command_parse(command, argc, argv, groups, 1, 1);
	json_object *request = request_about(command, operands.values[0]);

	json_object_object_add(request, "options", recorder.options);
	report_put_flag(request, "allow_all", allows_all);
	if (check_set(&recorder, allows_all, &error) == 0)
		return ask_for_change(&caller, &change, request);
	json_object_put(request);
	return command_misused(command, &error);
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
	return error_set(error, -EINVAL, "'%s' names %u clients of '%s'; give one session:%s", word,
			 match_count, export_name, choices);
}

static int run_evict(const struct command *command, int argc, char **argv)
{
	struct caller caller = SERVER_CALLER;
	const struct option_group groups[] = {{caller_options, &caller}, {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 2, 2);
	json_object *status = NULL;
	struct report_text id;
	struct error error;
	int err = caller_ask(&caller, request_create("status"), &status, &error);

	if (err == 0)
		err = choose_session(status, operands.values[0], operands.values[1], &id, &error);
	json_object_put(status);
	if (err < 0)
		return command_failed(&error);

	json_object *request = request_about(command, operands.values[0]);

	state_json_put_text(request, "session", id.text);
	return ask(&caller, request);
}

static int run_reload(const struct command *command, int argc, char **argv)
{
	struct caller caller = SERVER_CALLER;
	const struct option_group groups[] = {{caller_options, &caller}, {0}};

	command_parse(command, argc, argv, groups, 0, 0);
	return ask(&caller, request_create("reload"));
}

const struct command add_command = {
	.name = "add",
	.operands = "[NAME=]SOURCE",
	.summary = "Add an export to a running server",
	.examples = "rdma-nbd-server add vm2=/dev/vg0/vm2\n"
		    "rdma-nbd-server add new.img --size 10G --allow 192.0.2.0/24 --save\n",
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
	.operands = "EXPORT [SIZE]",
	.summary = "Grow an export to SIZE, or to the size of its source",
	.examples = "rdma-nbd-server resize disk.img 20G\n"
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
