/*
 * Connection manager ids. Each has an event channel of its own, so that the wait for one holds up
 * no other. librdmacm calls the card's firmware even to fetch an event, so all of these may block
 * and belong in the blocking pool, except cm_has_event().
 */
#pragma once

#include <rdma/rdma_cma.h>
#include <sys/socket.h>

#include "common/base/error.h"
#include "common/base/list.h"

/* A copy of an event that has been acknowledged, so that its id may be destroyed. */
struct cm_event {
	enum rdma_cm_event_type type;
	int status;
	struct rdma_cm_id *id; /* a new one, for a connection request */
	uint8_t initiator_depth, responder_resources;
	size_t data_size;
	uint8_t data[UINT8_MAX]; /* zeroes follow data_size */
};

int cm_create(struct rdma_cm_id **id, struct error *error);
/* Moves the id of a connection request off its listener's channel. */
int cm_adopt(struct rdma_cm_id *id, struct error *error);
/* For one that was created or adopted. Harmless on NULL. Sets *id to NULL. */
void cm_destroy(struct rdma_cm_id **id);

bool cm_has_event(const struct rdma_cm_id *id);
/* Gives -EAGAIN if none comes within the time-out. */
int cm_fetch_event(struct rdma_cm_id *id, int timeout_ms, struct cm_event *event);

struct device_port {
	char device[IBV_SYSFS_NAME_MAX];
	uint8_t number;
};

/* For an id that has a device. */
struct device_port cm_port_of(const struct rdma_cm_id *id);
bool cm_is_same_port(const struct device_port *a, const struct device_port *b);
/*
 * Where a local address belongs now, found by binding a throw-away id, which works on every fabric.
 * Gives -ENXIO for a device that librdmacm cannot use because its node GUID is 0.
 */
int cm_find_port(const struct sockaddr_storage *address, struct device_port *port);
/* An address of this host that has an RDMA device, IPv4 for choice. AF_UNSPEC if there is none. */
struct sockaddr_storage cm_find_any_address(void);

/*
 * iWARP connects that we have given up. The kernel cannot cancel one, so it keeps its thread and
 * its pinned memory until TCP gives up, minutes later. The list is for the whole process.
 */

struct abandoned {
	struct list node;
	const struct sockaddr_storage *peer; /* NULL unless it has been added */
	uint64_t since;
};

void abandoned_add(struct abandoned *connect, const struct sockaddr_storage *peer, uint64_t now);
void abandoned_remove(struct abandoned *connect);

/* On a card, exit() and execve() wait for these too. */
bool abandoned_connects_exist(void);

/* How long a new connect to that host must wait, so that only a few such ever pile up. */
uint64_t abandoned_backoff(const struct sockaddr_storage *peer, uint64_t now);
