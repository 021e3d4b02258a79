/* The checks of `doctor` that both programs share, and how their results are printed. */
#pragma once

#include <sys/socket.h>

#include "common/base/util.h"

/* How the checks of `doctor` tell what they have found. */

enum severity {
	SEVERITY_OK,
	SEVERITY_NOTE,
	SEVERITY_WARNING, /* something is slower or missing, but I/O can work */
	SEVERITY_FAILURE,
};

struct findings {
	/* The text is escaped. */
	void (*add)(struct findings *findings, enum severity severity, const char *topic,
		    const char *text);
	bool has_failure;
};

/* A warning or a failure ends with its fix. */
void finding(struct findings *findings, enum severity severity, const char *topic,
	     const char *format, ...) PRINTF_LIKE(4);

/* Prints what `doctor` finds: as it goes, or as one JSON document at the end. */

struct doctor_output {
	struct findings findings;
	bool as_json;
	struct json_object *list;
};

struct doctor_output doctor_output_empty(void);
/* Returns the exit status. */
int doctor_output_finish(struct doctor_output *output);

/* The checks of `doctor` that need no RDMA library. */

void check_memlock(struct findings *findings);
void check_io_uring(struct findings *findings);
/* The nbd and ublk drivers, which only a client needs. */
void check_block_drivers(struct findings *findings);

/* The RDMA part of `doctor`, short of moving data. */

/* Calls each_port() with one address of each port on which a queue pair can be made. */
void rdma_doctor(struct findings *findings,
		 void (*each_port)(struct findings *findings,
				   const struct sockaddr_storage *address));

/* Proves a device's data path with no server: connects to itself, and runs the self-test. */

/* `address` is one of this host's, with an RDMA device behind it. */
void check_loopback(struct findings *findings, const struct sockaddr_storage *address);
