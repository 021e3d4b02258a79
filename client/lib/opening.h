/* The messages that open an export: writes OPEN, and checks and reads EXPORT and OPENED. No I/O. */
#pragma once

#include "client/lib/volume.h"
#include "common/base/toggle.h"
#include "common/wire/wire.h"

/* What a look-up has found. */
struct found_export {
	char name[EXPORT_NAME_BYTES];
	struct id id;
	struct id instance;
	uint64_t size;
	uint32_t block_bytes;
	struct block_limits limits;
	bool is_read_only;
	bool is_rotational;
};

struct open_request {
	struct id session;
	uint64_t generation;
	unsigned path;
	const char *holder;
	bool is_writer;
	bool is_takeover;
	bool excludes_writers;
	struct id lease_token;
	uint64_t run, epoch;
	uint64_t writer_mark;
	uint64_t lease_time;
	struct checkpoint checkpoint;
	enum toggle encrypt;
	bool needs_all_queues;
	unsigned queue_count, queue_depth;
	struct queue_params queue_params;
};

/* Memory of the server's that we may reach. */
struct remote_region {
	uint64_t address;
	uint64_t bytes;
	uint32_t key;
};

/* What the server has agreed to. */
struct opened_export {
	uint64_t features;
	struct id instance, cache;
	uint64_t epoch, size;
	uint64_t writer_mark; /* from the WRITERS before it */
	struct checkpoint checkpoint;
	bool is_encrypted;
	unsigned queue_count;
	struct queue_params queue_params;
	struct id tokens[WIRE_QUEUES_MAX];
	struct remote_region staging[WIRE_QUEUES_MAX];
	char notice[sizeof(((struct wire_opened *)0)->notice)];
};

int opening_read_export(const struct wire_export *message, struct found_export *found,
			struct error *error);
void opening_describe_volume(const struct found_export *found, struct volume *volume);

struct wire_open opening_write_open(const struct open_request *request);

int opening_read_opened(const struct wire_opened *message, size_t size,
			const struct open_request *request, bool is_authenticated,
			struct opened_export *opened, struct error *error);
