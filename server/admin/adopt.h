/*
 * Takes a reloaded config into a running server. What cannot change becomes a note, unless the rest
 * would then let in a client whom neither the old file nor the new one admits.
 */
#pragma once

#include "server/admin/change.h"

int adopt_check_daemon(const struct daemon *daemon, const struct daemon_settings *settings,
		       struct error *error);
int adopt_check_export(const struct export *export, const struct export_settings *settings,
		       struct error *error);

/* After those checks, these cannot fail. */
void adopt_daemon_settings(struct change *change, const struct daemon_settings *settings);
void adopt_export_settings(struct change *change, struct export *export,
			   const struct export_settings *settings);

/* Takes the keyring, which is NULL with --no-auth. Dismisses all whom keys or rules now refuse. */
void adopt_keyring(struct daemon *daemon, struct keyring *keyring);
