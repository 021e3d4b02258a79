/* Takes a link apart, in the blocking pool. The owner hears as soon as its memory is safe. */
#include <stdlib.h>

#include "common/link/rdma/connection.h"

/* Chelsio's driver would close in an orderly way, and flush nothing until the peer has answered. */
int teardown_hang_up(struct connection *connection, struct error *error)
{
	queues_halt(&connection->queues);
	if (connection->is_connected)
		rdma_disconnect(connection->id);
	connection->is_connected = false;
	return 0;
}

/*
 * In the error state a card may still be finishing a transfer, and on Intel's and Chelsio's a reset
 * does nothing: only destroying the queue pair proves that it has stopped. Soft-RoCE does stop on a
 * reset, and can take seconds to destroy, which a failover must not wait for.
 */
static void stop_card(struct connection *connection)
{
	teardown_hang_up(connection, NULL);
	if (!connection->is_soft_roce || !queues_reset(&connection->queues))
		queues_destroy(&connection->queues, connection->id);
}

static void free_buffers(struct connection *connection)
{
	if (connection->buffers == NULL)
		return;

	struct link_mr pages = *connection->buffers;

	mr_remove(connection->buffers);
	pages_unmap(pages.base, pages.size);
}

static bool is_abandoned(const struct connection *connection)
{
	return connection->destroying == NULL;
}

static void report_stopped(struct task *task)
{
	struct connection *connection = container_of(task, struct connection, report_stopped);

	wait_group_done(connection->destroying, connection->main_loop);
}

static void teardown_work(struct job *job)
{
	struct connection *connection = container_of(job, struct connection, job);

	if (connection->rejection[0] != '\0')
		setup_reject(connection->id, connection->rejection);
	stop_card(connection);
	free_buffers(connection);
	if (!is_abandoned(connection))
		loop_post(connection->main_loop, &connection->report_stopped);
	queues_destroy(&connection->queues, connection->id);
	pd_release(connection->pd);
	cm_destroy(&connection->id);
}

static void teardown_done(struct job *job)
{
	struct connection *connection = container_of(job, struct connection, job);

	abandoned_remove(&connection->abandoned);
	free(connection->sender.slots);
	free(connection->receiver.slots);
	free(connection);
}

void teardown_start(struct connection *connection)
{
	connection->report_stopped.run = report_stopped;
	/* The libraries must not be wound up under a thread that is still in them. */
	connection->job = (struct job){.work = teardown_work,
				       .done = teardown_done,
				       .must_finish = !is_abandoned(connection)};
	loop_offload_urgent(connection->main_loop, &connection->job);
}
