/* Prometheus's text format, which wants all samples of one metric together. */
#pragma once

#include "common/report.h"

struct metrics {
	const char *role;
	json_object *families; /* each name's lines */
};

struct labels {
	char text[2048];
};

void metrics_init(struct metrics *metrics, const char *role);
/* Prints and frees them. */
void metrics_finish(struct metrics *metrics);

/* Returns `labels`, which may be NULL, with one more label. */
struct labels labels_with(const struct labels *labels, const char *name, const char *value);

/* Named rdma_nbd_ROLE_NAME. It is a counter if NAME ends in _total, else a gauge. */
void metrics_add(struct metrics *metrics, const char *name, const char *help,
		 const struct labels *labels, double value);

/* Each of the part's counters, as PREFIXNAME_total. */
void metrics_add_counters(struct metrics *metrics, const char *prefix, const struct labels *labels,
			  json_object *part);
/* Counters, latencies and the oldest request. */
void metrics_add_io(struct metrics *metrics, const struct labels *labels, json_object *part);
