/*
 * One ublk queue, on the loop of one of the volume's. Each tag has a fixed buffer in the pool, to
 * and from which the kernel copies, and is always either with the kernel or with the disk.
 */
#pragma once

#include "client/device/ublk/abi.h"
#include "client/session/volume.h"

struct ublk_queue {
	/* Set by the owner. ended() is called last, on the queue's loop. */
	const struct volume *volume;
	int fd;
	uint16_t number;
	void (*ended)(struct ublk_queue *queue);
	void *owner;

	const struct ublksrv_io_desc *requests; /* by tag, written by the kernel */
	size_t mapped_bytes;
	struct ublk_tag *tags;
	unsigned live_count; /* tags that the kernel has not cancelled */
	struct task start;
};

int ublk_queue_open(struct ublk_queue *queue, const struct ublksrv_ctrl_dev_info *info);
/* From any thread. It then runs until the device is stopped. */
void ublk_queue_start(struct ublk_queue *queue);
/* Harmless on one that was never opened. */
void ublk_queue_close(struct ublk_queue *queue);
