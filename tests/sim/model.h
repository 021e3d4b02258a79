/*
 * The promises, checked from outside: the model sees what applications ask and get, what lands on
 * the medium, and the faults. It knows nothing of the protocol.
 */
#pragma once

#include "common/disk/disk.h"
#include "tests/sim/world/medium.h"

enum {
	OPERATION_BLOCKS_MAX = 12
};

/* One run of a client program. */
struct life {
	/* Given to model_begin_life(). */
	char name[16];
	unsigned host;
	bool is_writer, is_takeover, excludes_writers;
	uint64_t timeout;
	struct life *resumed; /* the run whose session it carries on, or NULL */

	/* Times; FOREVER until it happens. */
	uint64_t began, became_ready, ended;
	uint64_t doomed; /* no operation submitted later may succeed */
	const char *doom;

	uint64_t overwritten;    /* when a writer's data first landed under this reader */
	uint64_t last_served;    /* when the latest successful operation was submitted */
	bool is_excused;         /* it may fail, and lose its lease */
	bool may_fear_loss;      /* it may fail */
	bool may_doubt_contents; /* data that it has seen may be gone */
	bool has_landed, is_superseded, is_leaving, has_failed;
};

struct operation {
	struct life *life;
	unsigned number;
	enum disk_command command;
	bool is_fua;
	unsigned first_block, block_count;
	uint64_t submitted;
	moment oldest[OPERATION_BLOCKS_MAX]; /* that a read may give each block as of */
	uint64_t acknowledged;               /* FOREVER unless it has succeeded */
	bool is_flushed;
	moment landed[OPERATION_BLOCKS_MAX]; /* when each block first did; 0 if not, or lost since
					      */
	bool has_lost_block;
};

void model_begin(uint32_t block_bytes, uint32_t block_count, unsigned writers);

struct life *model_begin_life(const struct life *given);
void model_ready(struct life *life);
void model_failed(struct life *life, const char *why);
/* For a start that has failed. */
void model_refused(struct life *life, const char *why);
void model_end_life(struct life *life);

/* Fills in the data of a write. */
struct operation *model_submit(struct life *life, struct disk_op *op);
void model_complete(struct operation *operation, const struct disk_op *op, int result);
/* For when all that it has had acknowledged must be durable. */
void model_expect_durable(const struct life *life, const char *when);

/* Faults. */

/* Lets every client that is running now fail. */
void model_excuse_all(void);
/* The same for those that may hold writes that they have not seen flushed. */
void model_excuse_unflushed(void);
/* Loses some of what is not durable. */
void model_lose_cache(void);
/* The export is opened anew, so a flush may succeed whatever went to dropped pages. */
void model_forget_orphans(void);
void model_replace_export(void);
/* Somebody has changed the image, and the session of `witness`, if any, must notice. */
void model_change_contents(struct life *witness);
/* The server no longer knows who has written. */
void model_lose_state(void);
/* The server's history no longer has what this run has seen. */
void model_fork_history(struct life *life);
/* Whether it has submitted a write after that time, and had it acknowledged. */
bool model_has_written_since(const struct life *life, uint64_t time);
