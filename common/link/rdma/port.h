/* The state of a device's port. Firmware refuses a queue pair on a bad one with no reason given. */
#pragma once

#include <rdma/rdma_cma.h>

#include "common/base/error.h"

/* Fails unless the port is active. */
int port_query(struct ibv_context *verbs, uint8_t number, struct ibv_port_attr *port,
	       struct error *error);
/* Fails unless the id's port is active and can carry its path. Gives the path's MTU. */
int port_check(const struct rdma_cm_id *id, uint32_t *mtu, struct error *error);

/* 0 for a code that is not known. */
uint32_t mtu_bytes(unsigned code);
