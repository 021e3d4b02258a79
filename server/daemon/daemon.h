/* The server as a process: it puts `struct server` on real threads, backends and listeners. */
#pragma once

#include "common/loop/workers.h"
#include "server/daemon/record.h"

struct daemon {
	struct daemon_settings settings;
	struct service service;
	struct state_directory spare_state;
	struct workers workers;
	struct worker_starter worker_starter;
	struct list further_workers;
	struct server server;
	struct manager manager;

	uint64_t since; /* it started, became ready, or began to stop */
	int start_result;
	struct error start_error;
	struct task stopped;
};

/* Runs until it is stopped, and returns the exit status. */
int daemon_run(struct config *config);

/* report.c */
json_object *daemon_report(struct daemon *daemon);
/* Its key file, the keys in use, and the exports that any key opens. */
json_object *daemon_report_keys(struct daemon *daemon);
