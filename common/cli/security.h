/* --key, --no-auth and --encrypt, which both programs share. */
#pragma once

#include "common/auth/keyring.h"
#include "common/cli/options.h"

struct security_settings {
	const char *key;
	bool no_auth;
	enum toggle encrypt;
};

extern const struct option_spec security_options[];

/* A failure is wrong usage. */
int security_check(const struct security_settings *settings, struct error *error);

/* *keyring is NULL with --no-auth. */
int security_load(const struct security_settings *settings, struct keyring **keyring,
		  struct error *error);
int security_load_for_server(const struct security_settings *settings, bool may_create,
			     struct keyring **keyring, struct error *error);
