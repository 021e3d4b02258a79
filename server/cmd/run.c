/* `export` and `run`: a server whose exports are on its command line, or in a config file. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/json/report.h"
#include "server/cmd/commands.h"
#include "server/daemon/daemon.h"

/* `export`: a server whose exports are on its command line. */

static int run_export(const struct command *command, int argc, char **argv)
{
	struct config_origin origin = {.settings = DAEMON_SETTINGS_DEFAULT};
	struct export_settings settings;
	const struct option_group groups[] = {
		{export_flag_options, &settings}, DAEMON_OPTION_GROUPS(&origin.settings), {0}};
	struct error error;

	export_settings_init(&settings, "");

	struct operands sources = command_parse(command, argc, argv, groups, 1, DAEMON_EXPORTS_MAX);
	struct config *config = config_create(&origin);
	int err = security_check(&origin.settings.security, &error);

	for (unsigned i = 0; i < sources.count && err == 0; i++) {
		err = export_settings_take_operand(&settings, sources.values[i], &error);
		if (err == 0)
			err = config_add_export(config, &settings, &error);
	}

	int status = err < 0 ? command_misused(command, &error) : daemon_run(config);

	config_destroy(config);
	return status;
}

const struct command export_command = {
	.name = "export",
	.operands = "[NAME=]SOURCE...",
	.summary = "Export files, block devices or memory:SIZE",
	.examples = "rdma-nbd-server export disk.img\n"
		    "rdma-nbd-server export vm=/dev/vg0/vm scratch=memory:4G\n"
		    "rdma-nbd-server export disk.img --size 1G --listen tcp://127.0.0.1\n",
	.run = run_export,
};

/* `run`: a server whose exports are in a config file. */

struct run_settings {
	const char *config;
	bool only_checks;
};

#define FIELD(name) .offset = offsetof(struct run_settings, name)

static const struct option_spec run_options[] = {
	{"config", "FILE", "read with FILE.d/*.conf; flags win over both", option_text,
	 FIELD(config)},
	{"check", NULL, "check and print the settings, and start nothing", option_switch,
	 FIELD(only_checks)},
	{0},
};

/* Tells one file from another, whatever the path. A missing one has only that. */
struct source_key {
	dev_t device;
	ino_t inode;
};

/* Only read-only exports may share a source. `keys` has one for each earlier export. */
static int check_not_shared(const struct config *config, const struct config_export *export,
			    struct source_key *keys, struct error *error)
{
	const struct export_settings *settings = &export->settings;
	struct stat status = {0};

	if (source_is_memory(settings->source))
		return 0;
	stat(settings->source, &status);
	config_for_each_export(other, config) {
		struct source_key *key = keys++;

		if (other == export) {
			*key = (struct source_key){status.st_dev, status.st_ino};
			return 0;
		}

		bool is_same = status.st_ino != 0
				       ? key->device == status.st_dev && key->inode == status.st_ino
				       : strcmp(other->settings.source, settings->source) == 0;

		if (is_same && config_export_is_wanted(other) &&
		    !(settings->is_read_only && other->settings.is_read_only))
			return error_set(
				error, -EINVAL,
				"export '%s' has the same source; remove one, or make both "
				"read-only",
				other->settings.name);
	}
	return 0;
}

static int check_not_lost(const struct config *config, const struct export_settings *settings,
			  struct error *error)
{
	struct state_directory state;

	if (source_is_memory(settings->source) || access(settings->source, F_OK) == 0)
		return 0;
	return service_state_directory(&config->settings.service, &state, error)
		       ?: open_check_image_is_new(&state.state_store, settings, error);
}

/* It opens no source, since the server may be running. */
static int check_source(const struct config *config, const struct config_export *export,
			struct source_key *keys, struct error *error)
{
	struct backend_settings backend = export_backend_settings(&export->settings);

	if (check_not_lost(config, &export->settings, error) < 0)
		return -EINVAL;
	if (source_check(&backend, error) < 0)
		return error_prefix(error, -EINVAL, "source %s", backend.source);
	return check_not_shared(config, export, keys, error);
}

static int check_surroundings(const struct config *config, struct error *error)
{
	const struct security_settings *security = &config->settings.security;
	struct source_key *keys = allocate((CONFIG_EXPORTS_MAX + 1) * sizeof(*keys));
	struct keyring *keyring;
	int err = security_load_for_server(security, false, &keyring, error);
	bool will_make_key = err == -ENOENT && security->key == NULL;

	if (will_make_key)
		err = 0;
	config_for_each_export(export, config)
		if (err == 0 && config_export_is_wanted(export) &&
		    (check_source(config, export, keys, error) < 0 ||
		     (!will_make_key && access_check_old_rules(&export->settings.access, keyring,
							       export->settings.name, error) < 0)))
			err = config_blame(&export->place, error);
	keyring_destroy(keyring);
	free(keys);
	return err;
}

static void print_escaped(const char *before, const char *text, const char *after)
{
	char escaped[PATH_MAX];

	text_escape(escaped, sizeof(escaped), text);
	printf("%s%s%s", before, escaped, after);
}

static void print_settings(const struct config *config)
{
	list_for_each(section, &config->files.sections, struct config_section, node) {
		print_escaped("[", section->kind, section->name[0] != '\0' ? " " : "");
		print_escaped("", section->name, "]\n");
		list_for_each(entry, &section->entries, struct config_entry, node) {
			print_escaped("", entry->name, " = ");
			print_escaped("", entry->value, "\n");
		}
	}
}

static void print_json(const struct config *config)
{
	json_object *result = json_object_new_object();
	json_object *exports = report_add_list(result, "exports");

	config_for_each_export(export, config) {
		if (!config_export_is_wanted(export))
			continue;

		json_object *item = report_add_item(exports);

		report_put_text(item, "name", export->settings.name);
		json_object_object_add(item, "settings", export_settings_report(&export->settings));
	}
	command_print_json(result);
}

static int check(const struct config *config)
{
	struct error error;

	if (check_surroundings(config, &error) < 0)
		return command_failed(&error);
	(command_prints_json() ? print_json : print_settings)(config);
	return EXIT_OK;
}

static int run_configured(const struct command *command, int argc, char **argv)
{
	struct config_origin origin = {.flags = {argv, argc}, .settings = DAEMON_SETTINGS_DEFAULT};
	struct run_settings own = {0};
	const struct option_group groups[] = {
		{run_options, &own}, DAEMON_OPTION_GROUPS(&origin.settings), {0}};
	struct error error;

	command_parse(command, argc, argv, groups, 0, 0);

	int err = own.config == NULL ? error_set(&error, -EINVAL,
						 "'run' needs a config file; give --config FILE")
				     : security_check(&origin.settings.security, &error);

	if (err < 0)
		return command_misused(command, &error);

	struct config *config = config_create(&origin);
	int status;

	if (config_absolute_path(&config->files, own.config, &origin.path, &error) < 0 ||
	    config_read(config, &error) < 0 || config_interpret(config, &error) < 0)
		status = command_failed(&error);
	else if (own.only_checks)
		status = check(config);
	else
		status = daemon_run(config);
	config_destroy(config);
	return status;
}

const struct command run_command = {
	.name = "run",
	.operands = "--config FILE",
	.summary = "Export what a config file lists",
	.examples = "rdma-nbd-server run --config /etc/rdma-nbd/server.conf\n"
		    "rdma-nbd-server run --config /etc/rdma-nbd/server.conf --check\n",
	.run = run_configured,
};
