/* Questions to a server that open no export. Each runs the main loop until it has its answer. */
#pragma once

#include "client/session/ctrl_conn.h"
#include "common/wire/self_test.h"

/* Calls each() for every export that we may open. Keeps trying to connect for `wait`. */
int discovery_list(struct loop *main_loop, struct destination *destination, uint64_t wait,
		   void (*each)(void *context, const struct wire_export *export), void *context,
		   struct error *error);

struct echo_report {
	struct link_info info;
	uint64_t bytes; /* moved each way, and compared */
	uint64_t transfer_time;
	uint64_t round_trip; /* the median, of small messages */
};

int discovery_echo(struct loop *main_loop, struct destination *destination,
		   struct echo_report *report, struct error *error);

/* Gives -EAGAIN if the server has no room. */
int discovery_self_test(struct loop *main_loop, struct destination *destination,
			enum wire_layout layout, struct error *error);
