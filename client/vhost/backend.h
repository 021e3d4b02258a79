/*
 * The back end of the vhost-user protocol: one VMM at a time sets up the block device through a
 * socket. All calls are made on the main loop, unless they say otherwise.
 */
#pragma once

#include "client/vhost/block.h"

enum {
	VHOST_FDS_MAX = 8, /* of one message, which limits a whole table of regions too */
	VHOST_CONFIG_BYTES_MAX = 256,
};

/* In the host's byte order. */
struct vhost_message {
	struct vhost_header {
		uint32_t type, flags, size;
	} header;
	union vhost_payload {
		uint64_t number;
		struct vhost_vring_state state;
		struct vhost_vring_addr addresses;
		struct {
			uint32_t count, padding;
			struct guest_region regions[VHOST_FDS_MAX];
		} table;
		struct {
			uint64_t size, offset;
			uint16_t queue_count, queue_size; /* of the in-flight area alone */
		} area;
		struct {
			uint32_t offset, size, flags;
			uint8_t bytes[VHOST_CONFIG_BYTES_MAX];
		} config;
	} payload;
	size_t received_bytes;
	int fds[VHOST_FDS_MAX];
	unsigned fd_count;
};

enum vhost_state {        /* what it waits for */
	VHOST_IDLE,       /* a VMM to connect */
	VHOST_SERVING,    /* a message */
	VHOST_STOPPING,   /* the requests of a queue that the VMM is stopping */
	VHOST_FLUSHING,   /* the flush after that, in a migration */
	VHOST_ABANDONING, /* the requests of a VMM that has gone, so that none lands after its
			     replay */
	VHOST_CLOSED,
};

/* Starts zeroed. */
struct vhost_backend {
	/* Set by the owner. */
	void (*guest_started)(struct vhost_backend *backend);

	enum vhost_state state;
	struct block_device device;
	struct accept_watch acceptor;
	int fd, next_fd;
	_Atomic pid_t vmm; /* see vhost_backend_claim() */
	struct watch messages;
	struct vhost_message message;
	struct task review, step_done, *closed;

	uint64_t protocol_features;
	int channel_fd; /* for our own messages */
	struct shared_area inflight;
	unsigned inflight_queue_count, inflight_queue_size;
	uint64_t told_capacity;
	struct timer quiet_timer;
};

/* The listening socket stays the caller's. */
void vhost_backend_open(struct vhost_backend *backend, struct loop *main_loop,
			const struct volume *volume, uint32_t sector_bytes, int listening_fd);
/* Hangs up, waits for the requests that are on the disk, and defers `closed`. */
void vhost_backend_close(struct vhost_backend *backend, struct task *closed);

/* For when the volume may have grown. */
void vhost_backend_note_size(struct vhost_backend *backend);
/* From any thread. Fails with -EBUSY while a VMM is connected, and otherwise keeps any out. */
int vhost_backend_claim(struct vhost_backend *backend, struct error *error);
bool vhost_backend_is_connected(const struct vhost_backend *backend);
/* NULL unless a bad ring has stopped the device. */
const char *vhost_backend_fault(struct vhost_backend *backend);
