/* The RDMA link's credits and slots, over a pair of make-believe cards stepped in any order. */
#include <endian.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include <cmocka.h>

#include "common/link/rdma/connection.h"
#include "common/loop/driver.h"

enum {
	RING_SIZE = 256,
	MESSAGE_BYTES = 64,
	SLOT_COUNT = 8, /* of each kind: the fewest that a card may grant */
	MESSAGE_TOTAL = 300,
};

struct end {
	struct connection connection;
	struct end *peer;
	struct ibv_context verbs;
	struct ibv_comp_channel channel;
	struct ibv_cq cq;
	struct ibv_qp qp;
	struct ibv_mr verbs_mr;
	struct rdma_mr mr;
	uint64_t memory[512];

	struct ibv_send_wr *sends[RING_SIZE];
	struct ibv_recv_wr *receives[RING_SIZE];
	struct ibv_wc completions[RING_SIZE];
	unsigned sends_posted, sends_done, receives_posted, receives_used, completed, polled;

	uint32_t wanted, sent, received;
	int broken_code;
};

static struct end ends[2];
static struct loop *loop;

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **refused)
{
	struct end *end = container_of(qp, struct end, qp);

	for (; chain != NULL; chain = chain->next)
		end->sends[end->sends_posted++ % RING_SIZE] = chain;
	assert_true(end->sends_posted - end->connection.sender.retired <= SLOT_COUNT);
	return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **refused)
{
	struct end *end = container_of(qp, struct end, qp);

	for (; chain != NULL; chain = chain->next)
		end->receives[end->receives_posted++ % RING_SIZE] = chain;
	return 0;
}

static int poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *completions)
{
	struct end *end = container_of(cq, struct end, cq);
	int count = 0;

	while (count < capacity && end->polled < end->completed)
		completions[count++] = end->completions[end->polled++ % RING_SIZE];
	return count;
}

static void arrive(struct end *end, const void *bytes, uint32_t size)
{
	assert_true(end->receives_used < end->receives_posted);

	const struct ibv_recv_wr *receive = end->receives[end->receives_used++ % RING_SIZE];

	memcpy((char *)end->memory + receive->sg_list->addr, bytes, size);
	end->completions[end->completed++ % RING_SIZE] =
		(struct ibv_wc){.wr_id = receive->wr_id, .byte_len = size};
}

/* The card reads a send buffer as late as it may. */
static void step_card(struct end *end)
{
	if (end->sends_done == end->sends_posted)
		return;

	const struct ibv_send_wr *send = end->sends[end->sends_done++ % RING_SIZE];

	arrive(end->peer, (char *)end->memory + send->sg_list->addr, send->sg_list->length);
	if (send->send_flags & IBV_SEND_SIGNALED)
		end->completions[end->completed++ % RING_SIZE] =
			(struct ibv_wc){.wr_id = send->wr_id};
}

static void step_link(struct end *end)
{
	end->connection.settle.run(&end->connection.settle);
}

static void send_wanted(void *context)
{
	struct end *end = context;
	uint32_t *message;

	while (end->sent < end->wanted &&
	       (message = sender_open_message(&end->connection.link)) != NULL) {
		*message = end->sent++;
		sender_send_message(&end->connection.link, sizeof(*message));
	}
	sender_flush(&end->connection.link);
}

static void on_received(void *context, void *message, size_t size)
{
	struct end *end = context;

	assert_int_equal(*(uint32_t *)message, end->received++);
}

static void on_broken(void *context, int code, const struct error *error)
{
	((struct end *)context)->broken_code = code;
}

static void open_end(struct end *end, struct end *peer, uint32_t message_count)
{
	static const struct link_user user = {
		.received = on_received, .writable = send_wanted, .broken = on_broken};
	struct connection *connection = &end->connection;
	struct error error;

	*end = (struct end){
		.peer = peer,
		.verbs.ops = {.post_send = post_send, .post_recv = post_recv, .poll_cq = poll_cq},
		.channel.fd = eventfd(0, 0),
		.cq.context = &end->verbs,
		.qp.context = &end->verbs,
		.mr = {.base = {end->memory, sizeof(end->memory), 0, 0}, .mr = &end->verbs_mr},
	};
	connection->link.message_capacity = MESSAGE_BYTES - LINK_MESSAGE_OVERHEAD;
	connection->queue_params = (struct queue_params){MESSAGE_BYTES, message_count, 0};
	connection->queues = (struct queues){&end->channel, &end->cq, &end->qp,
					     .granted = {SLOT_COUNT, SLOT_COUNT, 1, 0}};
	connection->buffers = &end->mr.base;
	connection->buffer_stride = MESSAGE_BYTES;
	sender_init(connection);
	assert_int_equal(receiver_init(connection, &error), 0);
	traffic_start(&connection->link, loop, &user, end);
}

static void open_pair(uint32_t message_count)
{
	struct error error;

	assert_int_equal(loop_create(&loop, &error), 0);
	spinner_init(&loop->spinner, SPIN_ALWAYS); /* this card has no way to wake a loop */
	open_end(&ends[0], &ends[1], message_count);
	open_end(&ends[1], &ends[0], message_count);
	ends[0].connection.sender.must_speak_first = true;
	ends[1].connection.sender.must_listen_first = true;
}

static void close_pair(void)
{
	for (struct end *end = ends; end < ends + 2; end++) {
		traffic_stop(&end->connection.link);
		fd_close(&end->channel.fd);
		free(end->connection.sender.slots);
		free(end->connection.receiver.slots);
	}
	loop_destroy(loop);
}

static void run_for(unsigned step_count)
{
	for (unsigned i = 0; i < step_count; i++) {
		step_link(&ends[i % 2]);
		step_card(&ends[i % 2]);
	}
}

static void want_more(struct end *end, uint32_t count)
{
	end->wanted += count;
	send_wanted(end);
}

static void no_order_of_events_loses_a_message_or_stalls(void **state)
{
	for (unsigned round = 0; round < 120; round++) {
		unsigned seed = round;
		bool is_one_way = round % 3 == 0;

		open_pair(2U << round % 4);
		while (ends[1].wanted < MESSAGE_TOTAL) {
			struct end *end = &ends[rand_r(&seed) % 2];
			int choice = rand_r(&seed) % 16;

			if (choice == 0)
				want_more(is_one_way ? &ends[1] : end,
					  (uint32_t)rand_r(&seed) % 12);
			else
				(choice < 6 ? step_link : step_card)(end);
		}
		run_for(20 * MESSAGE_TOTAL);
		assert_int_equal(ends[0].received, ends[1].wanted);
		assert_int_equal(ends[1].received, ends[0].wanted);
		close_pair();
	}
}

static void ping_pong_needs_no_further_message(void **state)
{
	open_pair(4);
	for (unsigned i = 0; i < 2 * MESSAGE_TOTAL; i++) {
		want_more(&ends[i % 2], 1);
		run_for(8);
	}
	assert_int_equal(ends[0].received, MESSAGE_TOTAL);
	assert_int_equal(ends[0].sends_posted, MESSAGE_TOTAL);
	assert_int_equal(ends[1].sends_posted, MESSAGE_TOTAL);
	close_pair();
}

static void expect_breakage(struct rdma_header header, uint32_t size, unsigned count)
{
	open_pair(4);
	for (unsigned i = 0; i < count; i++)
		arrive(&ends[1], &header, size);
	step_link(&ends[1]);
	step_link(&ends[1]);
	assert_int_equal(ends[1].broken_code, -EPROTO);
	close_pair();
}

static void a_peer_that_breaks_the_rules_breaks_the_link(void **state)
{
	expect_breakage((struct rdma_header){0}, 3, 1);
	expect_breakage((struct rdma_header){.credits = htole16(1)}, 8, 1);
	expect_breakage((struct rdma_header){.spares = htole16(1)}, 8, 1);
	expect_breakage((struct rdma_header){0}, 8, LINK_SPARE_RECEIVES + 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(no_order_of_events_loses_a_message_or_stalls),
		cmocka_unit_test(ping_pong_needs_no_further_message),
		cmocka_unit_test(a_peer_that_breaks_the_rules_breaks_the_link),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
