#include "common/link/rdma/queues.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/host.h"
#include "common/base/log.h"
#include "common/base/thread.h"
#include "common/link/rdma/host.h"
#include "common/link/rdma/strerror.h"

/* A thread domain for one queue pair. */

enum {
	/* A card has only so many doorbells for all programs, and ours go back only at exit. */
	DOMAINS_MAX = 64,
};

static void thread_domain_destroy(struct thread_domain *domain);

static atomic_uint domain_count;

/* A queue pair works without one, so getting none is no failure. */
static void thread_domain_try_create(struct thread_domain *domain, const struct rdma_pd *pd)
{
	struct ibv_context *verbs = pd->pd->context;

	/*
	 * The blocking pool halts a queue pair while its user may be posting. For that, mlx5 takes
	 * none of the locks that a thread domain drops, but hns and ionic do.
	 */
	if (pd->limits.vendor_id != VENDOR_MELLANOX)
		return;
	if (++domain_count <= DOMAINS_MAX)
		domain->td = ibv_alloc_td(verbs, &(struct ibv_td_init_attr){0});
	if (domain->td == NULL) {
		domain_count--;
		return;
	}
	domain->pd = ibv_alloc_parent_domain(
		verbs, &(struct ibv_parent_domain_init_attr){.pd = pd->pd, .td = domain->td});
	if (domain->pd == NULL)
		thread_domain_destroy(domain);
}

/* After its queue pair. Harmless if there is none. */
static void thread_domain_destroy(struct thread_domain *domain)
{
	if (domain->td == NULL)
		return;
	if (domain->pd != NULL)
		report_release(ibv_dealloc_pd(domain->pd), "a parent domain");
	report_release(ibv_dealloc_td(domain->td), "a thread domain");
	domain_count--;
	*domain = (struct thread_domain){0};
}

/* Hands a device's asynchronous events to the links on it. */

#define RETRY_DELAY (100 * MILLISECOND)

struct rdma_device {
	struct ibv_context *verbs;
	struct loop *main_loop;
	struct list users;
	struct watch watch;
	struct timer retry;
	struct list node;
};

static struct list devices = {&devices, &devices};

static void tell_all_users(struct rdma_device *device, const struct ibv_async_event *event)
{
	list_for_each(user, &device->users, struct device_user, node)
		user->handle(user, event);
}

static void dispatch_async_event(struct rdma_device *device, const struct ibv_async_event *event)
{
	struct device_user *user = NULL;

	switch (event->event_type) {
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
	case IBV_EVENT_COMM_EST:
		user = event->element.qp->qp_context;
		break;
	case IBV_EVENT_CQ_ERR:
		user = event->element.cq->cq_context;
		break;
	case IBV_EVENT_PORT_ERR:
	case IBV_EVENT_DEVICE_FATAL:
		tell_all_users(device, event);
		break;
	default:
		break;
	}
	if (user != NULL && user->device != NULL)
		user->handle(user, event);
}

static void read_async_events(struct rdma_device *device)
{
	struct ibv_async_event event;

	while (ibv_get_async_event(device->verbs, &event) == 0) {
		dispatch_async_event(device, &event);
		ibv_ack_async_event(&event);
	}
	if (errno == EIO) /* the device has been taken from us */
		tell_all_users(device,
			       &(struct ibv_async_event){.event_type = IBV_EVENT_DEVICE_FATAL});
	else if (errno != EAGAIN)
		timer_start(&device->retry, device->main_loop, RETRY_DELAY);
}

static void on_async_ready(struct watch *watch, unsigned events)
{
	read_async_events(container_of(watch, struct rdma_device, watch));
}

static void on_async_retry(struct timer *timer)
{
	read_async_events(container_of(timer, struct rdma_device, retry));
}

static struct rdma_device *open_device(struct loop *main_loop, struct ibv_context *verbs)
{
	struct rdma_device *device = allocate(sizeof(*device));

	device->verbs = verbs;
	device->main_loop = main_loop;
	device->watch.ready = on_async_ready;
	device->retry.expired = on_async_retry;
	list_init(&device->users);
	list_append(&devices, &device->node);
	fcntl(verbs->async_fd, F_SETFL, O_NONBLOCK);
	/* What happened while nobody used the device, such as a port going down, is stale. */
	read_async_events(device);
	watch_start(&device->watch, main_loop, verbs->async_fd, POLLIN);
	return device;
}

void device_join(struct device_user *user, struct loop *main_loop, struct ibv_context *verbs)
{
	if (loop_is_embedded(main_loop))
		return;
	list_for_each(device, &devices, struct rdma_device, node)
		if (device->verbs == verbs)
			user->device = device;
	if (user->device == NULL)
		user->device = open_device(main_loop, verbs);
	assert(user->device->main_loop == main_loop);
	list_append(&user->device->users, &user->node);
}

void device_leave(struct device_user *user)
{
	struct rdma_device *device = user->device;

	list_remove(&user->node);
	user->device = NULL;
	if (device == NULL || !list_is_empty(&device->users))
		return;
	timer_stop(&device->retry);
	watch_stop(&device->watch);
	list_remove(&device->node);
	free(device);
}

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
	/* A link with no transfers carries too little to be worth a doorbell of its own. */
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
