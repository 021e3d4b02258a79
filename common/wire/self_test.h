/*
 * The self-test: over a control link, both ends move a pattern between two scratch regions by RDMA
 * READ and WRITE, and compare memory with the CPU. A card that puts data in the wrong place reports
 * success, and reads it back from the same wrong place, so only that comparison can tell.
 * Everything here runs on the main loop.
 */
#pragma once

#include "common/wire/ctrl_msg.h"

struct self_test;

struct self_test_setup {
	struct ctrl_msgs *msgs;
	/*
	 * At most once; the responder hears only of a failure of its own. -EILSEQ means wrong data.
	 * It must not end the test.
	 */
	void (*finished)(void *context, int result, const struct error *error);
	void *context;
};

/* For `doctor`, with the size of a region. */
#define SELF_TEST_PASSED "READs and WRITEs of %s arrive intact, in each layout of memory"

/* Enough to cross a huge page's end, or as much as the memlock limit leaves for two regions. */
uint32_t self_test_bytes(void);

struct self_test *self_test_ask(const struct self_test_setup *setup, enum wire_layout layout,
				uint32_t bytes);
/* Checks a TEST, before the caller sets its bytes aside and answers. */
int self_test_check_request(const struct wire_test *request, struct error *error);
struct self_test *self_test_answer(const struct self_test_setup *setup,
				   const struct wire_test *request);

/* For the messages after TEST. An error is the peer's mistake. */
int self_test_receive(struct self_test *test, enum wire_type type, const void *message,
		      struct error *error);

/*
 * Stops the channel, and frees the test. Close the channel once the group no longer counts it.
 * Harmless on NULL.
 */
void self_test_end(struct self_test *test, struct wait_group *group);
