/* The last step of a reload, which cannot fail. What cannot change becomes a note. */
#pragma once

#include "server/manage/change.h"

void adopt_daemon_settings(struct change *change, const struct daemon_settings *settings);
/* `former` is what the config file said of it before, or NULL. */
void adopt_export_settings(struct change *change, struct export *export,
			   const struct export_settings *settings,
			   const struct export_settings *former);

/* Takes the keyring, which is NULL with --no-auth. Dismisses all whom keys or rules now refuse. */
void adopt_keyring(struct daemon *daemon, struct keyring *keyring);
