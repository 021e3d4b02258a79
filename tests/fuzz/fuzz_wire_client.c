/*
 * The client's side of the wire, across reconnects. Input: a byte of settings, then steps as in
 * puppet.h. Whatever the server says, each operation completes exactly once, the client can stop,
 * and a client with a key never starts.
 */
#include <netinet/in.h>
#include <stdlib.h>

#include "client/session/session.h"
#include "tests/fuzz/puppet.h"

static const struct disk_op examples[] = {
	{.command = DISK_READ, .length = 100},
	{.command = DISK_WRITE, .length = 64 * KIB},
	{.command = DISK_EXTENTS, .length = 8 * KIB, .extent_count = 4},
	{.command = DISK_FLUSH},
	{.command = DISK_READ, .length = 64 * KIB},
};

static struct run {
	struct troupe troupe;
	unsigned connected_count;
	struct client_session *session;
	struct disk_op ops[ARRAY_LENGTH(examples)];
	unsigned pending_count;
	bool has_key, has_stopped;
} run;

static int resolve(const struct address *address, struct resolved *resolved, struct error *error)
{
	*resolved = (struct resolved){1, {{.ss_family = AF_INET}}};
	return 0;
}

static void finish_connecting(struct task *task)
{
	while (run.connected_count < run.troupe.count) {
		const struct puppet *puppet = &run.troupe.puppets[run.connected_count++];

		if (puppet->state == PUPPET_CONNECTED)
			puppet->setup.owner->connected(puppet->setup.context);
	}
}

static int connect_puppet(struct loop *main_loop, const struct link_route *route,
			  const uint8_t private_data[LINK_PRIVATE_DATA_BYTES],
			  const struct link_setup *setup, struct link **link, struct error *error)
{
	static struct task connected = {.run = finish_connecting};
	struct puppet *puppet = troupe_add(&run.troupe);

	if (puppet == NULL)
		return error_set(error, -ECONNREFUSED, "no link is left");
	*link = &puppet->link;
	loop_defer(main_loop, &connected);
	return link_accept(*link, setup, error);
}

static int save_nothing(struct state_file *file, const char *text, struct error *error)
{
	return 0;
}

static void close_nothing(struct state_file *file, bool should_remove)
{
}

static int open_blank(const struct state_store *state_store, const char *name, unsigned flags,
		      struct state_file **file, struct error *error)
{
	static struct state_file blank = {save_nothing, close_nothing, "nowhere", "", NULL};

	*file = &blank;
	return 0;
}

static void on_done(struct disk_op *op, int result)
{
	assert(op->data != NULL);
	assert(result < 0 || op->command != DISK_EXTENTS ||
	       (op->extent_count >= 1 && op->extent_count <= 4));
	op->data = NULL;
	run.pending_count--;
}

static void on_started(void *context, int result, const struct error *error)
{
	const struct volume *volume = client_session_volume(run.session);

	assert(result < 0 || !run.has_key);
	for (size_t i = 0; i < ARRAY_LENGTH(examples) && result == 0; i++) {
		struct disk_op *op = &run.ops[i];

		*op = examples[i];
		op->data = volume->queues[0].pool + i * 64 * KIB;
		op->done = on_done;
		if (op->length > volume->size ||
		    (volume->is_read_only && disk_command_modifies(op->command)))
			continue;
		run.pending_count++;
		disk_submit(volume->queues[0].disk, op);
	}
}

static void start_session(void)
{
	static const struct transport transport = {.resolve = resolve, .connect = connect_puppet};
	static const struct client_session_events events = {.started = on_started};
	static const struct state_store state_store = {open_blank};
	static struct loop *loop;
	const struct client_session_settings settings = {
		.destinations = {{.transport = &transport,
				  .keyring = run.has_key ? fuzz_keyring() : NULL}},
		.path_count = 1,
		.reconnect_timeout = 60 * SECOND,
		.queue_count = 1,
		.queue_depth = 4,
		.pool_bytes = VOLUME_POOL_BYTES_MIN,
		.queue_params = wire_io_queue_params,
	};
	struct error error;

	loop = fuzz_loop();
	if (client_session_start(
		    &settings,
		    &(struct client_session_world){loop, &loop, &state_store, &events, NULL},
		    &run.session, &error) < 0)
		abort();
	fuzz_loop_settle();
}

static void note_stop(struct task *task)
{
	run.has_stopped = true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct task stopped = {.run = note_stop};
	struct input input = {data, size};
	struct error error = {.text = "the input has ended"};

	run = (struct run){.has_key = input_byte(&input) & 1};
	start_session();
	while (input.size > 0)
		troupe_step(&run.troupe, &input, NULL);
	client_session_fail(run.session, -EINTR, &error);
	fuzz_loop_settle();
	assert(run.pending_count == 0);
	client_session_stop(run.session, false, &stopped);
	fuzz_loop_settle();
	assert(run.has_stopped);
	client_session_destroy(run.session, &error);
	return 0;
}
