/* The bytes of a TCP link, as docs/dev/protocol-tcp.md describes them. Integers are big-endian. */
#pragma once

#include <endian.h>
#include <linux/types.h>

#include "common/link/link.h"

#define TCP_MAGIC "rdma-nbd"

enum {
	TCP_MAGIC_BYTES = sizeof(TCP_MAGIC) - 1,
	TCP_FRAMING_VERSION = 1,
	TCP_READS_MAX = 512, /* that one side may leave unanswered */
};

struct tcp_request {
	char magic[TCP_MAGIC_BYTES];
	__be32 version;
	uint8_t private_data[LINK_PRIVATE_DATA_BYTES];
};

enum tcp_outcome {
	TCP_ACCEPTED = 1,
	TCP_REJECTED = 2,
};

struct tcp_answer {
	char magic[TCP_MAGIC_BYTES];
	__be32 version;
	__be32 class;
	char reason[LINK_REJECTION_BYTES]; /* padded with zeroes */
};

enum tcp_frame_type {
	TCP_FRAME_MESSAGE = 1,
	TCP_FRAME_WRITE = 2,
	TCP_FRAME_READ = 3, /* the only one that no payload follows */
	TCP_FRAME_READ_RESPONSE = 4,
};

struct tcp_header {
	__be32 type;
	__be32 length;
	__be32 key;
	__be64 address;
} __attribute__((packed));

static_assert(sizeof(struct tcp_request) == 44 && sizeof(struct tcp_answer) == 144 &&
		      sizeof(struct tcp_header) == 20,
	      "a new size needs a new framing version");

/* A header in host order. */
struct tcp_frame {
	uint32_t type;
	uint32_t length;
	uint32_t key;
	uint64_t address;
};

static inline struct tcp_header tcp_frame_encode(const struct tcp_frame *frame)
{
	return (struct tcp_header){htobe32(frame->type), htobe32(frame->length),
				   htobe32(frame->key), htobe64(frame->address)};
}

static inline struct tcp_frame tcp_frame_decode(const struct tcp_header *header)
{
	return (struct tcp_frame){be32toh(header->type), be32toh(header->length),
				  be32toh(header->key), be64toh(header->address)};
}
