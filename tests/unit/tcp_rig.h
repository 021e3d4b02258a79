/* Both ends of a TCP link on loopback, on one loop that the test turns. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/cli/log_output.h"
#include "common/link/tcp/frame.h"
#include "common/loop/driver.h"

#define RIG_TIMEOUT (30 * SECOND)
#define TURN_UNTIL(condition)                                                                      \
	while (!(condition))                                                                       \
	loop_turn(rig.loop)
#define RIG_TEST(test) cmocka_unit_test_setup_teardown(test, rig_set_up, rig_tear_down)

struct end {
	struct link *link;
	bool is_connected;
	int failure;
	struct error error;
	unsigned received_count, transferred_count, writable_count;
	char message[64];
	void (*on_message)(const void *message, size_t size);
	struct link_mr *mrs[4];
	unsigned mr_count;
};

static struct {
	struct loop *loop;
	struct timer timeout;
	struct link_listener *listener;
	const char *rejection;
	uint8_t private_data[LINK_PRIVATE_DATA_BYTES];
	struct end client, server;
} rig;

static const struct queue_params rig_params = {65536, 4, 16};

static inline void end_connected(void *context)
{
	((struct end *)context)->is_connected = true;
}

static inline void end_failed(void *context, int code, const struct error *error)
{
	struct end *end = context;

	assert_int_equal(end->failure, 0);
	end->failure = code;
	end->error = *error;
}

static inline void end_received(void *context, void *message, size_t size)
{
	struct end *end = context;

	assert_int_equal(end->failure, 0);
	assert_int_equal((uintptr_t)message % 8, 0);
	text_format(end->message, sizeof(end->message), "%.*s", (int)size, (char *)message);
	if (end->on_message != NULL)
		end->on_message(message, size);
	end->received_count++;
}

static inline void end_transferred(void *context)
{
	((struct end *)context)->transferred_count++;
}

static inline void end_writable(void *context)
{
	((struct end *)context)->writable_count++;
}

static const struct link_owner end_owner = {end_connected, end_failed};
static const struct link_user end_user = {.received = end_received,
					  .transferred = end_transferred,
					  .writable = end_writable,
					  .broken = end_failed};

static inline struct link_mr *end_add_mr(struct end *end, size_t size, unsigned uses, int fd)
{
	struct link_pd *pd = end->link->pd;
	struct link_mr **mr = &end->mrs[end->mr_count++];
	void *base = mmap(NULL, size, PROT_READ | PROT_WRITE,
			  fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);

	assert_int_equal(pd->reg_mr(pd, base, size, uses, mr, &end->error), 0);
	return *mr;
}

static inline void end_drop_mrs(struct end *end)
{
	while (end->mr_count > 0) {
		struct link_mr *mr = end->mrs[--end->mr_count];
		struct link_mr mapping = *mr;

		end->link->pd->dereg_mr(end->link->pd, mr);
		munmap(mapping.base, mapping.size);
	}
}

static inline void end_close(struct end *end)
{
	if (end->link != NULL) {
		link_stop(end->link);
		end_drop_mrs(end);
		link_destroy(end->link, NULL);
	}
	*end = (struct end){0};
}

static inline void end_say(struct end *end, const char *text)
{
	memcpy(link_open_message(end->link), text, strlen(text));
	link_send_message(end->link, strlen(text));
	link_flush(end->link);
}

static inline void rig_requested(void *context, struct link *link, const uint8_t *private_data)
{
	struct link_setup setup = {
		.queue_params = rig_params, .owner = &end_owner, .context = &rig.server};

	memcpy(rig.private_data, private_data, sizeof(rig.private_data));
	if (rig.rejection != NULL) {
		link_reject(link, rig.rejection);
		link_destroy(link, NULL);
		return;
	}
	assert_null(rig.server.link);
	assert_int_equal(link_accept(link, &setup, &rig.server.error), 0);
	rig.server.link = link;
}

static inline struct sockaddr_storage rig_address(const char *text)
{
	struct sockaddr_storage socket;
	struct address address;
	struct error error;

	assert_int_equal(address_parse_listen(text, &address, &error), 0);
	assert_int_equal(address_resolve(&address, &socket, &error), 0);
	return socket;
}

static inline void rig_dial(struct link_route route)
{
	static const uint8_t private_data[LINK_PRIVATE_DATA_BYTES] = "hello";
	struct end *end = &rig.client;
	struct link_setup setup = {.queue_params = rig_params, .owner = &end_owner, .context = end};

	end->failure = tcp_transport.connect(rig.loop, &route, private_data, &setup, &end->link,
					     &end->error);
	TURN_UNTIL(end->is_connected || end->failure < 0);
}

static inline void rig_connect(void)
{
	rig_dial((struct link_route){.peer = rig.listener->bound, .tos = -1});
	assert_true(rig.client.is_connected);
	link_start(rig.client.link, rig.loop, &end_user, &rig.client);
	link_start(rig.server.link, rig.loop, &end_user, &rig.server);
}

/* A plain, blocking socket to the listener. */
static inline int rig_call(void)
{
	const struct sockaddr_storage *bound = &rig.listener->bound;
	int fd = socket(bound->ss_family, SOCK_STREAM, 0);

	assert_int_equal(connect(fd, (const struct sockaddr *)bound, socket_address_size(bound)),
			 0);
	return fd;
}

static inline void rig_put(int fd, const void *bytes, size_t size)
{
	assert_int_equal(send(fd, bytes, size, MSG_NOSIGNAL), size);
}

/* Makes a plain socket the client of rig.server, with the bytes that the manual gives. */
static inline int rig_connect_plainly(void)
{
	static const char request[44] = "rdma-nbd\0\0\0\1",
			  accepted[144] = "rdma-nbd\0\0\0\1\0\0\0\1";
	char answer[sizeof(accepted)];
	int fd = rig_call();

	rig_put(fd, request, sizeof(request));
	TURN_UNTIL(rig.server.link != NULL);
	assert_int_equal(recv(fd, answer, sizeof(answer), MSG_WAITALL), sizeof(answer));
	assert_memory_equal(answer, accepted, sizeof(answer));
	link_start(rig.server.link, rig.loop, &end_user, &rig.server);
	return fd;
}

static inline void rig_give_up(struct timer *timer)
{
	fail_msg("what the test waits for does not happen");
}

static inline int rig_set_up(void **state)
{
	struct sockaddr_storage socket = rig_address("127.0.0.1:0");
	struct error error;

	memset(&rig, 0, sizeof(rig));
	log_set_threshold(LOG_LEVEL_ERROR);
	assert_int_equal(loop_create(&rig.loop, &error), 0);
	rig.timeout.expired = rig_give_up;
	timer_start(&rig.timeout, rig.loop, RIG_TIMEOUT);
	return tcp_transport.listen(rig.loop, &socket, rig_requested, NULL, &rig.listener, &error);
}

static inline int rig_tear_down(void **state)
{
	end_close(&rig.client);
	end_close(&rig.server);
	if (rig.listener != NULL)
		rig.listener->destroy(rig.listener, NULL);
	loop_destroy(rig.loop);
	return 0;
}
