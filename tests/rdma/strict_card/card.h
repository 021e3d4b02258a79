/*
 * A library for LD_PRELOAD that makes Soft-RoCE as strict as hardware, and fails on demand. It
 * aborts the program that breaks a rule. docs/dev/testing.md lists the rules and the profiles.
 */
#pragma once

#include <rdma/rdma_cma.h>

#include "common/base/list.h"

/* Chosen by name, with commas, in $STRICT_CARD. */
enum profile {
	PROFILE_SMALL_BUDGET,
	PROFILE_NO_TINY_QUEUES,
	PROFILE_NO_INLINE,
	PROFILE_ONE_SGE,
	PROFILE_ONE_READ,
	PROFILE_LOWERED_DEPTH,
	PROFILE_NO_SENDS_AFTER_ERROR,
	PROFILE_IWARP,
	PROFILE_REFUSES_RC,
	PROFILE_SLOW_FIRMWARE,
	PROFILE_INTEL,
	PROFILE_MLX4,
	PROFILE_MLX4_LARGE_PAGES,
	PROFILE_IGNORED_IOVA,
	PROFILE_IGNORED_INLINE,
	PROFILE_ZERO_GUID,
	PROFILE_REPORTED_MR_LIMIT,
	PROFILE_HIDDEN_MR_LIMIT,
	PROFILE_ROUNDS_READS_UP,
	PROFILE_ODD_READ_LIMIT,
	PROFILE_PINNED_QUEUES,
	PROFILE_UNOPENABLE,
	PROFILE_MELLANOX,
	PROFILE_THREAD_DOMAINS,
	PROFILE_HNS,
	PROFILE_PORT_MAPPER,
	PROFILE_LOST_ACKS,
	PROFILE_COUNT
};

enum order {
	ORDER_NONE,
	ORDER_CHANGE_ADDRESS,
	ORDER_REMOVE_DEVICE,
	ORDER_RESTORE_DEVICE,
	ORDER_MOVE_ADDRESS,
};

/* The file $STRICT_CARD_PANEL, shared with tests/e2e/harness/strict_card.py. */
struct panel {
	uint32_t order;          /* cleared once the program has had all its events */
	uint32_t fail_countdown; /* the call that takes it to 0 fails */
	char fail_name[32];
	struct {
		char name[28];
		uint32_t count;
	} tallies[64];
};

enum object_kind {
	OBJECT_ID,
	OBJECT_PD,
	OBJECT_TD,
	OBJECT_PARENT_DOMAIN,
	OBJECT_MR,
	OBJECT_CHANNEL,
	OBJECT_CQ,
	OBJECT_QP,
};

/* A request that holds a slot of the send queue. */
struct send {
	uint64_t id;
	unsigned key_count; /* of a WRITE's gather list */
	uint32_t keys[32];
};

/* Our record of one of the program's objects. */
struct object {
	enum object_kind kind;
	void *real;
	const void *parents[2]; /* which must outlive it */
	bool is_dead;           /* its device has been removed */
	struct list node;
	union {
		struct {
			bool has_event;
			bool is_left_behind; /* its address has moved to another device */
			bool awaits_answer;  /* to its connect */
			struct rdma_cm_id *bell;
			struct rdma_cm_event event;
		} id;
		struct {
			uint64_t iova;
			uintptr_t address;
			unsigned access;
		} mr;
		struct {
			struct ibv_qp_cap cap;
			struct send *sends; /* a ring of max_send_wr */
			uint64_t sends_posted, sends_freed;
			uint32_t receive_count, receive_key;
			struct ibv_mr *pinned;
			bool has_failed, must_listen_first;
		} qp;
	};
};

extern struct panel *panel;
extern struct list objects;
extern bool is_device_removed, has_address_moved;

bool has_profile(enum profile profile);
void require(bool condition, const char *format, ...) PRINTF_LIKE(2);

/* Holds the one lock to the end of the scope. */
#define LOCKED() __attribute__((cleanup(card_unlock), unused)) int locked = card_lock()
int card_lock(void);
void card_unlock(const int *locked);
/* Whether one of the real libraries is calling, and not the program. */
bool is_nested(void);
/* Whether this thread is within any of our calls. */
bool is_in_library(void);

/* The same, for a call that can wait for firmware or the network. */
#define SLOW_CALL()                                                                                \
	LOCKED();                                                                                  \
	check_thread(__func__)
void check_thread(const char *call);

#define REAL(function) ((__typeof__(&(function)))real_function(#function))
void *real_function(const char *name);

/* Counts an occurrence, and tells whether it is the one to fail. Then errno is set. */
bool should_fail(const char *name);
/* Counts what the program has asked for, if this is a card that would gain by it. */
void tally_wish(const char *name);

struct object *object_add(enum object_kind kind, void *real, const void *parent, const void *other);
struct object *object_of(const void *real);
/* Checks the order of teardown, and returns the errno that the destroying call is to report. */
int object_remove(const void *real, const char *call);

/* events.c */

void drop_bell(struct object *id);

/* memory.c */

enum {
	MR_LIMIT_BYTES = 16 << 20,
	ODD_READ_LIMIT = 63,
};

/* Charges the memlock limit as ConnectX does for a queue pair. False if that is too low. */
bool pin_queues(struct object *qp, struct ibv_pd *pd);
void unpin_queues(struct object *qp);

/* thread_domains.c */

void thread_domains_offer(struct ibv_context *verbs);
/* For a new queue pair, which is not yet on record. */
void thread_domains_check(const struct ibv_pd *pd);

/* traffic.c */

/* Whether the card could still read the region for a WRITE. */
bool traffic_may_reread(const struct ibv_mr *mr);
/* Takes over the verbs that are inline calls through the context. */
void traffic_intercept(struct ibv_context *verbs);
