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

#include "common/disk/disk.h"
#include "common/wire/records.h"

enum {
	CONTENT_SAMPLES_MAX = 64,
	SAMPLE_BYTES_MAX = 4096,
	SAMPLE_STRETCH_BYTES = 16 * 1024,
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
	struct sent_write *writes;      /* by tag */
	uint64_t next_write, next_read; /* when it may sample one again */
};

/* What the sampler needs of a request. */
struct sampled_request {
	struct sent_write *write; /* its own entry in the table */
	enum disk_command command;
	uint32_t length;
	uint64_t offset;
	uint64_t sent;   /* by the table's clock */
	bool is_watched; /* it needs sampler_note_end() */
};

/* For the main loop. */

/* Takes over what a predecessor has left in the table, which must have room for `write_count`. */
void samples_init(struct sample_set *samples, struct sample_table *table, uint32_t write_count);
/* For when somebody else may have written. */
void samples_forget(struct sample_set *samples);

/* For a queue's worker. Most requests need only the two inline functions at the end of this part.
 */

void sampler_choose(struct sampler *sampler, const struct sampled_request *request, uint64_t now);
void sampler_apply(struct sampler *sampler, const struct sampled_request *request, bool has_failed,
		   const uint8_t *data);

static inline _Atomic uint8_t *sample_filter_entry(struct sample_set *samples, uint64_t offset)
{
	return &samples->filter[offset / SAMPLE_STRETCH_BYTES % SAMPLE_FILTER_SIZE];
}

static inline bool may_meet_sample(struct sample_set *samples, uint64_t offset, uint32_t length)
{
	if (length > WIRE_IO_BYTES_MAX)
		return true;
	for (uint64_t at = round_down(offset, SAMPLE_STRETCH_BYTES); at < offset + length;
	     at += SAMPLE_STRETCH_BYTES)
		if (*sample_filter_entry(samples, at) != 0)
			return true;
	return false;
}

/* Before each sending of the request. */
static inline void sampler_note_send(struct sampler *sampler, struct sampled_request *request,
				     enum disk_command command, uint64_t offset, uint32_t length,
				     uint64_t now)
{
	bool is_read = command == DISK_READ;

	/* Sample the write after a flush, which is often a journal's commit. */
	if (command == DISK_FLUSH)
		sampler->next_write = min_u64(sampler->next_write, now);
	request->is_watched = is_read ? now >= sampler->next_read : disk_command_modifies(command);
	if (!request->is_watched)
		return;
	request->command = command;
	request->offset = offset;
	request->length = length;
	if (is_read || now >= sampler->next_write)
		sampler_choose(sampler, request, now);
	if (!is_read) {
		atomic_store_explicit(&request->write->offset, offset, memory_order_relaxed);
		atomic_store_explicit(&request->write->length, length, memory_order_release);
	}
	request->sent = sampler->samples->table->clock;
}

/* Once it can land no more. `data` is what its range held then, unless it has failed. */
static inline void sampler_note_end(struct sampler *sampler, struct sampled_request *request,
				    bool has_failed, const uint8_t *data)
{
	request->is_watched = false;
	if (may_meet_sample(sampler->samples, request->offset, request->length))
		sampler_apply(sampler, request, has_failed, data);
	atomic_store_explicit(&request->write->length, 0, memory_order_release);
}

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
