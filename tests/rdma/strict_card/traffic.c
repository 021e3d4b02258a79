/* Posting and polling, with the rules that Soft-RoCE does not enforce. */
#include "tests/rdma/strict_card/card.h"

enum {
	INJECTED_VENDOR_CODE = 0x78,
	GARBAGE = 0x5a5a,
	HNS_SOUND_INLINE_BYTES = 32,
};

static struct ibv_context_ops real;
static int (*real_query_port)(struct ibv_context *, uint8_t, struct ibv_port_attr *, size_t);

/* ConnectX's library delivers a small message by memcpy(), to the address in the SGE. */
static void check_span(const struct ibv_qp *qp, const struct ibv_sge *span, unsigned access,
		       bool may_be_copied_to)
{
	require(span->length > 0, "an SGE of length 0, which some cards take for 2 GiB");
	list_for_each(object, &objects, struct object, node) {
		const struct ibv_mr *mr = object->real;

		if (object->kind != OBJECT_MR || mr->lkey != span->lkey ||
		    mr->pd->handle != qp->pd->handle)
			continue;
		/* Where the iova is ignored, no program could know; the card will fail the request.
		 */
		require(range_fits(span->addr - object->mr.iova, span->length, mr->length) ||
				has_profile(PROFILE_IGNORED_IOVA),
			"an SGE beyond its MR");
		require((object->mr.access & access) == access, "an MR has access 0x%x, not 0x%x",
			object->mr.access, access);
		require(!may_be_copied_to || object->mr.iova == object->mr.address,
			"a receive's SGE holds no true address");
		return;
	}
	require(false, "an lkey that is not of the QP's PD");
}

/* After an error, every request in either queue completes. */
static void check_cq_room(const struct object *object)
{
	const struct ibv_qp *qp = object->real;
	uint64_t count =
		object->qp.sends_posted - object->qp.sends_freed + object->qp.receive_count;

	require(count <= (uint64_t)qp->send_cq->cqe, "the CQ could overrun");
}

static void check_send(const struct object *object, const struct ibv_send_wr *request)
{
	bool is_read = request->opcode == IBV_WR_RDMA_READ;
	unsigned access = is_read ? IBV_ACCESS_LOCAL_WRITE : 0;
	uint32_t size = 0;

	require(is_read || request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_RDMA_WRITE,
		"opcode %d is not portable", request->opcode);
	require(request->num_sge >= (request->opcode != IBV_WR_RDMA_WRITE) &&
			(uint32_t)request->num_sge <= object->qp.cap.max_send_sge,
		"a request with %d SGEs", request->num_sge);
	require(!object->qp.must_listen_first, "on iWARP the connector must send first");
	require(object->qp.sends_posted - object->qp.sends_freed < object->qp.cap.max_send_wr,
		"the send queue of %u overflows", object->qp.cap.max_send_wr);
	if (is_read && has_profile(PROFILE_IWARP)) {
		access |= IBV_ACCESS_REMOTE_WRITE;
		require(request->send_flags & IBV_SEND_SIGNALED,
			"an unsignalled READ, which a later completion can overtake on iWARP");
	}
	for (int i = 0; i < request->num_sge; i++) {
		size += request->sg_list[i].length;
		if (!(request->send_flags & IBV_SEND_INLINE))
			check_span(object->real, &request->sg_list[i], access, false);
	}
	if (!(request->send_flags & IBV_SEND_INLINE))
		return;
	require(!is_read && size <= object->qp.cap.max_inline_data,
		"%u inline bytes were not granted", size);
	require(!has_profile(PROFILE_HNS) || size <= HNS_SOUND_INLINE_BYTES,
		"%u inline bytes, which hns can miscopy", size);
}

static struct send *send_at(const struct object *object, uint64_t number)
{
	return &object->qp.sends[number % object->qp.cap.max_send_wr];
}

static void record_send(struct object *object, const struct ibv_send_wr *request)
{
	struct send *send = send_at(object, object->qp.sends_posted++);

	send->id = request->wr_id;
	send->key_count = request->opcode == IBV_WR_RDMA_WRITE ? (unsigned)request->num_sge : 0;
	assert(send->key_count <= ARRAY_LENGTH(send->keys));
	for (unsigned i = 0; i < send->key_count; i++)
		send->keys[i] = request->sg_list[i].lkey;
}

static bool holds_write_from(const struct object *object, uint32_t key)
{
	for (uint64_t number = object->qp.sends_freed; number < object->qp.sends_posted; number++)
		for (unsigned i = 0; i < send_at(object, number)->key_count; i++)
			if (send_at(object, number)->keys[i] == key)
				return true;
	return false;
}

/* Until its slot is free, the program cannot know that a WRITE's acknowledgement has come. */
bool traffic_may_reread(const struct ibv_mr *mr)
{
	list_for_each(object, &objects, struct object, node)
		if (object->kind == OBJECT_QP && !object->qp.has_failed && !object->is_dead &&
		    holds_write_from(object, mr->lkey))
			return true;
	return false;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *chain, struct ibv_send_wr **refused)
{
	LOCKED();
	struct object *object = object_of(qp);

	*refused = NULL;
	if (should_fail("ibv_post_send"))
		return errno;
	if (object->is_dead)
		return 0; /* the doorbell rings in an empty page */
	if (object->qp.has_failed && has_profile(PROFILE_NO_SENDS_AFTER_ERROR))
		return EINVAL;
	for (struct ibv_send_wr *request = chain; request != NULL; request = request->next) {
		if (has_profile(PROFILE_IGNORED_INLINE))
			request->send_flags &= ~(unsigned)IBV_SEND_INLINE;
		check_send(object, request);
		record_send(object, request);
	}
	check_cq_room(object);
	return real.post_send(qp, chain, refused);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *chain, struct ibv_recv_wr **refused)
{
	LOCKED();
	struct object *object = object_of(qp);

	if (should_fail("ibv_post_recv"))
		return errno;
	for (const struct ibv_recv_wr *request = chain; request != NULL; request = request->next) {
		require(request->num_sge == 1, "a receive with %d SGEs", request->num_sge);
		check_span(qp, request->sg_list, IBV_ACCESS_LOCAL_WRITE, true);
		object->qp.receive_key = request->sg_list->lkey;
		require(++object->qp.receive_count <= object->qp.cap.max_recv_wr,
			"the receive queue overflows");
	}
	check_cq_room(object);
	return real.post_recv(qp, chain, refused);
}

/* A send slot comes free only when its completion, or a later one, has been polled. */
static void account(struct object *object, const struct ibv_wc *completion)
{
	if (completion->opcode & IBV_WC_RECV) {
		object->qp.receive_count--;
		object->qp.must_listen_first = false;
		return;
	}
	while (object->qp.sends_freed < object->qp.sends_posted)
		if (send_at(object, object->qp.sends_freed++)->id == completion->wr_id)
			break;
}

static void inspect(struct object *object, struct ibv_wc *completion)
{
	if (completion->status == IBV_WC_SUCCESS) {
		account(object, completion);
		if (!should_fail(completion->opcode & IBV_WC_RECV ? "receive completion"
								  : "send completion"))
			return;
		completion->status = IBV_WC_MW_BIND_ERR;
		completion->vendor_err = INJECTED_VENDOR_CODE;
	}
	object->qp.has_failed = true;
	completion->opcode = (enum ibv_wc_opcode)GARBAGE;
	completion->byte_len = GARBAGE;
}

static int poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *completions)
{
	LOCKED();
	if (should_fail("ibv_poll_cq"))
		return -1;

	int count = object_of(cq)->is_dead ? 0 : real.poll_cq(cq, capacity, completions);

	for (int i = 0; i < count; i++)
		list_for_each(object, &objects, struct object, node)
			if (object->kind == OBJECT_QP && object->parents[1] == cq)
				inspect(object, &completions[i]);
	return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	LOCKED();
	return should_fail("ibv_req_notify_cq") ? errno : real.req_notify_cq(cq, solicited_only);
}

static int query_port(struct ibv_context *verbs, uint8_t number, struct ibv_port_attr *port,
		      size_t size)
{
	SLOW_CALL();
	return should_fail("ibv_query_port") ? errno : real_query_port(verbs, number, port, size);
}

void traffic_intercept(struct ibv_context *verbs)
{
	struct verbs_context *extended = verbs_get_ctx(verbs);

	assert(extended != NULL);
	real = verbs->ops;
	real_query_port = extended->query_port;
	verbs->ops.post_send = post_send;
	verbs->ops.post_recv = post_recv;
	verbs->ops.poll_cq = poll_cq;
	verbs->ops.req_notify_cq = req_notify_cq;
	extended->query_port = query_port;
}
