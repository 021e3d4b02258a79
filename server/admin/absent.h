/* Keeps trying to open the configured exports that could not be opened at start. */
#pragma once

#include "server/daemon.h"

/* Copies the settings. */
void absent_add(struct daemon *daemon, const struct export_settings *settings, int code,
		const struct error *reason);
void absent_log(const struct absent_export *absent);
/* Frees it, and closes what a try that is under way may open. */
void absent_drop(struct absent_export *absent);
void absent_drop_all(struct daemon *daemon);
/* For a reload: each takes its new settings, or is dropped if it has none. */
void absent_apply_config(struct daemon *daemon, const struct config *config);
