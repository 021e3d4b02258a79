#include "common/cli/security.h"

#define FIELD(name) .offset = offsetof(struct security_settings, name)

const struct option_spec security_options[] = {
	{"key", "FILE", "the key file, in place of the default one", option_text, FIELD(key),
	 .is_path = true},
	{"no-auth", NULL, "let anybody in; both sides must say so", option_switch, FIELD(no_auth)},
	{"encrypt", NULL, "encrypt commands and data (default: on for TCP, off for RDMA)",
	 option_toggle, FIELD(encrypt)},
	{0},
};

int security_check(const struct security_settings *settings, struct error *error)
{
	if (settings->no_auth && settings->key != NULL)
		return error_set(error, -EINVAL,
				 "--key and --no-auth contradict; drop one of them");
	if (settings->no_auth && settings->encrypt == TOGGLE_ON)
		return error_set(error, -EINVAL, "--encrypt needs a key; drop --no-auth");
	return 0;
}

static int suggest_flag(int err, struct error *error)
{
	if (err == -ENOENT || err == -EACCES || err == -EROFS)
		text_append(error->text, sizeof(error->text),
			    " (--key FILE names another key file)");
	return err;
}

int security_load(const struct security_settings *settings, struct keyring **keyring,
		  struct error *error)
{
	*keyring = NULL;
	if (settings->no_auth)
		return 0;
	return suggest_flag(keyring_load(settings->key, keyring, error), error);
}

int security_load_for_server(const struct security_settings *settings, bool may_create,
			     struct keyring **keyring, struct error *error)
{
	*keyring = NULL;
	if (settings->no_auth)
		return 0;
	return suggest_flag(keyring_load_for_server(settings->key, may_create, keyring, error),
			    error);
}
