/*
 * Checksums of a few small ranges of the export, as this client last wrote or read them. A copy
 * that is older than the last write lacks that write, and another disk lacks all of them. So the
 * client reads these ranges again before it trusts a new instance of the export.
 *
 * A wrong sample would refuse a good resume. So every write that meets a sample renews it, or
 * makes it unknown if the two may have landed in either order. Writes in flight are on record too,
 * and all of that holds at every instruction: a successor can use the table of a killed process.
 * No queue ever waits for another: one that finds the table busy only makes samples unknown.
 */
#pragma once

#include <stdatomic.h>

#include "common/disk.h"
#include "common/wire/records.h"

enum {
	CONTENT_SAMPLES_MAX = 64,
	SAMPLE_BYTES_MAX = 4096,
	SAMPLE_FILTER_SIZE = 4096,
};

struct content_sample {
	_Atomic uint64_t start, end; /* both 0 in a place that is still free */
	/* By the table's clock: when it was made, or a write to it last ended. */
	_Atomic uint64_t changed;
	_Atomic uint64_t known; /* the checksum holds while this equals `changed` */
	uint64_t checksum;
};

struct sent_write {
	_Atomic uint64_t offset;
	_Atomic uint32_t length; /* 0 unless it may still land */
};

/* It has no pointers, so that it can outlive the process. */
struct sample_table {
	_Atomic uint64_t clock;
	struct content_sample samples[CONTENT_SAMPLES_MAX];
	uint32_t write_count;
	struct sent_write writes[]; /* one for each request of each queue */
};

/* One for a session. */
struct sample_set {
	struct sample_table *table;
	bool is_reader;      /* set before the first request */
	atomic_bool is_busy; /* a queue is changing ranges or checksums */
	/* Counts the samples in each stretch of the export, so that most writes need no search. */
	_Atomic uint8_t filter[SAMPLE_FILTER_SIZE];
};

/* One for a queue: it chooses which of its requests to sample. */
struct sampler {
	struct sample_set *samples;
	struct sent_write *writes; /* by tag */
	struct sample_budget {
		uint64_t spent_until;
		unsigned passed_count;
	} write_budget, read_budget;
};

/* What the sampler needs of a request. */
struct sampled_request {
	enum disk_command command;
	unsigned tag;
	uint64_t offset;
	uint32_t length;
	uint64_t sent;   /* by the table's clock */
	bool is_watched; /* it needs sampler_note_end() */
};

/* For the main loop. */

/* Takes over what a predecessor has left in the table, which must have room for `write_count`. */
void samples_init(struct sample_set *samples, struct sample_table *table, uint32_t write_count);
/* For when somebody else may have written. */
void samples_forget(struct sample_set *samples);

/* For a queue's worker. */

/* Before each sending of the request. */
void sampler_note_send(struct sampler *sampler, struct sampled_request *request, uint64_t now);
/* Once it can land no more. `data` is what its range held then, unless it has failed. */
void sampler_note_end(struct sampler *sampler, struct sampled_request *request, bool has_failed,
		      const uint8_t *data);

/* Reads the samples again, over an I/O queue that carries nothing else meanwhile. */
struct sample_check {
	struct expected_read {
		uint64_t offset, checksum;
		uint32_t length;
	} reads[CONTENT_SAMPLES_MAX];
	unsigned count;
	uint64_t clock; /* the table's, when they were copied */
	unsigned depth;
	unsigned round_start, sent_count; /* a round uses each tag once */
	uint64_t awaited_tags;
	unsigned unread_count, different_count;
	uint64_t different_offset; /* one of those */
};

/* While no request is being sent or ended. Returns false if there is nothing to check. */
bool sample_check_init(struct sample_check *check, struct sample_set *samples, unsigned depth);
void sample_check_send(struct sample_check *check, struct packer *packer);
int sample_check_take_reply(struct sample_check *check, const struct wire_reply *reply,
			    const void *payload, struct error *error);

static inline bool sample_check_is_done(const struct sample_check *check)
{
	return check->sent_count == check->count && check->awaited_tags == 0;
}
