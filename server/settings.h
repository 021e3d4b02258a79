/* The server's options: those of the process, and those of an export. */
#pragma once

#include "common/cli/security.h"
#include "common/cli/service.h"
#include "server/server.h"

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
	const char *cpus; /* NULL for the default */
	struct security_settings security;
	struct service_settings service;
};

extern const struct option_spec daemon_options[], export_options[];

#define PIN_BUDGET_DEFAULT UINT64_MAX
#define DAEMON_SETTINGS_DEFAULT                                                                    \
	((struct daemon_settings){.max_clients = SERVER_CLIENTS_DEFAULT,                           \
				  .pin_budget = PIN_BUDGET_DEFAULT})
#define DAEMON_OPTION_GROUPS(settings)                                                             \
	{daemon_options, (settings)}, {security_options, &(settings)->security},                   \
	{                                                                                          \
		service_options, &(settings)->service                                              \
	}

/* For settings that may be NULL. */
static inline bool texts_differ(const char *a, const char *b)
{
	return a == NULL || b == NULL ? a != b : strcmp(a, b) != 0;
}

void export_settings_init(struct export_settings *settings);
/* Whether `set` can change it. */
bool export_option_is_live(const char *name);

/* Reads [NAME=]SOURCE, which it cuts in two and borrows. */
int export_settings_take_operand(struct export_settings *settings, char *operand,
				 struct error *error);
int export_name_check(const char *name, struct error *error);

void daemon_settings_fill_in(struct daemon_settings *settings);
bool daemon_settings_use_rdma(const struct daemon_settings *settings);

/* These find settings that contradict each other. A failure is wrong usage. */

int settings_check(const struct daemon_settings *daemon, const struct export_settings *exports,
		   unsigned export_count, struct error *error);
/* One export against the server. */
int settings_check_export(const struct daemon_settings *daemon,
			  const struct export_settings *export, struct error *error);
/* Each export against the server and the others. On failure, `culprit` is its index. */
int settings_check_exports(const struct daemon_settings *daemon,
			   const struct export_settings *exports, unsigned count, unsigned *culprit,
			   struct error *error);
