/*
 * The server's side of the wire: control links and I/O queues, of several clients at once. Input: a
 * byte of settings, then steps as in puppet.h. No input may change the export "ro", reach an export
 * without the key, or keep the server from stopping.
 */
#include <stdlib.h>
#include <string.h>

#include "server/backend/source.h"
#include "server/daemon/settings.h"
#include "tests/fuzz/puppet.h"

enum {
	EXPORT_BYTES = 64 * 1024
};

static struct server server;
static struct troupe troupe;
static link_request_fn *request_link;
static void *listener_context;
static bool has_stopped;

static void forget_listener(struct link_listener *listener, struct wait_group *group)
{
}

static int listen_to_troupe(struct loop *main_loop, const struct sockaddr_storage *socket,
			    link_request_fn *requested, void *context,
			    struct link_listener **listener, struct error *error)
{
	static struct link_listener only = {.destroy = forget_listener};

	request_link = requested;
	listener_context = context;
	*listener = &only;
	return 0;
}

/* No input could guess a token, so an odd number takes one that the server has given out. */
static void connect_puppet(unsigned number)
{
	struct wire_private_data private_data = {.magic = to_le32(WIRE_MAGIC)};
	struct puppet *puppet = troupe_add(&troupe);

	list_for_each(queues, &server.env.joinable, struct conn_queues, node)
		for (unsigned i = 0; i < WIRE_QUEUES_MAX && number % 2 == 1; i++)
			if (id_is_set(&queues->slots[i].token))
				private_data.token = queues->slots[i].token;
	if (puppet != NULL)
		request_link(listener_context, &puppet->link, (const uint8_t *)&private_data);
}

struct served {
	struct export_settings settings;
	struct export_entry entry;
};

static struct backend *add_export(struct served *served, const char *name, const char *rule)
{
	struct export_settings *settings = &served->settings;
	struct export *export;
	struct backend *backend;
	struct error error;

	export_settings_init(settings, name);
	text_copy(settings->source, sizeof(settings->source), "memory:64K");
	settings->data_path = DATA_PATH_ONE_SIDED;

	struct backend_settings backend_settings = export_backend_settings(settings);

	if (access_add_rule(&settings->access, rule, &error) < 0 ||
	    backend_open(&backend_settings, &backend, &error) < 0 ||
	    export_open(&server.env, settings, backend, &export, &error) < 0)
		abort();
	served->entry = (struct export_entry){.settings = settings};
	list_append(&server.exports, &served->entry.node);
	export_start(export, &served->entry);
	return backend;
}

static void on_retired(void *context, int result, const struct error *error)
{
}

static void start_server(bool has_key)
{
	static const struct transport transport = {.listen = listen_to_troupe};
	static struct loop *loop;
	struct error error;

	loop = fuzz_loop();
	server_init(&server,
		    &(struct server_world){.main_loop = loop, .workers = &loop, .worker_count = 1},
		    &(struct server_settings){.keyring = has_key ? fuzz_keyring() : NULL,
					      .max_clients = 3,
					      .limits.buffer_bytes = 32 * MIB});
	server_listen(&server, &transport, NULL, &error);
}

static void note_stop(struct task *task)
{
	has_stopped = true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct task stopped = {.run = note_stop};
	static const uint8_t zeroes[EXPORT_BYTES];
	static struct served exports[2];
	struct input input = {data, size};
	bool has_key = input_byte(&input) & 1;

	troupe = (struct troupe){0};
	has_stopped = false;
	start_server(has_key);
	add_export(&exports[0], "rw", "0.0.0.0/0");

	struct backend *guarded = add_export(&exports[1], "ro", "0.0.0.0/0,ro");

	while (input.size > 0) {
		troupe_step(&troupe, &input, connect_puppet);
		negotiator_for_each(pending, &server.negotiator)
			assert(!has_key || !pending->conn->is_authenticated);
		assert(!has_key || server.env.connected_count == 0);
	}
	assert(memcmp(source_of(guarded)->mapping.base, zeroes, EXPORT_BYTES) == 0);
	export_table_for_each(export, &server.exports)
		export_retire(export, EXPORT_STOPPED, on_retired, NULL);
	server_stop(&server, &stopped);
	troupe_hang_up(&troupe);
	fuzz_loop_wait(SECOND);
	assert(has_stopped && server.env.mem_quota.total.buffer_bytes == 0);
	return 0;
}
