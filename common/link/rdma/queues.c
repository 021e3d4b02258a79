#include "common/link/rdma/queues.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/cpus.h"
#include "common/base/host.h"
#include "common/base/log.h"
#include "common/link/rdma/libraries.h"
#include "common/link/rdma/strerror.h"

enum {
	/* Some cards refuse a tiny queue. */
	DEPTH_MIN = 16,
	/* Before rdma-core 46, hns refuses more, or miscopies it where its ring wraps. */
	HUAWEI_INLINE_BYTES_MAX = 32,
};

/* No query gives the inline limit. These suit ConnectX, Broadcom and Intel, then any card. */
static const uint32_t inline_steps[] = {188, 96, 48, 0};

struct attempt {
	struct rdma_cm_id *id;
	struct ibv_pd *pd;
	struct ibv_qp_init_attr attributes;
	uint32_t receive_count;
	uint32_t span_limit;
};

/*
 * This thread may run where the workers may, and a worker tends to wake on the CPU of its
 * interrupt. I/O queues take turns apart from control links, so that they spread evenly.
 */
static int choose_vector(const struct ibv_context *verbs, bool is_io_queue)
{
	static atomic_uint turns[2];
	cpu_set_t near = cpus_near_cards(verbs->device->name);
	cpu_set_t wanted = {0};

	sched_getaffinity(0, sizeof(wanted), &wanted);
	return (int)cpus_choose_vector(&wanted, &near, (unsigned)verbs->num_comp_vectors,
				       turns[is_io_queue]++);
}

static int create_completion_queue(struct queues *queues, struct device_user *user,
				   struct ibv_context *verbs, uint32_t entry_count, int vector,
				   struct error *error)
{
	errno = 0;
	queues->channel = ibv_create_comp_channel(verbs);
	if (queues->channel == NULL)
		return strerror_call(verbs_errno(), "create a completion channel", error);
	fcntl(queues->channel->fd, F_SETFL, O_NONBLOCK);
	queues->cq = ibv_create_cq(verbs, (int)entry_count, user, queues->channel, vector);
	if (queues->cq == NULL)
		return strerror_call(verbs_errno(), "create a completion queue", error);
	return 0;
}

/* A gather list lies where inline data would, so one of this length makes no request larger. */
static uint32_t spans_within(const struct attempt *attempt, uint32_t inline_bytes)
{
	return (uint32_t)max_u64(
		1, min_u64(inline_bytes / sizeof(struct ibv_sge), attempt->span_limit));
}

static int try_queue_pair(struct queues *queues, struct attempt *attempt, uint32_t depth,
			  uint32_t inline_bytes)
{
	struct ibv_qp_init_attr attributes;

	attempt->attributes.cap = (struct ibv_qp_cap){
		.max_send_wr = depth,
		.max_recv_wr = (uint32_t)max_u64(attempt->receive_count, DEPTH_MIN),
		.max_send_sge = spans_within(attempt, inline_bytes),
		.max_recv_sge = 1,
		.max_inline_data = inline_bytes,
	};
	attributes = attempt->attributes;
	errno = 0;
	if (rdma_create_qp(attempt->id, attempt->pd, &attributes) != 0)
		return verbs_errno();
	queues->qp = attempt->id->qp;
	attempt->attributes.cap = attributes.cap;
	return 0;
}

/* Depth and inline size share one budget on many cards. Inline is the one to give up first. */
static int step_down(struct queues *queues, struct attempt *attempt, uint32_t depth)
{
	for (;; depth = (uint32_t)max_u64(depth / 2, DEPTH_MIN)) {
		int err = 0;

		for (size_t i = 0; i < ARRAY_LENGTH(inline_steps); i++) {
			err = try_queue_pair(queues, attempt, depth, inline_steps[i]);
			if (err == 0)
				return 0;
		}
		if (depth <= DEPTH_MIN)
			return err;
	}
}

/* Then the kernel refuses a queue pair's attributes, which is no fault of the card's. */
static bool has_peer_given_up(struct rdma_cm_id *id)
{
	struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_INIT};
	int mask;

	return rdma_init_qp_attr(id, &attributes, &mask) != 0 && errno == EINVAL;
}

static int explain_refusal(int err, const struct rdma_pd *pd, const struct ibv_qp_cap *cap,
			   struct error *error)
{
	struct verbs_libraries libraries = verbs_libraries();
	const char *advice = "look in 'dmesg' for the driver's reason or a firmware syndrome";

	if (libraries.is_mixed)
		advice = MIXED_LIBRARIES_ADVICE;
	else if (err == -ENOMEM && host_memlock_limit() != UINT64_MAX)
		advice = "queues count against the memlock limit, so " MEMLOCK_ADVICE;
	return error_set(error, err,
			 "%s (firmware %s) refuses even the smallest RC queue pair (%u sends, %u "
			 "receives, 1 SGE, no inline data): %s (%s); %s",
			 pd_device(pd), pd->limits.fw_ver, cap->max_send_wr, cap->max_recv_wr,
			 strerror(-err), libraries.text, advice);
}

static void note_step_down(const char *device, uint32_t depth, uint32_t wished_depth,
			   uint32_t inline_bytes)
{
	static atomic_bool has_noted;

	if (has_noted || (depth == wished_depth && inline_bytes == inline_steps[0]))
		return;
	/* A shallow queue matters more than inline data, and may show only on a later link. */
	has_noted = depth < wished_depth || wished_depth > 2 * LINK_MESSAGE_SLOTS;
	log_limited(LOG_LEVEL_INFO,
		    "%s grants a send queue of %u with %u inline bytes, not %u with %u; running on "
		    "what it grants",
		    device, depth, inline_bytes, wished_depth, inline_steps[0]);
}

int queues_create(struct queues *queues, struct device_user *user, struct rdma_cm_id *id,
		  struct rdma_pd *pd, const struct queue_params *queue_params, struct error *error)
{
	uint32_t receive_count = queue_params->message_count + LINK_SPARE_RECEIVES;
	uint32_t wished =
		LINK_MESSAGE_SLOTS + (uint32_t)max_u64(queue_params->transfer_count, DEPTH_MIN / 2);
	uint32_t depth = (uint32_t)min_u64(wished, (unsigned)pd->limits.max_qp_wr);

	/* After an error every slot completes, signalled or not, and all must fit. */
	depth = (uint32_t)min_u64(depth, (unsigned)pd->limits.max_cqe - receive_count);

	int vector = choose_vector(id->verbs, queue_params->transfer_count > 0);
	int err = create_completion_queue(queues, user, id->verbs, depth + receive_count, vector,
					  error);

	if (err < 0)
		return err;
	/* A link with no transfers carries too little to be worth a doorbell. */
	if (queue_params->transfer_count > 0)
		thread_domain_try_create(&queues->thread_domain, pd);

	struct attempt attempt = {
		.id = id,
		.pd = queues->thread_domain.pd ?: pd->pd,
		.attributes = {.qp_context = user,
			       .send_cq = queues->cq,
			       .recv_cq = queues->cq,
			       .qp_type = IBV_QPT_RC},
		.receive_count = receive_count,
		.span_limit = (uint32_t)min_u64((unsigned)pd->limits.max_sge, SEND_SPANS_MAX),
	};
	const struct ibv_qp_cap *cap = &attempt.attributes.cap;

	err = step_down(queues, &attempt, depth);
	if (err < 0 && has_peer_given_up(id))
		return error_set(error, -ECONNRESET,
				 "the peer gave up before it was answered; see its log");
	if (err < 0)
		return explain_refusal(err, pd, cap, error);

	depth = (uint32_t)min_u64(depth, cap->max_send_wr);
	if (depth < DEPTH_MIN || cap->max_recv_wr < receive_count ||
	    (unsigned)queues->cq->cqe < depth + receive_count)
		return error_set(error, -ENOSPC,
				 "%s grants only %u sends, %u receives and %d completions, too few "
				 "to work with; update its driver and firmware",
				 pd_device(pd), depth, cap->max_recv_wr, queues->cq->cqe);
	queues->granted.message_slots = depth == wished
						? LINK_MESSAGE_SLOTS
						: (uint32_t)min_u64(LINK_MESSAGE_SLOTS, depth / 2);
	queues->granted.transfer_slots = depth - queues->granted.message_slots;
	queues->granted.inline_bytes = (uint32_t)min_u64(cap->max_inline_data, inline_steps[0]);
	queues->granted.send_spans = (uint32_t)min_u64(cap->max_send_sge, attempt.span_limit);
	note_step_down(pd_device(pd), depth, wished, queues->granted.inline_bytes);
	if (pd->limits.vendor_id == VENDOR_HUAWEI)
		queues->granted.inline_bytes =
			(uint32_t)min_u64(queues->granted.inline_bytes, HUAWEI_INLINE_BYTES_MAX);
	return 0;
}

static bool move_to(struct ibv_qp *qp, enum ibv_qp_state state)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE) == 0;
}

void queues_halt(struct queues *queues)
{
	if (queues->qp != NULL && !queues->is_halted)
		queues->is_halted = move_to(queues->qp, IBV_QPS_ERR);
}

bool queues_reset(struct queues *queues)
{
	return queues->is_halted && move_to(queues->qp, IBV_QPS_RESET);
}

/* A queue pair that lived on could let an old write land on newer data. */
static void destroy_queue_pair(struct queues *queues, struct rdma_cm_id *id)
{
	queues_halt(queues);
	id->qp = NULL;

	for (;;) {
		int result = ibv_destroy_qp(queues->qp);

		if (result == 0 || result == EIO || queues->is_halted) {
			report_release(result, "a queue pair");
			return;
		}
		log_fatal_or_pause(
			"the RDMA device will not stop a queue pair (%s), so no more I/O "
			"is safe; see 'dmesg'",
			strerror(abs(result)));
	}
}

void queues_destroy(struct queues *queues, struct rdma_cm_id *id)
{
	if (queues->qp != NULL)
		destroy_queue_pair(queues, id);
	thread_domain_destroy(&queues->thread_domain);
	if (queues->cq != NULL)
		report_release(ibv_destroy_cq(queues->cq), "a completion queue");
	if (queues->channel != NULL)
		report_release(ibv_destroy_comp_channel(queues->channel), "a completion channel");
	*queues = (struct queues){0};
}
