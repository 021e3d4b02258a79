/*
 * A client that does as a test tells it, right or wrong. It authenticates and keeps the heartbeat
 * with the real client's code; all else is the test's. tests/e2e/harness/rogue.py drives it.
 *
 * usage: rogue_client SOCKET ADDRESS [KEY_FILE]
 *
 * Orders and events travel over the Unix socket, each as a `struct note` and its payload.
 */
#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#include "client/daemon/settings.h"
#include "common/cli/service.h"

enum note_kind {       /* as an order; as an event */
	NOTE_CONTROL,  /* send the payload on the control link; it brought this */
	NOTE_IO_QUEUE, /* the same for the I/O queue */
	NOTE_JOIN,     /* connect the I/O queue with this token; it is connected */
	NOTE_WRITE,    /* write the payload to `key` and `address`; never */
	NOTE_READ,     /* read as many bytes as the payload has; here they are */
	NOTE_READY,    /* never; the control link is authenticated */
	NOTE_CONTROL_FAILED,
	NOTE_IO_QUEUE_FAILED,
};

struct note {
	uint32_t kind;
	uint32_t key;
	uint64_t address;
	uint64_t size;
};

enum {
	POOL_BYTES = 64 * 1024
};

static struct {
	struct loop *loop;
	int fd;
	struct watch watch;
	struct destination destination;
	struct ctrl_conn ctrl;
	struct link *io_queue;
	struct link_mr *mr;
	uint8_t *pool;
	size_t read_bytes;
} rogue;

static void check(int code, const struct error *error)
{
	if (code < 0)
		errx(1, "%s", error->text);
}

static void report(enum note_kind kind, const void *payload, size_t size)
{
	struct note note = {.kind = kind, .size = size};

	if (send(rogue.fd, &note, sizeof(note), MSG_NOSIGNAL) < 0 ||
	    send(rogue.fd, payload, size, MSG_NOSIGNAL) < 0)
		_exit(0);
}

static void on_ready(void *context)
{
	report(NOTE_READY, "", 0);
}

static int on_control(void *context, enum wire_type type, const void *message, size_t size,
		      struct error *error)
{
	if (type != WIRE_PONG)
		report(NOTE_CONTROL, message, size);
	return 0;
}

/* Unlike the real client, it never hangs up. */
static void on_control_failed(void *context, int code, const struct error *error)
{
	report(NOTE_CONTROL_FAILED, error->text, strlen(error->text));
}

static void on_io_queue_failed(void *context, int code, const struct error *error)
{
	report(NOTE_IO_QUEUE_FAILED, error->text, strlen(error->text));
}

static void on_io_queue_message(void *context, void *message, size_t size)
{
	report(NOTE_IO_QUEUE, message, size);
}

static void on_read(void *context)
{
	report(NOTE_READ, rogue.pool, rogue.read_bytes);
}

static void on_writable(void *context)
{
}

static void on_joined(void *context)
{
	static const struct link_user user = {.received = on_io_queue_message,
					      .transferred = on_read,
					      .writable = on_writable,
					      .broken = on_io_queue_failed};

	link_start(rogue.io_queue, rogue.loop, &user, NULL);
	report(NOTE_JOIN, "", 0);
}

static void join(const void *token)
{
	static const struct link_owner owner = {on_joined, on_io_queue_failed};
	struct link_pd *pd = rogue.ctrl.msgs.link->pd;
	struct link_setup setup = {.queue_params = wire_io_queue_params, .pd = pd, .owner = &owner};
	struct wire_private_data private_data = {.magic = to_le32(WIRE_MAGIC)};
	struct error error;

	memcpy(&private_data.token, token, sizeof(private_data.token));
	check(pd->reg_mr(pd, rogue.pool, POOL_BYTES, LINK_USE_SOURCE | LINK_USE_DESTINATION,
			 &rogue.mr, &error),
	      &error);
	check(rogue.destination.transport->connect(rogue.loop, &rogue.destination.route,
						   (const uint8_t *)&private_data, &setup,
						   &rogue.io_queue, &error),
	      &error);
}

static void use_io_queue(const struct note *order, const void *payload)
{
	struct link_transfer transfer = {rogue.mr,   rogue.pool,     (uint32_t)order->size,
					 order->key, order->address, order->kind == NOTE_READ};

	if (order->kind == NOTE_IO_QUEUE) {
		void *message = link_open_message(rogue.io_queue);

		if (message == NULL)
			errx(1, "the I/O queue has no free message");
		memcpy(message, payload, order->size);
		link_send_message(rogue.io_queue, order->size);
	} else if (order->kind == NOTE_WRITE) {
		/* Apart from where reads land, so that one may follow at once. */
		transfer.data = memcpy(rogue.pool + POOL_BYTES / 2, payload, order->size);
		link_write(rogue.io_queue, &transfer);
	} else {
		rogue.read_bytes = order->size;
		link_read(rogue.io_queue, &transfer);
	}
	link_flush(rogue.io_queue);
}

static void receive_all(void *bytes, size_t size)
{
	if (recv(rogue.fd, bytes, size, MSG_WAITALL) != (ssize_t)size)
		_exit(0);
}

static void take_orders(struct watch *watch, unsigned events)
{
	static uint8_t payload[POOL_BYTES / 2];
	struct note order;

	while (recv(rogue.fd, &order, 1, MSG_PEEK | MSG_DONTWAIT) >= 0) {
		receive_all(&order, sizeof(order));
		assert(order.size > 0 && order.size <= sizeof(payload));
		receive_all(payload, order.size);
		if (order.kind == NOTE_CONTROL)
			ctrl_msg_send(&rogue.ctrl.msgs, payload, order.size);
		else if (order.kind == NOTE_JOIN)
			join(payload);
		else
			use_io_queue(&order, payload);
	}
}

static int await_test(const char *path)
{
	struct sockaddr_un address = {.sun_family = AF_UNIX};
	int listener = socket(AF_UNIX, SOCK_STREAM, 0);

	text_copy(address.sun_path, sizeof(address.sun_path), path);
	if (bind(listener, (struct sockaddr *)&address, sizeof(address)) < 0 ||
	    listen(listener, 1) < 0)
		err(1, "%s", path);
	warnx("listening");
	return accept(listener, NULL, NULL);
}

int main(int argc, char **argv)
{
	static const struct ctrl_conn_events events = {on_ready, on_control, on_control_failed};
	struct keyring *keyring = NULL;
	struct address address;
	struct error error;

	program_init();
	if (argc < 3)
		errx(2, "usage: rogue_client SOCKET ADDRESS [KEY_FILE]");
	if (argc > 3)
		check(keyring_load(argv[3], &keyring, &error), &error);
	check(address_parse(argv[2], &address, &error), &error);
	check(route_destination(&rogue.destination, &address, &ROUTE_SETTINGS_DEFAULT, keyring,
				&error),
	      &error);
	rogue.fd = await_test(argv[1]);
	rogue.pool = pages_map(POOL_BYTES);
	rogue.watch.ready = take_orders;
	check(loop_create(&rogue.loop, &error), &error);
	watch_start(&rogue.watch, rogue.loop, rogue.fd, POLLIN);
	ctrl_conn_start(&rogue.ctrl, rogue.loop, &rogue.destination, CONNECT_TIMEOUT_DEFAULT,
			&events, NULL);
	loop_run(rogue.loop);
	return 0;
}
