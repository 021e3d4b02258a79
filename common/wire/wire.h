/* The wire format. docs/dev/protocol.md describes the exchanges under the same names. */
#pragma once

#include <endian.h>

#include "common/base/host.h"
#include "common/disk/disk.h"
#include "common/link/link.h"

/* Little-endian integers, as structs so that none can be used unconverted. */
typedef struct {
	uint16_t raw;
} le16;
typedef struct {
	uint32_t raw;
} le32;
typedef struct {
	uint64_t raw;
} le64;

#define to_le16(value) ((le16){htole16(value)})
#define to_le32(value) ((le32){htole32(value)})
#define to_le64(value) ((le64){htole64(value)})
#define from_le16(field) le16toh((field).raw)
#define from_le32(field) le32toh((field).raw)
#define from_le64(field) le64toh((field).raw)

enum {
	WIRE_MAGIC = 0x626e6472, /* "rdnb" */
	WIRE_VERSION = 1,

	WIRE_PATHS_MAX = 8,
	WIRE_QUEUES_MAX = 64,
	WIRE_BASE_QUEUES = 16, /* the most without WIRE_FEATURE_MORE_QUEUES */
	WIRE_MORE_QUEUES = WIRE_QUEUES_MAX - WIRE_BASE_QUEUES,
	WIRE_DEPTH_MAX = 1024,
	WIRE_IO_BYTES_MAX = 256 * 1024, /* the longest read or write, and the least staging area */
	WIRE_INLINE_BYTES = 8192,       /* the longest payload within a message */
	WIRE_ECHO_BYTES = 9984,         /* fills a packet at any MTU in use */
	WIRE_HOLDER_BYTES = 128,

	WIRE_SLOT_COUNT = 4096, /* of a table of grants */
	WIRE_GRANTS_MAX = 256,  /* in one message */
	WIRE_PART_SHIFT_MIN = 12,
	WIRE_PART_SHIFT_MAX = 30,
};

/* A connection has those that both of its ends know. */
enum wire_feature {
	WIRE_FEATURE_ADDRESSES = BIT(0),   /* each key comes with an address */
	WIRE_FEATURE_CHECKPOINTS = BIT(1), /* the export's history is named, and checked at OPEN */
	WIRE_FEATURE_GRANTS = BIT(2),      /* GRANTS and USAGE; without them all I/O is staged */
	WIRE_FEATURE_MORE_QUEUES = BIT(3),
	WIRE_FEATURE_WRITERS = BIT(4), /* the message WRITERS, and WIRE_OPEN_NO_WRITER */
	WIRE_FEATURES_REQUIRED = WIRE_FEATURE_ADDRESSES | WIRE_FEATURE_CHECKPOINTS,
	WIRE_FEATURES = WIRE_FEATURE_GRANTS | WIRE_FEATURE_MORE_QUEUES | WIRE_FEATURE_WRITERS |
			WIRE_FEATURES_REQUIRED,
};

static inline uint64_t wire_common_features(le64 theirs)
{
	return from_le64(theirs) & WIRE_FEATURES;
}

static inline bool wire_has_required_features(le64 theirs)
{
	return (from_le64(theirs) & WIRE_FEATURES_REQUIRED) == WIRE_FEATURES_REQUIRED;
}

extern const struct queue_params wire_control_params;
/* What this release asks for, and the least that works, for an I/O queue. */
extern const struct queue_params wire_io_queue_params, wire_io_queue_params_min;

struct wire_private_data {
	le32 magic;
	uint8_t reserved[12];
	struct id token; /* none for a control link; else from WIRE_OPENED, and good once */
};

/* Control messages. A receiver ignores bytes beyond those it knows. */

enum wire_type {
	WIRE_HELLO = 1,
	WIRE_REFUSAL = 2,
	WIRE_TLS = 3,
	WIRE_ECHO = 4,
	WIRE_PING = 5,
	WIRE_PONG = 6,
	WIRE_LIST = 7,
	WIRE_LOOKUP = 8,
	WIRE_EXPORT = 9,
	WIRE_OPEN = 10,
	WIRE_OPENED = 11,
	WIRE_FENCE = 12,
	WIRE_FENCED = 13,
	WIRE_CLOSE = 14,
	WIRE_CLOSED = 15,
	WIRE_TEST = 16,
	WIRE_TEST_READY = 17,
	WIRE_TEST_WRITTEN = 18,
	WIRE_CHECKPOINT = 19,
	WIRE_GRANTS = 20,
	WIRE_USAGE = 21,
	WIRE_WRITERS = 22,
	WIRE_TYPE_COUNT
};

/* Alone, this is CLOSE and CLOSED; followed by any bytes, TLS and ECHO. */
struct wire_header {
	le32 type;
	le32 flags;
};

enum {
	WIRE_HELLO_AUTHENTICATE = BIT(0),
	WIRE_HELLO_SELF_TEST = BIT(1), /* every server sets it, except those of release 0.1.0 */
};

/* The same in every version, as is the refusal, so that a mismatch can be explained. */
struct wire_hello {
	struct wire_header header;
	le32 lowest_version;
	le32 highest_version;
};

enum wire_reason {
	WIRE_REASON_UNAVAILABLE = 1, /* may pass by itself */
	WIRE_REASON_DENIED = 2,      /* needs somebody to change a setting */
	WIRE_REASON_LOST = 3,        /* this session can never go on */
	WIRE_REASON_STOPPED = 4,     /* the export is closing, with every answered write synced */
};

/* The server's last word. */
struct wire_refusal {
	struct wire_header header;
	le32 reason;
	le32 reserved;
	char text[768];
};

/*
 * PING, PONG, FENCE and FENCED: a lease in ms, the export's size, and a generation. TEST_WRITTEN:
 * the first wrong byte that the peer's WRITEs left, or all ones. WRITERS: a writer mark.
 */
struct wire_number {
	struct wire_header header;
	le64 value;
};

/* A writer mark stays the same for as long as no other session writes, and then it rises. */
enum {
	WIRE_MARK_SHARED = 0,    /* another session may be writing now */
	WIRE_MARK_STATELESS = 1, /* the export is read-only, and knows nothing of earlier writers */
	WIRE_MARK_FIRST = 2,
};

enum {
	WIRE_PING_RESTARTING = BIT(0), /* the client is about to hang up and start again */
};

enum wire_layout {
	WIRE_LAYOUT_BUFFER,
	WIRE_LAYOUT_EXPORT,
	WIRE_LAYOUT_UNALIGNED,
	WIRE_LAYOUT_COUNT
};

/* TEST and TEST_READY: the sender's scratch region. */
struct wire_test {
	struct wire_header header;
	le64 address;
	le32 key;
	le32 bytes;
	le32 layout;
	le32 reserved;
};

/* LIST asks for the first export after this name; LOOKUP for this one. */
struct wire_name {
	struct wire_header header;
	char name[EXPORT_NAME_BYTES];
};

enum {
	WIRE_EXPORT_READ_ONLY = BIT(0), /* for this caller */
	WIRE_EXPORT_ROTATIONAL = BIT(1),
	WIRE_EXPORT_VOLATILE = BIT(2),
	WIRE_EXPORT_ONE_SIDED_READS = BIT(3),
	WIRE_EXPORT_ONE_SIDED_WRITES = BIT(4),
	WIRE_EXPORT_COMPLETE = BIT(5) | BIT(6), /* always set: the instance and limits are there */
};

/* A struct block_limits. */
struct wire_limits {
	le32 logical_block_size;
	le32 physical_block_size;
	le32 minimum_io_size;
	le32 optimal_io_size;
	le32 discard_granularity;
	le32 reserved;
};

struct wire_export {
	struct wire_header header;
	struct id id_copy; /* where release 0.2.0 reads the id */
	le64 size;
	le32 block_bytes;
	le32 reserved;
	char name[EXPORT_NAME_BYTES]; /* empty at the end of a list */
	struct id instance;           /* as OPENED would give it */
	struct wire_limits limits;
	struct id id;
};

struct wire_limits wire_limits_of(const struct block_limits *limits);
struct block_limits wire_limits_read(const struct wire_limits *limits);

/* A point in an export's history that its server has made durable. All zeroes means none. */
struct checkpoint {
	struct id branch; /* the instance that made it */
	uint64_t serial;  /* counts on from one branch to the next */
};

struct wire_checkpoint {
	struct id branch;
	le64 serial;
};

enum {
	WIRE_OPEN_WRITE = BIT(0),
	WIRE_OPEN_TAKEOVER = BIT(1),
	WIRE_OPEN_ENCRYPT = BIT(2),
	WIRE_OPEN_PLAIN = BIT(3),      /* with neither, the server's setting holds */
	WIRE_OPEN_ALL_QUEUES = BIT(4), /* fewer will not do */
	WIRE_OPEN_NO_WRITER = BIT(5),  /* a reader that will not share the export with one */
	WIRE_OPEN_HANDOVER = BIT(6), /* the takeover is a migration, which the old writer is told */
};

/* Opens the export of the last LOOKUP. */
struct wire_open {
	struct wire_header header;
	le64 features;
	struct id session;
	le64 generation; /* counts the session's OPENs, from 1 */
	struct id lease_token;
	le64 run;   /* counts the starts of clients with this token */
	le64 epoch; /* 0, or the one to resume; with WIRE_OPEN_NO_WRITER, the writer mark */
	le64 lease_ms;
	le32 path;
	le32 queue_count; /* up to WIRE_BASE_QUEUES */
	le32 queue_depth;
	le32 message_bytes;
	le32 message_count;
	le32 more_queue_count; /* beyond those */
	char holder[WIRE_HOLDER_BYTES];
	struct wire_checkpoint checkpoint; /* the latest that the client has seen */
};

enum {
	WIRE_OPENED_ENCRYPTED = BIT(0),
};

struct wire_io_queue {
	struct id token;
	le32 staging_key;
	le32 reserved;
};

struct wire_opened {
	struct wire_header header;
	le64 features;
	struct id instance; /* changes when the server opens the export again */
	struct id cache;    /* changes when unflushed writes may have been lost */
	le64 epoch;
	le64 size;
	le32 reserved[3];
	le32 staging_bytes;
	le32 queue_count;
	le32 queue_depth;
	le32 message_bytes;
	le32 message_count;
	struct wire_io_queue io_queues[WIRE_BASE_QUEUES];
	char notice[512]; /* why this is less than the export usually gives; or empty */
	le64 reserved_address;
	le64 staging_addresses[WIRE_BASE_QUEUES];
	struct wire_checkpoint checkpoint; /* the server's latest */
	/* These need be there only if there are that many queues. */
	struct wire_io_queue more_io_queues[WIRE_MORE_QUEUES];
	le64 more_staging_addresses[WIRE_MORE_QUEUES];
};

/* A queue's entry in `io_queues` or `staging_addresses` of OPENED, which each have two parts. */
#define WIRE_QUEUE_ENTRY(opened, array, index)                                                     \
	((index) < WIRE_BASE_QUEUES ? &(opened)->array[index]                                      \
				    : &(opened)->more_##array[(index)-WIRE_BASE_QUEUES])

struct wire_checkpoint_message {
	struct wire_header header;
	struct wire_checkpoint checkpoint;
};

static inline struct wire_checkpoint checkpoint_to_wire(const struct checkpoint *checkpoint)
{
	return (struct wire_checkpoint){checkpoint->branch, to_le64(checkpoint->serial)};
}

static inline struct checkpoint checkpoint_from_wire(const struct wire_checkpoint *checkpoint)
{
	return (struct checkpoint){checkpoint->branch, from_le64(checkpoint->serial)};
}

enum {
	WIRE_GRANTS_WRITABLE = BIT(0), /* the same in all of a connection's messages */
};

struct wire_offer {
	le32 part_shift;      /* a part has 2 to this power bytes; it never changes */
	char why_staged[512]; /* why no grant is to be expected for now; or empty */
};

/* Followed by `count` of struct wire_grant. The next comes only after the answer. */
struct wire_grants {
	struct wire_header header;
	le32 count;
	struct wire_offer offer;
};

struct wire_grant {
	le64 offset; /* of a part, in the export */
	le64 address;
	le32 bytes; /* 0 recalls the part */
	le32 key;
};

enum {
	WIRE_USAGE_ANSWER = BIT(0), /* to GRANTS: no transfer uses a recalled part any more */
};

/* A connection's one-sided transfers so far, by DISK_READ and DISK_WRITE. */
struct wire_totals {
	le64 counts[2];
	le64 bytes[2];
};

/* Followed by an le16 for each slot: the weight of its transfers since the last such message. */
struct wire_usage {
	struct wire_header header;
	struct wire_totals totals;
	le32 slot_count;
	le32 reserved;
};

static inline unsigned wire_slot_of(uint64_t part_number)
{
	return part_number % WIRE_SLOT_COUNT;
}

/* About what it costs to stage, in requests of 4 KiB. */
static inline unsigned wire_read_weight(uint32_t length)
{
	return 1 + length / (16 * KIB);
}

/* An I/O queue's messages are runs of these records, each with any inline payload, padded to 8
 * bytes. */

enum {
	WIRE_REQUEST_INLINE = BIT(7)
}; /* the lower flags are enum disk_flag */

struct wire_request {
	uint8_t command; /* enum disk_command */
	uint8_t flags;
	le16 tag; /* below the queue depth, and not in use */
	le32 length;
	le64 offset;
	le32 staging_offset;
	le32 buffer_key; /* with buffer_address: where a read's data goes, unless inline */
	union {
		le64 buffer_address;
		struct {
			le32 reserved;
			le32 extent_count;
		};
	};
};

enum wire_status {
	WIRE_OK = 0,
	WIRE_IO_ERROR = 1,
	WIRE_INVALID = 2,
	WIRE_NO_SPACE = 3,
	WIRE_READ_ONLY = 4,
	WIRE_UNSUPPORTED = 5,
	WIRE_SYNC_FAILED = 6, /* these two end the session */
	WIRE_SHRUNK = 7,
};

struct wire_reply {
	le16 tag;
	le16 status;
	le32 inline_bytes;
	le32 disk_us;
	le32 limit_us; /* held back by a rate limit or a move */
};

struct wire_extent {
	le32 length;
	le32 flags;
};

static inline struct wire_header wire_header(enum wire_type type, uint32_t flags)
{
	return (struct wire_header){to_le32(type), to_le32(flags)};
}

static inline bool wire_has_flag(const struct wire_header *header, uint32_t flag)
{
	return (from_le32(header->flags) & flag) != 0;
}

static inline size_t wire_padded(size_t size)
{
	return round_up(size, 8);
}

/* Checks a control message's type and size, and terminates its text. */
int wire_check_control(void *message, size_t size, struct error *error);

/* Gives -EPROTO, with a sentence that blames the peer for having sent `what`. */
int wire_violation(struct error *error, const char *what);

/* Whether a reader that would not share has missed a writer. */
static inline bool wire_mark_has_risen(uint64_t earlier, uint64_t mark)
{
	return earlier >= WIRE_MARK_FIRST && mark > earlier;
}

int wire_explain_risen_mark(struct error *error);

enum wire_reason wire_reason_of(enum error_class class);
/* Unavailable is -EAGAIN, denied -EACCES, lost -ESTALE and stopped -ESHUTDOWN. */
enum error_class wire_reason_class(uint32_t reason);

enum wire_status wire_status_of(int code);
int wire_status_code(uint32_t status);

/* FOREVER is the largest number in both units. */
uint64_t wire_ms_of(uint64_t duration);
uint64_t wire_ms_duration(uint64_t ms);

/* "staged", "one-sided reads" or "one-sided". */
const char *wire_data_path_name(bool reads_are_one_sided, bool all_is_one_sided);
