/* rdma-nbd-server keygen: makes a key file. */
#include <stdio.h>
#include <string.h>

#include "common/auth/keyring.h"
#include "common/cli/options.h"

struct keygen_settings {
	const char *identity;
};

static const struct option_spec keygen_options[] = {
	{.name = "identity",
	 .value = "NAME",
	 .help = "the key's name in logs and --allow (default: FILE's name, less its extension)",
	 .parse = option_text,
	 .offset = offsetof(struct keygen_settings, identity)},
	{0},
};

static void identity_of_file(const char *path, char *identity, size_t size)
{
	text_copy(identity, size, basename(path));

	char *extension = strrchr(identity, '.');

	if (extension != NULL && extension != identity)
		*extension = '\0';
}

static int describe_key_file(const char *path, struct error *error)
{
	struct keyring *keyring;
	int code = keyring_load(path, false, &keyring, error);

	if (code < 0)
		return code;

	const struct key *key = keyring_first(keyring);

	printf("Created %s: identity '%s', fingerprint %s.\n"
	       "Give it to both programs with --key, or append its line to the server's key "
	       "file.\n",
	       keyring_path(keyring), key->identity, key->fingerprint);
	keyring_destroy(keyring);
	return 0;
}

static int keygen_run(const struct command *command, int argc, char **argv)
{
	struct keygen_settings settings = {0};
	const struct option_group groups[] = {{keygen_options, &settings}, {0}};
	const char *path = command_parse(command, argc, argv, groups, 1, 1).values[0];
	char file_identity[2 * IDENTITY_BYTES]; /* too long a name is refused, not cut */
	struct error error;

	identity_of_file(path, file_identity, sizeof(file_identity));

	const char *identity = settings.identity != NULL ? settings.identity : file_identity;

	if (identity_check(identity, strlen(identity), &error) < 0) {
		error_prefix(&error, -EINVAL, "--identity '%s'", identity);
		return command_misused(command, &error);
	}
	if (key_file_create(path, identity, &error) < 0 || describe_key_file(path, &error) < 0)
		return command_failed(&error);
	return EXIT_OK;
}

const struct command keygen_command = {
	.name = "keygen",
	.operands = "FILE",
	.summary = "Make a key file with one new key",
	.examples = "rdma-nbd-server keygen alice.psk\n"
		    "rdma-nbd-server keygen --identity backup /etc/rdma-nbd/second.psk\n",
	.run = keygen_run,
};
