/* The RDMA link's own bytes, as docs/dev/protocol-rdma.md describes them. */
#pragma once

#include <linux/types.h>

#include "common/link/link.h"

enum {
	RDMA_MAGIC = 0x4c424e52, /* "RNBL" */
	RDMA_VERSION = 1,
};

/* Begins all private data, and is the whole of an acceptance. */
struct rdma_preamble {
	__le32 magic;
	__le16 version;
	__le16 length; /* of the private data, which the fabric may pad */
};

struct rdma_request {
	struct rdma_preamble preamble;
	__le32 message_bytes;
	__le32 message_count;
	uint8_t private_data[LINK_PRIVATE_DATA_BYTES];
};
static_assert(sizeof(struct rdma_request) == 48, "InfiniBand carries 56 bytes in a request");

struct rdma_rejection {
	struct rdma_preamble preamble;
	char reason[LINK_REJECTION_BYTES]; /* padded with zeroes */
};
static_assert(sizeof(struct rdma_rejection) == 136, "InfiniBand carries 148 bytes in a rejection");

/* Begins every SEND. One with nothing after it is a bare header, and takes a spare receive. */
struct rdma_header {
	__le16 credits; /* receives posted again that had held a message */
	__le16 spares;  /* and those that had held a bare header */
	__le32 reserved;
};
static_assert(sizeof(struct rdma_header) == 8, "messages must stay 8-byte aligned");
