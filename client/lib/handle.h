/*
 * A handle: a session, the thread that runs its main loop, and the caller's queues. The caller's
 * threads reach the session only through handle_run().
 */
#pragma once

#include "client/lib/call.h"
#include "client/lib/caller_queue.h"
#include "client/session/session.h"
#include "common/loop/spinner.h"
#include "common/state/store.h"

/* Turns what the caller gives to rdma_nbd_open() into what a session is started with. */

struct open_plan {
	struct client_session_settings settings;
	struct keyring *keyring; /* the plan's own; NULL for no authentication */
	struct state_directory state_directory;
	enum spin_policy wait_spin;
};

/* A piece of work for the main loop, which a caller's thread waits for. */
struct main_call {
	struct rdma_nbd *handle;
	/* -EINPROGRESS means that main_call_finish() follows. */
	int (*run)(struct main_call *call);
	void *argument;
	struct error *error;

	struct task task;
	struct list node; /* while it waits for an event */
	int result;
	sem_t done;
};

struct rdma_nbd {
	struct callbacks callbacks;
	struct open_plan plan;
	struct loop *main_loop;
	pthread_t thread;
	struct rdma_nbd_queue queues[VOLUME_QUEUES_MAX];
	struct loop *loops[VOLUME_QUEUES_MAX]; /* those of the queues */
	unsigned queue_count;
	atomic_bool has_started; /* and so the volume is valid */

	_Atomic uint64_t timeout; /* of each call that waits */
	sem_t io_turn;            /* one such call makes a request at a time */
	atomic_bool is_first_queue_given;
	pthread_mutex_t exclusive_lock; /* one registration or shutdown at a time */

	/* The main loop's. */
	struct client_session *session;
	int start_result; /* -EINPROGRESS until it is known */
	struct error start_error;
	struct list start_waiters;
	struct main_call *exclusive; /* the registration or shutdown that is under way */
	bool is_shut_down;
	struct wait_group closing_queues;
	struct task queues_closed, session_stopped;
};

static inline struct callbacks *handle_callbacks(struct rdma_nbd *handle)
{
	return handle != NULL ? &handle->callbacks : NULL;
}

/* For the caller's threads. Each blocks. */

/* These two start the call's clock. */
int handle_await_start(struct rdma_nbd *handle, struct call *call);

int handle_run(struct rdma_nbd *handle, int (*run)(struct main_call *call), void *argument,
	       struct error *error);
