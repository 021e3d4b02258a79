/* The server as a process: it puts `struct server` on real threads, backends and listeners. */
#pragma once

#include "common/loop/workers.h"
#include "server/config.h"

enum {
	DAEMON_EXPORTS_MAX = 1024
};

struct daemon {
	struct daemon_settings settings;
	struct service service;
	struct keyring *keyring;
	struct workers workers;
	struct server server;
	bool is_ready;
	uint64_t since;        /* it started, became ready, or began to stop */
	struct error obstacle; /* what it waits for at start, or why the last reload failed */
	struct task stopped;

	const struct config_origin *origin; /* NULL without a config file */
	struct list admin_ops, reloads;
};

/* Runs until it is stopped, and gives the exit status. `origin` may be NULL. */
int daemon_run(const struct daemon_settings *settings, const struct export_settings *exports,
	       unsigned export_count, const struct config_origin *origin);

void daemon_fill_in_defaults(struct daemon_settings *settings);

/*
 * Blocks, and may run on any thread. Check the access rules before it, and follow it with
 * export_start(). Fails as store_open() does.
 */
int daemon_open_export(struct daemon *daemon, const struct export_settings *settings,
		       struct export **export, struct error *error);

bool daemon_listens_on_rdma(const struct daemon *daemon);

/* banner.c: what people need to know of an export. */

/* A target by which a client reaches it. */
void banner_target(const struct daemon *daemon, const struct export *export, char *target,
		   size_t size);
void banner_log(const struct daemon *daemon, const struct export *export);
void banner_log_listeners(const struct daemon *daemon);
