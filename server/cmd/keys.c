/* `keygen` makes a key file. `keys`, `add-key` and `revoke-key` work on the server's own. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/auth/keyring.h"
#include "common/base/file.h"
#include "common/cli/control_client.h"
#include "common/json/report.h"
#include "server/cmd/commands.h"

struct key_flags {
	const char *identity, *key_file;
	bool rotates;
};

#define FIELD(name) .offset = offsetof(struct key_flags, name)

static json_object *describe_key(json_object *report, const struct key *key)
{
	report_put_text(report, "identity", key->identity);
	report_put_text(report, "fingerprint", key->fingerprint);
	return report;
}

/* For a client's file, which has that key alone. `state` is like "Created". */
static void print_new_key(const struct keyring *keyring, const char *state, json_object *report)
{
	const struct key *key = keyring_key(keyring, 0);

	report_put_text(describe_key(report, key), "file", keyring_path(keyring));
	if (command_prints_json())
		command_print_json(json_object_get(report));
	else
		printf("%s %s: identity '%s', fingerprint %s.\n", state,
		       report_text(report, "file").text, key->identity, key->fingerprint);
}

/* keygen */

static void identity_of_file(const char *path, char *identity, size_t size)
{
	text_copy(identity, size, basename(path));

	char *extension = strrchr(identity, '.');

	if (extension != NULL && extension != identity)
		*extension = '\0';
}

static int run_keygen(const struct command *command, int argc, char **argv)
{
	static const struct option_spec options[] = {
		{"identity", "NAME",
		 "the key's name in logs and --allow (default: FILE's name, less its extension)",
		 option_text, FIELD(identity)},
		{0},
	};
	struct key_flags flags = {0};
	const struct option_group groups[] = {{options, &flags}, JSON_OPTION_GROUP, {0}};
	const char *path = command_parse(command, argc, argv, groups, 1, 1).values[0];
	char file_identity[2 * IDENTITY_BYTES]; /* too long a name is refused, not cut */
	struct keyring *keyring;
	struct error error;

	identity_of_file(path, file_identity, sizeof(file_identity));

	const char *identity = flags.identity != NULL ? flags.identity : file_identity;

	if (identity_check(identity, strlen(identity), &error) < 0) {
		error_prefix(&error, -EINVAL, "--identity '%s'", identity);
		return command_misused(command, &error);
	}
	if (key_file_create(path, identity, &error) < 0 || keyring_load(path, &keyring, &error) < 0)
		return command_failed(&error);

	json_object *report = json_object_new_object();

	print_new_key(keyring, "Created", report);
	if (!command_prints_json())
		puts("Give it to both programs with --key.");
	json_object_put(report);
	keyring_destroy(keyring);
	return EXIT_OK;
}

/* The server's key file, and the running servers that use it. */

struct server_keys {
	struct key_flags flags;
	struct control_target program;
	struct keyring *keyring;
	struct socket_paths servers;
	json_object *report; /* of the last of them; or NULL */
};

static const struct option_spec key_file_options[] = {
	{"key", "FILE", "the server's key file (default: the running server's, or the default one)",
	 option_text, FIELD(key_file)},
	{0},
};

#define SERVER_KEYS ((struct server_keys){.program = {.role = "server", .timeout = FOREVER}})
#define SERVER_KEYS_GROUPS(keys)                                                                   \
	{key_file_options, &(keys).flags}, JSON_OPTION_GROUP,                                      \
	{                                                                                          \
		control_target_options, &(keys).program                                            \
	}

static bool is_same_file(const char *a, const char *b)
{
	struct stat first, second;

	return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
	       first.st_ino == second.st_ino;
}

static int ask_for_key_file(const struct server_keys *keys, const char *server,
			    struct file_path *path, json_object **report, struct error *error)
{
	int err = control_ask_at(server, request_create("keys"), keys->program.timeout, report,
				 error);

	path->text[0] = '\0';
	if (err == 0)
		state_json_get_text(*report, "key_file", path->text, sizeof(path->text));
	return err;
}

/* Leaves the path empty if no server runs. */
static int choose_key_file(const struct server_keys *keys, struct file_path *path,
			   struct error *error)
{
	struct socket_path server;
	json_object *report = NULL;
	int err = control_find(&keys->program, &server, error);

	if (err < 0)
		return err == -ENOENT ? 0 : err;
	err = ask_for_key_file(keys, server.text, path, &report, error);
	json_object_put(report);
	if (err == 0 && path->text[0] == '\0')
		return error_set(error, -EINVAL,
				 "the server runs with --no-auth, so it has no keys; restart it "
				 "without that, or name a key file with --key");
	return err;
}

static int find_servers(struct server_keys *keys, struct error *error)
{
	struct socket_paths *servers = &keys->servers;
	int err = control_find_all(&keys->program, servers, error);
	unsigned count = servers->count;

	servers->count = 0;
	for (unsigned i = 0; i < count && err == 0; i++) {
		struct file_path path;
		json_object *report = NULL;

		err = ask_for_key_file(keys, servers->paths[i].text, &path, &report, error);
		if (is_same_file(path.text, keyring_path(keys->keyring))) {
			servers->paths[servers->count++] = servers->paths[i];
			json_object_put(keys->report);
			keys->report = json_object_get(report);
		}
		json_object_put(report);
	}
	return err == -ENOENT && count == 0 ? 0 : err;
}

static int server_keys_open(struct server_keys *keys, bool may_create, struct error *error)
{
	struct file_path chosen = {""};
	const char *path = keys->flags.key_file;
	int err = path == NULL ? choose_key_file(keys, &chosen, error) : 0;

	if (chosen.text[0] != '\0')
		path = chosen.text;
	if (err == 0)
		err = keyring_load_for_server(path, may_create, &keys->keyring, error);
	return err < 0 ? err : find_servers(keys, error);
}

static int tell_servers(const struct server_keys *keys, struct error *error)
{
	for (unsigned i = 0; i < keys->servers.count; i++) {
		json_object *request = request_create("keys");

		report_put_flag(request, "reload", true);
		if (control_ask_at(keys->servers.paths[i].text, request, keys->program.timeout,
				   NULL, error) < 0)
			return error_prefix(
				error, -EIO,
				"%s is changed, but repeat this command, since a server "
				"has not read it",
				keyring_path(keys->keyring));
	}
	return 0;
}

/* Returns the exit status. */
static int server_keys_close(struct server_keys *keys, int err, const struct error *error)
{
	keyring_destroy(keys->keyring);
	json_object_put(keys->report);
	free(keys->servers.paths);
	return err < 0 ? command_failed(error) : EXIT_OK;
}

/* keys */

static void list_keys(const struct server_keys *keys)
{
	json_object *report = json_object_new_object(), *list = report_add_list(report, "keys");
	const struct key *key;

	report_put_text(report, "key_file", keyring_path(keys->keyring));
	if (!command_prints_json())
		printf("%-16s  %-11s  %s\n", "FINGERPRINT", "CONNECTIONS", "IDENTITY");
	for (unsigned i = 0; (key = keyring_key(keys->keyring, i)) != NULL; i++) {
		unsigned count = 0;

		report_for_each(conn, keys->report, "connections")
			count += strcmp(report_text(conn.part, "fingerprint").text,
					key->fingerprint) == 0;
		state_json_put_number(describe_key(report_add_item(list), key), "connections",
				      count);
		if (!command_prints_json())
			printf("%-16s  %-11u  %s\n", key->fingerprint, count, key->identity);
	}
	if (command_prints_json())
		command_print_json(json_object_get(report));
	json_object_put(report);
}

static int run_keys(const struct command *command, int argc, char **argv)
{
	struct server_keys keys = SERVER_KEYS;
	const struct option_group groups[] = {SERVER_KEYS_GROUPS(keys), {0}};
	struct error error;

	command_parse(command, argc, argv, groups, 0, 0);

	int err = server_keys_open(&keys, false, &error);

	if (err == 0)
		list_keys(&keys);
	return server_keys_close(&keys, err, &error);
}

/* add-key */

/* A file that is there may hold a key that was revoked, so only a repeated command takes it. */
static int check_repeat(const struct server_keys *keys, const char *identity, const char *path,
			struct keyring **own, struct error *error)
{
	if (keyring_load(path, own, error) == 0 && keyring_key(*own, 1) == NULL &&
	    strcmp(keyring_key(*own, 0)->identity, identity) == 0 &&
	    keyring_has_key(keys->keyring, keyring_key(*own, 0)))
		return 0;
	return error_set(error, -EEXIST,
			 "%s exists, and a key is never overwritten; remove it, or give another "
			 "FILE",
			 path);
}

static int add_new_key(const struct server_keys *keys, const char *identity, const char *path,
		       struct keyring **own, struct error *error)
{
	if (!keys->flags.rotates && keyring_has_identity(keys->keyring, identity))
		return error_set(error, -EEXIST,
				 "'%s' has a key already, and another would open the same exports; "
				 "give --rotate if that is meant, or choose another identity",
				 identity);

	int err = key_file_create(path, identity, error);

	if (err < 0)
		return err;
	err = keyring_load(path, own, error);
	if (err == 0)
		err = key_file_add(keyring_path(keys->keyring), keyring_key(*own, 0), error);
	if (err < 0)
		unlink(path);
	return err;
}

static void print_added_key(const struct server_keys *keys, const struct keyring *own, bool is_new)
{
	json_object *report = json_object_new_object();
	json_object *open_exports = report_add_list(report, "open_exports");

	report_put_flag(report, "changed", is_new);
	report_put_text(report, "key_file", keyring_path(keys->keyring));
	report_for_each(export, keys->report, "open_exports")
		json_object_array_add(open_exports, json_object_get(export.part));
	print_new_key(own, is_new ? "Created" : "Found", report);
	if (!command_prints_json()) {
		printf("The key is in %s too. Hand the first file to the client, for its --key.\n",
		       report_text(report, "key_file").text);
		report_for_each(export, report, "open_exports")
			printf("Any key opens '%s', since no --allow rule of it names an "
			       "identity.\n",
			       report_text(export.part, "name").text);
	}
	json_object_put(report);
}

static int run_add_key(const struct command *command, int argc, char **argv)
{
	static const struct option_spec options[] = {
		{"rotate", NULL, "add a key to an identity that has one", option_switch,
		 FIELD(rotates)},
		{0},
	};
	struct server_keys keys = SERVER_KEYS;
	const struct option_group groups[] = {
		{options, &keys.flags}, SERVER_KEYS_GROUPS(keys), {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 1, 2);
	const char *identity = operands.values[0];
	char default_path[IDENTITY_BYTES + sizeof(".psk")];
	struct keyring *own = NULL;
	struct error error;

	if (identity_check(identity, strlen(identity), &error) < 0)
		return command_misused(command, &error);
	text_format(default_path, sizeof(default_path), "%s.psk", identity);

	const char *path = operands.count > 1 ? operands.values[1] : default_path;
	bool is_new = access(path, F_OK) != 0;
	int err = server_keys_open(&keys, true, &error);

	if (err == 0)
		err = (is_new ? add_new_key : check_repeat)(&keys, identity, path, &own, &error);
	if (err == 0)
		err = tell_servers(&keys, &error);
	if (err == 0)
		print_added_key(&keys, own, is_new);
	keyring_destroy(own);
	return server_keys_close(&keys, err, &error);
}

/* revoke-key */

static void print_revocation(const struct server_keys *keys, const char *identity,
			     const char *fingerprint)
{
	json_object *report = json_object_new_object();

	report_put_text(report, "identity", identity);
	report_put_text(report, "fingerprint", fingerprint);
	report_put_text(report, "key_file", keyring_path(keys->keyring));
	state_json_put_number(report, "running_servers", keys->servers.count);
	if (command_prints_json())
		command_print_json(json_object_get(report));
	else
		printf("Revoked %s of '%s' in %s. %s\n",
		       fingerprint != NULL ? "that key" : "every key", identity,
		       report_text(report, "key_file").text,
		       keys->servers.count > 0
			       ? "Its clients are cut off."
			       : "No running server was found that uses this file.");
	json_object_put(report);
}

static int run_revoke_key(const struct command *command, int argc, char **argv)
{
	struct server_keys keys = SERVER_KEYS;
	const struct option_group groups[] = {SERVER_KEYS_GROUPS(keys), {0}};
	struct operands operands = command_parse(command, argc, argv, groups, 1, 2);
	const char *identity = operands.values[0];
	const char *fingerprint = operands.count > 1 ? operands.values[1] : NULL;
	struct error error;

	if (identity_check(identity, strlen(identity), &error) < 0)
		return command_misused(command, &error);

	int err = server_keys_open(&keys, false, &error);

	if (err == 0)
		err = key_file_revoke(keyring_path(keys.keyring), identity, fingerprint, &error);
	if (err == 0)
		err = tell_servers(&keys, &error);
	if (err == 0)
		print_revocation(&keys, identity, fingerprint);
	return server_keys_close(&keys, err, &error);
}

const struct command keys_command = {
	.name = "keys",
	.summary = "List the server's keys, and how many connections use each",
	.examples = "rdma-nbd-server keys\n",
	.run = run_keys,
};

const struct command add_key_command = {
	.name = "add-key",
	.operands = "IDENTITY [FILE]",
	.summary = "Give a client a key of its own, in FILE or IDENTITY.psk",
	.examples = "rdma-nbd-server add-key alice\n"
		    "rdma-nbd-server add-key alice alice-new.psk --rotate\n",
	.run = run_add_key,
};

const struct command revoke_key_command = {
	.name = "revoke-key",
	.operands = "IDENTITY [FINGERPRINT]",
	.summary = "Revoke an identity's keys, or one of them, and cut off its clients",
	.examples = "rdma-nbd-server revoke-key alice\n"
		    "rdma-nbd-server revoke-key alice 5d41402abc4b2a76\n",
	.run = run_revoke_key,
};

const struct command keygen_command = {
	.name = "keygen",
	.operands = "FILE",
	.summary = "Make a key file with one new key",
	.examples = "rdma-nbd-server keygen alice.psk\n"
		    "rdma-nbd-server keygen --identity backup /etc/rdma-nbd/second.psk\n",
	.run = run_keygen,
};
