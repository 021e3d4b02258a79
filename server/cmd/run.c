/* `run`: a server whose exports are in a config file. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/base/log.h"
#include "server/cmd/commands.h"
#include "server/daemon.h"
#include "server/export/image_note.h"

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

/* The sources that have been checked so far. Only read-only exports may share one. */
struct seen_sources {
	struct name_index first_users;
	struct seen_source {
		struct name_entry entry; /* named by `inode`, or by the path of a missing file */
		char inode[48];
		const struct export_settings *export;
	} sources[];
};

static int check_not_shared(struct seen_sources *seen, const struct export_settings *export,
			    unsigned index, struct error *error)
{
	struct seen_source *source = &seen->sources[index];
	const char *key = export->backend.source;
	struct stat status;

	if (source_is_memory(key))
		return 0;
	if (stat(key, &status) == 0) {
		text_format(source->inode, sizeof(source->inode), "%ju:%ju",
			    (uintmax_t)status.st_dev, (uintmax_t)status.st_ino);
		key = source->inode;
	}

	struct name_entry *found = name_index_find(&seen->first_users, key);

	if (found == NULL) {
		source->export = export;
		name_index_add(&seen->first_users, &source->entry, key);
		return 0;
	}

	const struct export_settings *first =
		container_of(found, struct seen_source, entry)->export;

	if (export->backend.is_read_only && first->backend.is_read_only)
		return 0;
	return error_set(error, -EINVAL,
			 "export '%s' has the same source; remove one, or make both read-only",
			 first->name);
}

static int check_not_lost(const struct config *config, const struct export_settings *settings,
			  struct error *error)
{
	struct state_directory state;
	struct image_note note;

	if (source_is_memory(settings->backend.source) ||
	    access(settings->backend.source, F_OK) == 0)
		return 0;
	if (service_state_directory(&config->settings.service, &state, error) < 0 ||
	    image_note_find(&state.state_store, settings, &note, error) < 0)
		return -EINVAL;
	return note.exists ? error_set(error, -ENOENT, "%s", note.loss.text) : 0;
}

/* It opens no source, since the server may be running. */
static int check_source(const struct config *config, struct seen_sources *seen, unsigned index,
			struct error *error)
{
	const struct backend_settings *backend = &config->exports[index].backend;

	if (check_not_lost(config, &config->exports[index], error) < 0)
		return -EINVAL;
	if (source_check(backend, error) < 0)
		return error_prefix(error, -EINVAL, "source %s", backend->source);
	return check_not_shared(seen, &config->exports[index], index, error);
}

static int check_surroundings(const struct config *config, struct error *error)
{
	const struct security_settings *security = &config->settings.security;
	struct seen_sources *seen =
		allocate(sizeof(*seen) + config->export_count * sizeof(seen->sources[0]));
	struct keyring *keyring;
	int err = security_load(security, false, &keyring, error);
	bool will_make_key = err == -ENOENT && security->key == NULL;

	if (will_make_key)
		err = 0;
	for (unsigned i = 0; i < config->export_count && err == 0; i++)
		if (check_source(config, seen, i, error) < 0 ||
		    (!will_make_key &&
		     access_check_rules(&config->exports[i].access, keyring, error) < 0))
			err = config_blame(&config->export_places[i], error);
	keyring_destroy(keyring);
	free(seen);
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

static int check(const struct config *config)
{
	struct error error;

	if (check_surroundings(config, &error) < 0)
		return command_failed(&error);
	print_settings(config);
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
	    config_load(config, &error) < 0)
		status = command_failed(&error);
	else if (own.only_checks)
		status = check(config);
	else
		status = daemon_run(&config->settings, config->exports, config->export_count,
				    &origin);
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
