/* An export has one writer, so all jobs with the same target share one handle. */
#pragma once

#include <config-host.h>

#include <fio.h>
#include <rdma-nbd.h>

struct engine_options {
	void *padding; /* fio takes an option at offset 0 for none */
	char *target;
	char *more_targets;
	char *key_file;
	char *state_dir;
	unsigned no_auth;
	unsigned encrypt; /* as flags of the open */
	unsigned registers_buffers;
	unsigned spins;
};

/* The first job opens the handle, with its own options. NULL means that the job has failed. */
struct rdma_nbd *session_join(struct thread_data *td);
/* Whether the handle is a writer, and no other job has it. */
bool session_needs_last_flush(struct rdma_nbd *handle);
/* The last one closes it, and gets the result of that. */
int session_leave(struct rdma_nbd *handle);

int session_take_queue(struct rdma_nbd *handle, unsigned *index, struct rdma_nbd_queue **queue);
void session_return_queue(struct rdma_nbd *handle, unsigned index);
