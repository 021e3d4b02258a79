/*
 * One try of a path: a control connection, and an I/O queue for each queue, all in one protection
 * domain. It fails as a whole. It decides nothing: it reports what the server says, and waits.
 */
#pragma once

#include "client/session/ctrl_conn.h"
#include "client/session/io_queue.h"
#include "client/session/volume.h"
#include "common/base/util.h"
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
	bool is_takeover, is_handover;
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

void opening_describe_volume(const struct found_export *found, struct volume *volume);

struct client_conn;

/* Called on the main loop, with the number of the connection's path. */
struct client_conn_events {
	/* Whether the session has yet to choose its export, so that every address is asked. */
	bool (*is_choosing)(void *context);
	/* An error from these two fails the connection. After found(), it waits to be opened. */
	int (*found)(void *context, unsigned path, const struct found_export *found,
		     struct error *error);
	int (*opened)(void *context, const struct open_request *request,
		      const struct opened_export *opened, struct error *error);
	/* Returns whether samples must be read before it is up. If so, checked() judges them. */
	bool (*plan_check)(void *context, struct sample_check *check);
	int (*checked)(void *context, const struct sample_check *check, struct error *error);
	void (*up)(void *context, unsigned path);

	void (*pong)(void *context, uint64_t export_size);
	void (*checkpoint)(void *context, const struct checkpoint *checkpoint);
	void (*writer_mark)(void *context, uint64_t mark);
	void (*fenced)(void *context, uint64_t generation);
	void (*lease_freed)(void *context);
	/* A reply has told of lost writes. That holds whatever has become of the connection. */
	void (*writes_lost)(void *context, int code, const struct error *error);
	void (*buffers_updated)(void *context);

	/* At most once, and not after client_conn_close(). It is closing by then. */
	void (*failed)(void *context, unsigned path, int code, const struct error *error);
	/* Last. Its links and regions are gone, but its I/O queues may still hold requests. */
	void (*closed)(void *context, unsigned path);
};

/* What the pointers lead to outlives the connection. */
struct client_conn_setup {
	struct loop *main_loop;
	unsigned path;
	struct destination *destination;
	const char *export_name;
	struct queue *queues;
	const struct buffer_table *buffers;
	const struct client_conn_events *events;
	void *context;
};

/* Of a connection that is up. */
struct client_conn_info {
	const char *data_path;
	const char *why_staged; /* the server's; may be empty */
	bool is_encrypted;
	unsigned queue_count;
	const struct link_info *link;
	const char *notice; /* the server's; may be empty */
};

struct client_conn *client_conn_start(const struct client_conn_setup *setup,
				      uint64_t connect_timeout);
void client_conn_close(struct client_conn *conn);
/* Frees a closed one. Its requests go back to their queues, to be sent again. */
void client_conn_release(struct client_conn *conn);

bool client_conn_awaits_open(const struct client_conn *conn);
void client_conn_open(struct client_conn *conn, const struct open_request *request);
void client_conn_set_heartbeat(struct client_conn *conn, struct heartbeat heartbeat);

/* For one that is up. */

void client_conn_ask_for_fence(struct client_conn *conn, uint64_t generation);
/* Tells the server of its one-sided transfers now, and not with the next heartbeat. */
void client_conn_report_usage(struct client_conn *conn);
void client_conn_free_lease(struct client_conn *conn);
/* Tells the server that a successor will come, so that it does not warn of the loss. */
void client_conn_announce_restart(struct client_conn *conn);
bool client_conn_awaits_pong(const struct client_conn *conn);
struct client_conn_info client_conn_info(const struct client_conn *conn);

/* Follows a change of the buffer table. -EINPROGRESS means that an event will follow. */
int client_conn_update_buffers(struct client_conn *conn, struct error *error);

/* These hold to the end of its life. */

/* How long the transport took to connect, or 0 if it has not. */
uint64_t client_conn_connect_time(const struct client_conn *conn);
uint64_t client_conn_generation(const struct client_conn *conn);
bool client_conn_was_opened(const struct client_conn *conn);
/* If so, the server may be working on its requests, until it has been fenced. */
bool client_conn_was_up(const struct client_conn *conn);
