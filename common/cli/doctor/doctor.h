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

struct check_results {
	/* The text is escaped. */
	void (*add)(struct check_results *results, enum severity severity, const char *topic,
		    const char *text);
	bool has_failure;
};

/* A warning or a failure ends with its fix. */
void add_result(struct check_results *results, enum severity severity, const char *topic,
		const char *format, ...) PRINTF_LIKE(4);

/* Prints what `doctor` finds: as it goes, or as one JSON document at the end. */

struct doctor_output {
	struct check_results results;
	bool as_json;
	struct json_object *list;
};

struct doctor_output doctor_output_empty(void);
/* Returns the exit status. */
int doctor_output_finish(struct doctor_output *output);

/* The checks of `doctor` that need no RDMA library. */

void check_memlock(struct check_results *results);
void check_io_uring(struct check_results *results);
/* The nbd and ublk drivers, which only a client needs. */
void check_block_drivers(struct check_results *results);

/* The RDMA part of `doctor`, short of moving data. */

/* Calls each_port() with one address of each port on which a queue pair can be made. */
void rdma_doctor(struct check_results *results,
		 void (*each_port)(struct check_results *results,
				   const struct sockaddr_storage *address));

/* Proves a device's data path with no server: connects to itself, and runs the self-test. */

/* `address` is one of this host's, with an RDMA device behind it. */
void check_loopback(struct check_results *results, const struct sockaddr_storage *address);
