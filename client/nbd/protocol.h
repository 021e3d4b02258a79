/*
 * The NBD protocol's constants, named as in its specification (doc/proto.md of the nbd project),
 * and its messages. Every integer on the wire is big-endian. Do not include <linux/nbd.h> beside
 * this file: it defines some of the same names, and shifts the command flags by 16 bits.
 */
#pragma once

#include <endian.h>
#include <linux/types.h>

#include "common/base/util.h"

#define NBD_MAGIC 0x4e42444d41474943ULL      /* "NBDMAGIC" */
#define NBD_OPTS_MAGIC 0x49484156454f5054ULL /* "IHAVEOPT" */
#define NBD_REP_MAGIC 0x0003e889045565a9ULL
#define NBD_REQUEST_MAGIC 0x25609513U
#define NBD_SIMPLE_REPLY_MAGIC 0x67446698U
#define NBD_STRUCTURED_REPLY_MAGIC 0x668e33efU

enum {
	NBD_MAX_STRING = 4096,
	NBD_PAYLOAD_BYTES_MAX = 64 * 1024 * 1024,
	NBD_ALLOCATION_CONTEXT_ID = 1, /* our number for base:allocation */
};

enum nbd_handshake_flag {
	NBD_FLAG_FIXED_NEWSTYLE = BIT(0),
	NBD_FLAG_NO_ZEROES = BIT(1),
};

enum nbd_transmission_flag {
	NBD_FLAG_HAS_FLAGS = BIT(0),
	NBD_FLAG_READ_ONLY = BIT(1),
	NBD_FLAG_SEND_FLUSH = BIT(2),
	NBD_FLAG_SEND_FUA = BIT(3),
	NBD_FLAG_ROTATIONAL = BIT(4),
	NBD_FLAG_SEND_TRIM = BIT(5),
	NBD_FLAG_SEND_WRITE_ZEROES = BIT(6),
	NBD_FLAG_SEND_DF = BIT(7),
	NBD_FLAG_CAN_MULTI_CONN = BIT(8),
	NBD_FLAG_SEND_CACHE = BIT(10),
	NBD_FLAG_SEND_FAST_ZERO = BIT(11),
};

enum nbd_option_type {
	NBD_OPT_EXPORT_NAME = 1,
	NBD_OPT_ABORT = 2,
	NBD_OPT_LIST = 3,
	NBD_OPT_INFO = 6,
	NBD_OPT_GO = 7,
	NBD_OPT_STRUCTURED_REPLY = 8,
	NBD_OPT_LIST_META_CONTEXT = 9,
	NBD_OPT_SET_META_CONTEXT = 10,
};

#define NBD_REP_ACK 1U
#define NBD_REP_SERVER 2U
#define NBD_REP_INFO 3U
#define NBD_REP_META_CONTEXT 4U
#define NBD_REP_ERR_UNSUP 0x80000001U
#define NBD_REP_ERR_POLICY 0x80000002U
#define NBD_REP_ERR_INVALID 0x80000003U
#define NBD_REP_ERR_UNKNOWN 0x80000006U
#define NBD_REP_ERR_TOO_BIG 0x80000009U

enum nbd_info_type {
	NBD_INFO_EXPORT = 0,
	NBD_INFO_NAME = 1,
	NBD_INFO_BLOCK_SIZE = 3,
};

enum nbd_command_type {
	NBD_CMD_READ = 0,
	NBD_CMD_WRITE = 1,
	NBD_CMD_DISC = 2,
	NBD_CMD_FLUSH = 3,
	NBD_CMD_TRIM = 4,
	NBD_CMD_CACHE = 5,
	NBD_CMD_WRITE_ZEROES = 6,
	NBD_CMD_BLOCK_STATUS = 7,
};

enum nbd_command_flag {
	NBD_CMD_FLAG_FUA = BIT(0),
	NBD_CMD_FLAG_NO_HOLE = BIT(1),
	NBD_CMD_FLAG_DF = BIT(2),
	NBD_CMD_FLAG_REQ_ONE = BIT(3),
	NBD_CMD_FLAG_FAST_ZERO = BIT(4),
};

enum nbd_reply_type {
	NBD_REPLY_TYPE_OFFSET_DATA = 1,
	NBD_REPLY_TYPE_BLOCK_STATUS = 5,
	NBD_REPLY_TYPE_ERROR = 0x8001,
};

enum {
	NBD_REPLY_FLAG_DONE = BIT(0),
	NBD_STATE_HOLE = BIT(0),
	NBD_STATE_ZERO = BIT(1),
};

enum nbd_error {
	NBD_SUCCESS = 0,
	NBD_EPERM = 1,
	NBD_EIO = 5,
	NBD_EINVAL = 22,
	NBD_ENOSPC = 28,
	NBD_ENOTSUP = 95,
};

struct nbd_wire_option {
	__be64 magic;
	__be32 type;
	__be32 length;
};

struct nbd_wire_request {
	__be32 magic;
	__be16 flags;
	__be16 type;
	__be64 cookie;
	__be64 offset;
	__be32 length;
} __attribute__((packed));

struct nbd_wire_simple_reply {
	__be32 magic;
	__be32 error;
	__be64 cookie;
};

/* A structured reply's header, with the fixed start of its payload. */
struct nbd_wire_structured_reply {
	__be32 magic;
	__be16 flags;
	__be16 type;
	__be64 cookie;
	__be32 length;
	union {
		__be64 offset;
		__be32 context_id;
		struct {
			__be32 error;
			__be16 message_length;
		} __attribute__((packed));
	} __attribute__((packed));
} __attribute__((packed));

static_assert(sizeof(struct nbd_wire_option) == 16, "fixed by the protocol");
static_assert(sizeof(struct nbd_wire_request) == 28, "fixed by the protocol");
static_assert(sizeof(struct nbd_wire_simple_reply) == 16, "fixed by the protocol");
static_assert(sizeof(struct nbd_wire_structured_reply) == 28, "fixed by the protocol");

/* What a handshake agreed on, and what else is known of the peer. */
struct nbd_negotiated {
	bool has_structured_replies;
	bool has_allocation_context;
	bool is_kernel; /* certainly the kernel's NBD driver, with a send buffer of 64 KiB or more
			 */
};
