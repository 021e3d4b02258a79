/*
 * Applies a reloaded config to a running server. A setting that cannot change live gets a note. If
 * applying only the rest could admit a client that neither the old file nor the new one admits,
 * the whole reload is refused.
 */
#pragma once

#include "server/admin/admin_op.h"

int apply_config_check_daemon(const struct daemon *daemon, const struct daemon_settings *settings,
			      struct error *error);
int apply_config_check_export(const struct export *export, const struct export_settings *settings,
			      struct error *error);

/* After those checks, these cannot fail. */
void apply_config_daemon(struct admin_op *op, const struct daemon_settings *settings);
void apply_config_export(struct admin_op *op, struct export *export,
			 const struct export_settings *settings);

/* Takes the keyring, which is NULL with --no-auth. Dismisses all whom keys or rules now refuse. */
void apply_config_keyring(struct daemon *daemon, struct keyring *keyring);
