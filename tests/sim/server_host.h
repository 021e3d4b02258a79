/* The server's machine: it runs the real server, and starts it again after every end. */
#pragma once

#include "server/daemon/server.h"
#include "tests/sim/world/backend.h"
#include "tests/sim/world/state_store.h"

#define EXPORT_NAME "disk"
#define OTHER_EXPORT_NAME "other"

struct server_plan {
	struct backend_pinning pinning;
	uint64_t pin_budget_bytes;
	unsigned writers;
	uint64_t buffer_bytes;
	bool has_key;
	enum toggle encrypt;
	/* The state directory is now as it was at that time. */
	void (*state_restored)(uint64_t copied);
	void (*roll_back)(void);
};

/* What else happens while the server is down. */
enum mishap {
	MISHAP_NONE,
	MISHAP_REBOOT,
	MISHAP_OTHER_FILE,
	MISHAP_ROLLED_BACK, /* the image alone */
	MISHAP_STATE_LOST,
	MISHAP_STATE_FORKED, /* it changes places with its copy; without one, it is copied */
};

/* A copy for the current process, or NULL for --no-auth. */
struct keyring *cluster_keyring(void);

void server_host_begin(const struct server_plan *plan);
/* Stops the server for good. */
void server_host_retire(void);
bool server_host_is_down(void);
bool server_host_is_volatile(void);
void server_host_end(void);
/* For each RDMA WRITE that lands, on any host. */
void server_host_note_remote_write(void *data, size_t size);

/* Faults. Those that need a running server do nothing without one. */

void server_host_restart(enum ending ending, enum mishap mishap, uint64_t downtime);
/* Removes the export and adds it again. */
void server_host_reopen_export(void);
void server_host_stall(uint64_t duration, bool is_one_thread);
void server_host_slow_disk(uint64_t duration);
void server_host_fail_next_sync(void);
void server_host_evict_somebody(void);
/* Sets rate limits, which recalls all grants; or lifts them. */
void server_host_switch_cpu(void);
/* Another program has the source open for that long, and may drop its pages. */
void server_host_share_source(uint64_t duration);
void server_host_press_memory(uint64_t duration);
/* No save works for that long, or until the export is opened again. */
void server_host_fill_state_directory(uint64_t duration);
void server_host_copy_state(void);
/* One that nobody must open, until the server ends. */
void server_host_add_other_export(void);

bool server_host_needs_cpu(void);
/* From now until the next switch or start, a one-sided write fails the run. */
void server_host_expect_no_grants(void);
uint64_t server_host_pinned_bytes(void);
/* What the budget and the free memory allow now; UINT64_MAX for an export that pins everything. */
uint64_t server_host_pinnable_bytes(void);

/* Ends the disk's faults, as an operator would. */
void server_host_repair(void);
bool server_host_is_healthy(void);
