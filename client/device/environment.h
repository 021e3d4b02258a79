/* Frees the client of a device from what it has inherited, or warns where it cannot. */
#pragma once

#include "client/process.h"
#include "client/settings.h"
#include "common/cli/config/config_file.h"

/* Makes the settings' paths absolute, for a successor too, and moves to "/". */
void environment_leave_directory(struct client_settings *settings, struct process *process,
				 struct config_files *texts);
/* Warns if systemd will end this process along with the job that started it. */
void environment_check_control_group(void);
/* Keeps a killed client from waiting for its own device while it exits. */
void environment_hold_mount_namespace(void);
