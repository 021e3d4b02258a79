/* Frees a long-running client from what it has inherited, or warns where it cannot. */
#pragma once

#include "client/process.h"
#include "client/settings.h"
#include "common/cli/config/config_file.h"

/*
 * Makes the settings' paths absolute, for a successor too, and moves to "/". `socket` points to the
 * value of --socket, or is NULL. The new paths belong to `texts`.
 */
void environment_leave_directory(struct client_settings *settings, const char **socket,
				 struct process *process, struct config_files *texts);
/* Warns if systemd will end this process along with the job that started it. Recommends `unit`. */
void environment_check_control_group(const char *unit);
/* Keeps a killed client from waiting for its own device while it exits. */
void environment_hold_mount_namespace(void);
