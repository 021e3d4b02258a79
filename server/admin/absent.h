/* Opens configured exports in the background, and keeps trying those that cannot be opened. */
#pragma once

#include "server/daemon.h"

/* Copies the settings. Follow it with absent_try(). */
struct absent_export *absent_add(struct daemon *daemon, const struct export_settings *settings);
/* Starts a try now, unless one is under way. One that succeeds starts the export and frees this. */
void absent_try(struct absent_export *absent);
bool absent_is_trying(const struct absent_export *absent);
void absent_log(const struct absent_export *absent);
/* Frees it, and closes what a try that is under way may open. */
void absent_drop(struct absent_export *absent);
void absent_drop_all(struct daemon *daemon);
/* For a reload: each takes its new settings, or is dropped if it has none. */
void absent_apply_config(struct daemon *daemon, const struct config *config);
