/*
 * The frames of a TCP link. Input: the size of each piece sent, then the stream. Only the region
 * that is open to the peer's writes, and the target of our read, may change.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/link/tcp/tcp.h"
#include "tests/fuzz/fuzz.h"

enum {
	MR_BYTES = 4096,
	READ_BYTES = 64,
};

static const unsigned mr_uses[] = {
	LINK_USE_PEER_WRITES, LINK_USE_PEER_WRITES | LINK_USE_PEER_READS,
	LINK_USE_PEER_READS,  LINK_USE_SOURCE,
	LINK_USE_DESTINATION,
};

static void echo(void *context, void *message, size_t size)
{
	struct link *link = context;
	void *reply = link_open_message(link);

	assert(size > 0 && size <= link->message_capacity);
	if (reply == NULL)
		return;
	memcpy(reply, message, size);
	link_send_message(link, size);
	link_flush(link);
}

static void ignore(void *context)
{
}

static void ignore_failure(void *context, int code, const struct error *error)
{
	assert(code < 0 && error->text[0] != '\0');
}

static void expect_untouched(const struct link_mr *mr, unsigned uses)
{
	static const uint8_t zeroes[MR_BYTES];
	size_t start = uses & LINK_USE_DESTINATION ? READ_BYTES : 0;

	assert((uses & LINK_USE_PEER_WRITES) ||
	       memcmp((uint8_t *)mr->base + start, zeroes, MR_BYTES - start) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const struct link_user user = {.received = echo,
					      .transferred = ignore,
					      .writable = ignore,
					      .broken = ignore_failure};
	const struct link_setup setup = {.queue_params = {512, 4, 8}};
	struct link_mr *mrs[ARRAY_LENGTH(mr_uses)];
	struct input input = {data, size};
	size_t piece_bytes = 1 + 7 * (size_t)input_byte(&input);
	struct error error;
	int fds[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) < 0)
		abort();

	struct link *link = &tcp_link_create(fds[0], &(struct sockaddr_storage){0})->link;

	if (link_accept(link, &setup, &error) < 0)
		abort();
	for (size_t i = 0; i < ARRAY_LENGTH(mrs); i++) {
		if (link->pd->reg_mr(link->pd, allocate(MR_BYTES), MR_BYTES, mr_uses[i], &mrs[i],
				     &error) < 0)
			abort();
		mrs[i]->address = 0; /* no input could guess the true one */
	}

	const struct link_mr *destination = mrs[ARRAY_LENGTH(mrs) - 1];

	link_start(link, fuzz_loop(), &user, link);
	link_read(link, &(struct link_transfer){destination, destination->base, READ_BYTES,
						.notify = true});
	link_flush(link);
	fuzz_pour(fds[1], input, piece_bytes);
	close(fds[1]);
	fuzz_loop_settle();
	link_stop(link);
	for (size_t i = 0; i < ARRAY_LENGTH(mrs); i++) {
		expect_untouched(mrs[i], mr_uses[i]);
		free(mrs[i]->base);
		link->pd->dereg_mr(link->pd, mrs[i]);
	}
	link_destroy(link, NULL);
	return 0;
}
