/*
 * Destroys a link's queues. Stopping a queue pair is quick, but freeing it need not be: Soft-RoCE
 * waits seconds for a packet that waits for ARP. Heartbeats and a failover must not wait with it.
 */
#include <pthread.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/link/rdma/domain.h"
#include "common/link/rdma/explain.h"
#include "common/link/rdma/queues.h"

#define FREEING_PATIENCE (100 * MILLISECOND)

struct remains {
	struct queues queues;
	struct rdma_domain *domain;
};

static atomic_uint remains_count;

/* The libraries must not be wound up under a thread that is still in them. */
static void wait_for_remains(void)
{
	while (atomic_load(&remains_count) > 0)
		usleep(1000);
}

static void wait_at_exit(void)
{
	(void)atexit(wait_for_remains);
}

static bool move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE) == 0;
}

/* A queue pair that lived on could let an old write land on newer data. */
static void free_queue_pair(struct ibv_qp *qp, bool is_halted)
{
	int result = ibv_destroy_qp(qp);

	report_release(result, "a queue pair");
	if (result != 0 && result != EIO && !is_halted) {
		log_error("the RDMA device will not stop a queue pair, so this program must end to "
			  "keep the data safe; see 'dmesg'");
		abort();
	}
}

static void free_queues(const struct queues *queues, bool is_halted)
{
	if (queues->qp != NULL)
		free_queue_pair(queues->qp, is_halted);
	if (queues->cq != NULL)
		report_release(ibv_destroy_cq(queues->cq), "a completion queue");
	if (queues->channel != NULL)
		report_release(ibv_destroy_comp_channel(queues->channel), "a completion channel");
}

static void *free_remains(void *argument)
{
	struct remains *remains = argument;

	free_queues(&remains->queues, true);
	domain_release(remains->domain);
	free(remains);
	remains_count--;
	return NULL;
}

/* Waits a moment, so that as a rule their locked memory is free for the next link. */
static void free_on_a_thread(const struct queues *queues, struct rdma_domain *domain)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct remains *remains = allocate(sizeof(*remains));
	struct timespec deadline;
	pthread_t thread;

	*remains = (struct remains){*queues, domain};
	pthread_once(&once, wait_at_exit);
	remains_count++;
	domain->holder_count++;
	/* Their late events are nobody's. */
	queues->qp->qp_context = queues->cq->cq_context = NULL;
	if (pthread_create(&thread, NULL, free_remains, remains) != 0) {
		free_remains(remains);
		return;
	}
	clock_gettime(CLOCK_REALTIME, &deadline);

	uint64_t nanoseconds = (uint64_t)deadline.tv_nsec + FREEING_PATIENCE;

	deadline.tv_sec += (time_t)(nanoseconds / SECOND);
	deadline.tv_nsec = (long)(nanoseconds % SECOND);
	if (pthread_timedjoin_np(thread, NULL, &deadline) != 0)
		pthread_detach(thread);
}

bool queues_halt(struct queues *queues)
{
	return queues->qp != NULL && move_to(queues->qp, IBV_QPS_ERR);
}

void queues_destroy(struct queues *queues, struct rdma_cm_id *id, struct link_domain *domain)
{
	bool is_halted = queues_halt(queues);

	if (queues->qp != NULL)
		id->qp = NULL;
	/* In the error state a card may still be finishing a transfer. After a reset it is not. */
	if (is_halted && move_to(queues->qp, IBV_QPS_RESET))
		free_on_a_thread(queues, container_of(domain, struct rdma_domain, base));
	else
		free_queues(queues, is_halted);
	*queues = (struct queues){0};
}
