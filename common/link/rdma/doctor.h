/* The RDMA part of `doctor`, short of moving data. */
#pragma once

#include <sys/socket.h>

#include "common/findings.h"

/* Calls each_port() with one address of each port on which a queue pair can be made. */
void rdma_doctor(struct findings *findings,
		 void (*each_port)(struct findings *findings,
				   const struct sockaddr_storage *address));
