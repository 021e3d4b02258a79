/*
 * librdma-nbd: reads and writes an export of rdma-nbd-server, with no kernel device in between.
 * The manual is librdma-nbd(3). Build with `pkg-config --cflags --libs librdma-nbd`.
 *
 * A function that returns an int gives a negative errno on failure, and then rdma_nbd_last_error()
 * has a sentence with the cause and the next step. Any thread may make any call, but only one
 * thread at a time may use a queue.
 *
 * Every struct that begins with `struct_size` can grow. Zero it, and set that field to its sizeof.
 * After a fork, a handle works only in the parent.
 */
#ifndef RDMA_NBD_H
#define RDMA_NBD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct rdma_nbd;       /* a session with one export */
struct rdma_nbd_queue; /* belongs to its handle */

/* The calling thread's latest failure. It holds until that thread's next one. */
const char *rdma_nbd_last_error(void);
/* Its reason code, such as "lease-held"; or "" if the errno says all. It holds as long. */
const char *rdma_nbd_last_reason(void);
const char *rdma_nbd_version(void);

/* Opening and closing. */

#define RDMA_NBD_FOREVER UINT64_MAX
#define RDMA_NBD_TARGETS_MAX 8
#define RDMA_NBD_QUEUES_MAX 64
#define RDMA_NBD_QUEUE_DEPTH_MAX 1024

enum rdma_nbd_open_flag {
	RDMA_NBD_READ_ONLY = 1 << 0,    /* take no lease, and refuse writes */
	RDMA_NBD_TAKEOVER = 1 << 1,     /* take the export from its present writer */
	RDMA_NBD_NO_AUTH = 1 << 2,      /* for a server that runs with --no-auth */
	RDMA_NBD_ENCRYPT = 1 << 3,      /* with neither flag, the server chooses */
	RDMA_NBD_NO_ENCRYPT = 1 << 4,   /* refuse a server that insists on it */
	RDMA_NBD_FAILOVER = 1 << 5,     /* use the first path that is up, not the least busy */
	RDMA_NBD_FEWER_QUEUES = 1 << 6, /* accept fewer queues if memory is short */
	RDMA_NBD_NO_SPIN = 1 << 7,      /* a call that waits goes to sleep at once */
	RDMA_NBD_USE_TOS = 1 << 8,      /* `tos` is set */
	RDMA_NBD_OPEN_ASYNC = 1 << 9,   /* return from the open without waiting for the server */
	RDMA_NBD_SHARED = 1 << 10,      /* as a reader, accept that another client writes */
};

enum rdma_nbd_state {
	RDMA_NBD_STARTING,
	RDMA_NBD_LIVE,
	RDMA_NBD_RECONNECTING, /* requests wait */
	RDMA_NBD_FAILED,       /* requests fail, for good */
};

enum rdma_nbd_log_level {
	RDMA_NBD_LOG_INFO,
	RDMA_NBD_LOG_WARNING,
	RDMA_NBD_LOG_ERROR,
};

struct rdma_nbd_info {
	uint32_t struct_size;
	uint32_t state;      /* enum rdma_nbd_state */
	uint64_t size;       /* of the export, in bytes; it may grow */
	uint32_t block_size; /* the smallest efficient write; any alignment works */
	uint32_t is_read_only;
	uint32_t queues;
	uint32_t queue_depth;
	uint32_t paths;
	uint32_t paths_up;
	uint64_t reconnects;
	uint64_t copied_bytes; /* data that the library has had to copy or encrypt */
	char export_name[256];
	char reason[768]; /* why it is not live; else empty */
};

/* A field that is 0 gets the default. Nothing that it points to is needed after the open. */
struct rdma_nbd_options {
	uint32_t struct_size;
	uint32_t flags;                  /* enum rdma_nbd_open_flag */
	const char *const *more_targets; /* further paths to the same export; ends with NULL */
	const char *key_file;            /* default: where the programs look */
	const char *state_dir;           /* for a writer's lease; default: the programs' */
	const char *source;              /* the local IP address to connect from */
	uint64_t wait_ms;                /* keep trying at the start for so long; default: once */
	uint64_t reconnect_timeout_ms;   /* how long requests wait in an outage; default: 10 min */
	uint32_t queues;                 /* default: 1 */
	uint32_t queue_depth;            /* requests that each queue holds; default: 128 */
	uint32_t tos;                    /* the type of service */
	uint32_t reserved;

	/*
	 * Called one at a time, on any thread, from the open to the end of the close. They must
	 * return quickly, and a call of the library from within them fails with -EDEADLK.
	 */
	void (*log)(void *context, enum rdma_nbd_log_level level, const char *line);
	void (*changed)(void *context, const struct rdma_nbd_info *info); /* its state or size */
	void *context;
};

/* The target is [rdma://|tcp://]HOST[:PORT][/EXPORT]. `options` may be NULL. */
int rdma_nbd_open(const char *target, const struct rdma_nbd_options *options,
		  struct rdma_nbd **handle);

/*
 * Waits for the requests in flight, which each get their `result`, then flushes, gives up the
 * lease, and frees the handle and its queues. A failure means that writes may have been lost; the
 * handle is freed all the same. No other thread may be in a call on the handle. NULL is allowed.
 */
int rdma_nbd_close(struct rdma_nbd *handle);
/* All of the close but the freeing. Other threads may go on calling, and get -ESHUTDOWN. */
int rdma_nbd_shutdown(struct rdma_nbd *handle);
/* Fails all requests, now and for good, so no call waits for the server. Unflushed writes may be
 * lost. */
int rdma_nbd_abort(struct rdma_nbd *handle);

int rdma_nbd_get_info(struct rdma_nbd *handle, struct rdma_nbd_info *info);
/* What `rdma-nbd-client status --json` shows for a client. The caller must free() it. */
int rdma_nbd_get_status(struct rdma_nbd *handle, char **json);
/* Here 0 means that requests fail as soon as no path is up, also in an outage under way. */
int rdma_nbd_set_reconnect_timeout(struct rdma_nbd *handle, uint64_t timeout_ms);

/* A further path to the same export. It is checked as any other, and connects in the background. */
int rdma_nbd_add_target(struct rdma_nbd *handle, const char *target);
/* Its requests go to the other paths. The last target cannot be removed. */
int rdma_nbd_remove_target(struct rdma_nbd *handle, const char *target);

/*
 * Calls that wait, one at a time for each handle. They take any buffer, offset and length.
 *
 * One that has waited for 0.1 s fails with -EINTR at a signal whose handler lacks SA_RESTART; with
 * a time-out, at any handler. After that or -ETIMEDOUT the buffer is the caller's again, and the
 * handle works on. A change may still land, whole or in part, but not after the next such call.
 */

/* From now on each fails with -ETIMEDOUT after so long, as does the close. Default: FOREVER. */
int rdma_nbd_set_timeout(struct rdma_nbd *handle, uint64_t timeout_ms);

enum rdma_nbd_request_flag {
	RDMA_NBD_FUA = 1 << 0,       /* write, trim, zero: end only once it is durable */
	RDMA_NBD_NO_HOLE = 1 << 1,   /* zero: keep the range allocated */
	RDMA_NBD_FAST_ZERO = 1 << 2, /* zero: rather fail with -ENOTSUP than write zeroes */
};

enum rdma_nbd_extent_flag {
	RDMA_NBD_EXTENT_HOLE = 1 << 0,
	RDMA_NBD_EXTENT_ZERO = 1 << 1,
};

struct rdma_nbd_extent {
	uint32_t length;
	uint32_t flags; /* enum rdma_nbd_extent_flag */
};

int rdma_nbd_read(struct rdma_nbd *handle, void *data, size_t length, uint64_t offset);
int rdma_nbd_write(struct rdma_nbd *handle, const void *data, size_t length, uint64_t offset,
		   uint32_t flags);
/* Makes every write that has ended durable, on whichever queue it was made. */
int rdma_nbd_flush(struct rdma_nbd *handle);
int rdma_nbd_trim(struct rdma_nbd *handle, uint64_t length, uint64_t offset, uint32_t flags);
int rdma_nbd_zero(struct rdma_nbd *handle, uint64_t length, uint64_t offset, uint32_t flags);
/* Returns how many it has filled in. They start at `offset`, and may end before the range does. */
int rdma_nbd_extents(struct rdma_nbd *handle, uint64_t length, uint64_t offset,
		     struct rdma_nbd_extent *extents, uint32_t room);

/* Registered buffers. */

/*
 * From now on, a request whose data lies within this memory is not copied, unless the connection
 * is encrypted. The memory must be writable; over RDMA it is pinned. Until rdma_nbd_unregister()
 * or the close has returned, trust the server with all of it: it can write to any byte at any time.
 * Until then, do not unmap or remap it, or drop it with madvise(): the card keeps the old pages.
 */
int rdma_nbd_register(struct rdma_nbd *handle, void *base, size_t size);
/* Ends the server's access. A request that has not ended still needs the memory, and is copied. */
int rdma_nbd_unregister(struct rdma_nbd *handle, void *base);

/* Queues. */

#define RDMA_NBD_LENGTH_MAX (1U << 30) /* of one request */

enum rdma_nbd_command {
	RDMA_NBD_CMD_READ,
	RDMA_NBD_CMD_WRITE,
	RDMA_NBD_CMD_FLUSH, /* has no range */
	RDMA_NBD_CMD_TRIM,
	RDMA_NBD_CMD_ZERO,
	RDMA_NBD_CMD_EXTENTS, /* `data` is an array of struct rdma_nbd_extent */
};

/* It and its data are the library's from the submit until a poll returns it, or until the close. */
struct rdma_nbd_request {
	uint32_t struct_size;
	uint16_t command; /* enum rdma_nbd_command */
	uint16_t flags;   /* enum rdma_nbd_request_flag */
	uint64_t offset;
	uint64_t length;
	void *data;
	void *context;         /* the caller's */
	uint32_t extent_count; /* going in, the room at `data`; coming out, how many are there */
	int32_t result;        /* coming out: 0 or a negative errno */
};

/* Gives the same queue for the same index, which counts from 0. */
int rdma_nbd_get_queue(struct rdma_nbd *handle, uint32_t index, struct rdma_nbd_queue **queue);

/*
 * Sends the requests as one batch, without waiting, and returns how many it took. It stops at a
 * full queue or at a request that is not valid; if that is the first, it fails, with -EAGAIN for a
 * full queue. Requests in flight are not ordered.
 */
int rdma_nbd_submit(struct rdma_nbd_queue *queue, struct rdma_nbd_request *const *requests,
		    uint32_t count);
/*
 * Returns how many requests have ended, at most `room`, and puts them in `ended`. While there is
 * none but some are in flight, it waits for up to `timeout_ms`, which is without limit if negative.
 * A signal can end an unlimited wait with -EINTR, as it can the calls that wait.
 */
int rdma_nbd_poll(struct rdma_nbd_queue *queue, struct rdma_nbd_request **ended, uint32_t room,
		  int timeout_ms);
/*
 * Returns a descriptor for any event loop. When it is readable, call rdma_nbd_poll() with a
 * time-out of 0 until that returns 0. Do not read or close it.
 */
int rdma_nbd_queue_fd(struct rdma_nbd_queue *queue);
/* Returns the result of a request that has ended, and for a failure sets the last error. */
int rdma_nbd_check(struct rdma_nbd *handle, const struct rdma_nbd_request *request);

#ifdef __cplusplus
}
#endif

#endif
