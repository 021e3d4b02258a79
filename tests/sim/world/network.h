/*
 * Transports that give what common/link/link.h promises and no more, and fail the run when their
 * user breaks its rules. Every client host has CABLES_MAX cables to the server.
 */
#pragma once

#include "common/link/link.h"
#include "tests/sim/world/process.h"

enum {
	HOSTS_MAX = 4,
	CABLES_MAX = 3,
};

/* They differ in when a write completes: on TCP, before it has left. */
extern const struct transport sim_rdma_transport, sim_tcp_transport;

/* `written` hears of every write that a link has placed. */
void network_begin(void (*written)(void *data, size_t size));
/* Drops what is still in flight. */
void network_end(void);

/* The server's address on that cable. */
struct address network_address(enum link_kind kind, unsigned cable);

/* What is sent meanwhile arrives afterwards, unless its link gives up first. */
void network_cut(unsigned host, unsigned cable, uint64_t duration);
/* These pick a connection. One direction of it stands still, */
void network_delay_one(uint64_t duration);
/* or one end is told that it broke, while what it sent may linger for that long. */
void network_break_one(uint64_t duration);
