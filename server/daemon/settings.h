/* The options of the server's process. Those of an export are in server/export/settings.h. */
#pragma once

#include "common/cli/security.h"
#include "common/cli/service.h"
#include "server/daemon/server.h"

enum {
	DAEMON_EXPORTS_MAX = 1024
};

struct listen_addresses {
	struct address addresses[SERVER_LISTENERS_MAX];
	unsigned count; /* 0 means RDMA on every address */
};

struct daemon_settings {
	struct listen_addresses listen;
	unsigned worker_count; /* 0 for the default */
	unsigned max_clients;
	uint64_t max_buffers; /* 0 for the default */
	uint64_t pin_budget;
	enum toggle poll;
	bool prints_json;
	const char *cpus; /* NULL for the default */
	struct security_settings security;
	struct service_settings service;
};

extern const struct option_spec daemon_options[];

#define PIN_BUDGET_DEFAULT UINT64_MAX
#define DAEMON_SETTINGS_DEFAULT                                                                    \
	((struct daemon_settings){.max_clients = SERVER_CLIENTS_DEFAULT,                           \
				  .pin_budget = PIN_BUDGET_DEFAULT})
#define DAEMON_OPTION_GROUPS(settings)                                                             \
	{daemon_options, (settings)}, {security_options, &(settings)->security},                   \
	{                                                                                          \
		service_options, &(settings)->service                                              \
	}

void daemon_settings_fill_in(struct daemon_settings *settings);
bool daemon_settings_use_rdma(const struct daemon_settings *settings);

/* Finds settings of an export that contradict each other, or the server's. */
int daemon_settings_check_export(const struct daemon_settings *daemon,
				 const struct export_settings *export, struct error *error);
