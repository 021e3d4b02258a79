#include "tests/unit/tcp_rig.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>

#include "common/link/tcp/tcp.h"

static void dial_listener(void)
{
	rig_dial((struct link_route){.peer = rig.listener->bound, .tos = -1});
}

static void the_private_data_source_and_tos_arrive(void **state)
{
	int tos = 0;

	rig_dial((struct link_route){rig.listener->bound, rig_address("127.0.0.2:0"), 0x68});
	assert_true(rig.client.is_connected);
	assert_string_equal((char *)rig.private_data, "hello");
	assert_string_equal(address_of_socket(LINK_TCP, &rig.server.link->info.peer).host,
			    "127.0.0.2");
	getsockopt(tcp_link_of(rig.client.link)->fd, IPPROTO_IP, IP_TOS, &tos,
		   &(socklen_t){sizeof(tos)});
	assert_int_equal(tos, 0x68);
}

static void a_rejection_carries_its_reason(void **state)
{
	char reason[LINK_REJECTION_BYTES + 10];

	text_format(reason, sizeof(reason), "%0*d", LINK_REJECTION_BYTES + 5, 7);
	rig.rejection = reason;
	dial_listener();
	assert_int_equal(rig.client.failure, -ECONNABORTED);
	reason[LINK_REJECTION_BYTES] = '\0';
	assert_string_equal(rig.client.error.text, reason);
}

static void a_port_is_taken_then_refuses_then_is_free_at_once(void **state)
{
	struct sockaddr_storage bound = rig.listener->bound;
	struct link_listener *second;
	struct error error;

	assert_int_equal(tcp_transport.listen(rig.loop, &bound, NULL, NULL, &second, &error),
			 -EADDRINUSE);
	rig_connect();
	end_close(&rig.server);
	end_close(&rig.client);
	rig.listener->destroy(rig.listener, NULL);
	rig.listener = NULL;
	rig_dial((struct link_route){.peer = bound, .tos = -1});
	assert_int_equal(rig.client.failure, -ECONNREFUSED);
	assert_int_equal(tcp_transport.listen(rig.loop, &bound, NULL, NULL, &rig.listener, &error),
			 0);
}

struct stranger {
	struct watch watch;
	const char *banner;
	size_t size;
	int fd;
};

static void stranger_speaks(struct watch *watch, unsigned events)
{
	struct stranger *stranger = container_of(watch, struct stranger, watch);

	stranger->fd = accept(watch->fd, NULL, NULL);
	rig_put(stranger->fd, stranger->banner, stranger->size);
	watch_stop(watch);
}

static void expect_from_stranger(const char *banner, size_t size, int code, const char *part)
{
	struct stranger stranger = {{.ready = stranger_speaks}, banner, size, -1};
	struct sockaddr_storage bound = rig_address("127.0.0.1:0");
	socklen_t bound_size = socket_address_size(&bound);
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	assert_int_equal(bind(fd, (struct sockaddr *)&bound, bound_size), 0);
	assert_int_equal(listen(fd, 1), 0);
	getsockname(fd, (struct sockaddr *)&bound, &bound_size);
	watch_start(&stranger.watch, rig.loop, fd, POLLIN);
	rig_dial((struct link_route){.peer = bound, .tos = -1});
	assert_int_equal(rig.client.failure, code);
	assert_non_null(strstr(rig.client.error.text, part));
	end_close(&rig.client);
	close(stranger.fd);
	close(fd);
}

static void another_kind_of_server_is_named(void **state)
{
	static const char newer[144] = "rdma-nbd\0\0\0\2\0\0\0\2";

	expect_from_stranger("NBDMAGICIHAVEOPT", 16, -EPROTO, "plain NBD server");
	expect_from_stranger("SSH", 3, -EPROTO, "not rdma-nbd-server");
	expect_from_stranger(newer, sizeof(newer), -EPROTONOSUPPORT, "version 2");
}

static void note_event(struct watch *watch, unsigned events)
{
	watch_stop(watch);
}

static void await_hang_up(int fd)
{
	struct watch watch = {.ready = note_event};

	watch_start(&watch, rig.loop, fd, POLLRDHUP);
	TURN_UNTIL(watch.loop == NULL);
}

static void other_kinds_of_client_are_turned_away(void **state)
{
	int web = rig_call(), newer = rig_call(), silent = rig_call();
	struct tcp_answer answer;

	rig_put(web, "GET", 3);
	rig_put(newer, "rdma-nbd\0\0\0\2", 12);
	await_hang_up(web);
	await_hang_up(newer);
	assert_int_equal(recv(newer, &answer, sizeof(answer), 0), sizeof(answer));
	assert_int_equal(be32toh(answer.class), TCP_REJECTED);
	await_hang_up(silent);
	assert_null(rig.server.link);
	close(web);
	close(newer);
	close(silent);
}

static void silent_connections_are_capped_and_keep_nobody_out(void **state)
{
	int fds[130];
	char byte;

	for (size_t i = 0; i < ARRAY_LENGTH(fds); i++)
		fds[i] = rig_call();
	rig_connect();
	await_hang_up(fds[0]);
	assert_int_equal(recv(fds[10], &byte, 1, MSG_DONTWAIT), -1);
	for (size_t i = 0; i < ARRAY_LENGTH(fds); i++)
		close(fds[i]);
}

static void the_listener_outlasts_a_lack_of_descriptors(void **state)
{
	static const char request[44] = "rdma-nbd\0\0\0\1";
	struct rlimit usual;
	int fd = rig_call();

	rig_put(fd, request, sizeof(request));
	getrlimit(RLIMIT_NOFILE, &usual);
	setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)fd + 1, usual.rlim_max});
	for (int i = 0; i < 3; i++)
		loop_turn(rig.loop);
	setrlimit(RLIMIT_NOFILE, &usual);
	assert_null(rig.server.link);
	TURN_UNTIL(rig.server.link != NULL);
	close(fd);
}

static int silence_limit_after_check(struct tcp_link *tcp)
{
	int limit = -1;

	assert_true(timer_is_running(&tcp->patience));
	tcp->patience.expired(&tcp->patience);
	getsockopt(tcp->fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &limit, &(socklen_t){sizeof(limit)});
	return limit;
}

/* The bytes go past the links, whose loop does not turn. */
static void a_client_waits_for_a_server_that_takes_no_bytes(void **state)
{
	static char bytes[65536];

	rig_connect();

	struct tcp_link *client = tcp_link_of(rig.client.link);

	assert_int_equal(silence_limit_after_check(client), TCP_SILENCE_LIMIT_MS);
	alarm(60);
	while (silence_limit_after_check(client) != 0)
		send(client->fd, bytes, sizeof(bytes), 0);
	while (silence_limit_after_check(client) != TCP_SILENCE_LIMIT_MS)
		recv(tcp_link_of(rig.server.link)->fd, bytes, sizeof(bytes), 0);
	alarm(0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		RIG_TEST(the_private_data_source_and_tos_arrive),
		RIG_TEST(a_rejection_carries_its_reason),
		RIG_TEST(a_port_is_taken_then_refuses_then_is_free_at_once),
		RIG_TEST(another_kind_of_server_is_named),
		RIG_TEST(other_kinds_of_client_are_turned_away),
		RIG_TEST(silent_connections_are_capped_and_keep_nobody_out),
		RIG_TEST(the_listener_outlasts_a_lack_of_descriptors),
		RIG_TEST(a_client_waits_for_a_server_that_takes_no_bytes),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
