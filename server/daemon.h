/* The server as a process: it puts `struct server` on real threads, backends and listeners. */
#pragma once

#include "common/loop/workers.h"
#include "server/config.h"

/* The names and ids of the exports that `add` or a reload is opening. */
struct arrival_index {
	struct name_index names, ids;
	unsigned count;
};

/* What start-up, live management and reports share. */
struct daemon {
	struct daemon_settings settings;
	const struct config_origin *origin; /* NULL without a config file */
	struct service service;
	struct keyring *keyring;
	struct workers workers;
	struct worker_starter worker_starter;
	struct list further_workers;
	struct server server;

	bool is_ready;
	bool is_awaiting_open; /* start-up is in a pause, which the end of an open may cut short */
	uint64_t since;        /* it started, became ready, or began to stop */
	struct error obstacle; /* what it waits for at start, or why the last reload failed */
	struct task stopped;

	struct arrival_index arrivals;
	struct list config_ops; /* reloads and saves, which run one at a time */
};

/* Runs until it is stopped, and returns the exit status. `origin` may be NULL. */
int daemon_run(const struct daemon_settings *settings, const struct export_settings *exports,
	       unsigned export_count, const struct config_origin *origin);
