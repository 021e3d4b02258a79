/* For programs that use the library as a stranger would: through its header and shared object. */
#pragma once

#include <err.h>
#include <errno.h>
#include <rdma-nbd.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((size_t)1024)
#define MIB (KIB * KIB)

#define require(condition)                                                                         \
	((condition) ? (void)0                                                                     \
		     : errx(1, "%s:%d: %s; the last error is: %s", __FILE__, __LINE__, #condition, \
			    rdma_nbd_last_error()))
#define ok(call) require((call) >= 0)
/* Each refusal must name a cause and a next step. */
#define refused(call, code) require((call) == -(code) && strstr(rdma_nbd_last_error(), "; "))

/* The targets from the command line, which end with NULL. */
extern char **targets;

/* With the key, state directory and flags of the command line. */
struct rdma_nbd_options default_options(void);
struct rdma_nbd *open_with(struct rdma_nbd_options options);
struct rdma_nbd_info info_of(struct rdma_nbd *handle);
struct rdma_nbd_queue *queue_of(struct rdma_nbd *handle, uint32_t index);
/* Tells the test that it may act now. */
void announce(const char *word);

/* Bytes that depend on the seed and on their place in the export. */
void fill(void *data, size_t length, uint64_t offset, unsigned seed);
bool is_filled(const void *data, size_t length, uint64_t offset, unsigned seed);

enum {
	BATCH_COUNT = 16
};

/* Requests for neighbouring ranges, from `offset` on, whose data lies likewise in `memory`. */
struct batch {
	struct rdma_nbd_request requests[BATCH_COUNT];
	struct rdma_nbd_request *pointers[BATCH_COUNT];
};

void batch_submit(struct batch *batch, struct rdma_nbd_queue *queue, enum rdma_nbd_command command,
		  char *memory, size_t length, uint64_t offset);
/* Each must end once, with `result`. */
void batch_await(struct rdma_nbd_queue *queue, int timeout_ms, int result);
/* Writes a batch, reads it back, and compares. */
void round_trip(struct rdma_nbd_queue *queue, char *memory, size_t length, uint64_t offset,
		unsigned seed);

struct scenario {
	const char *name;
	void (*run)(void);
};

extern const struct scenario io_scenarios[], life_scenarios[];

/* What this thread has had libc do. All 0 under a sanitizer, which has its own stand-ins. */
struct libc_counts {
	size_t copied_bytes, allocations, locks;
};

extern _Thread_local struct libc_counts libc_counts;
