/* The connection manager's calls. */
#include <stdlib.h>

#include "tests/rdma/strict_card/card.h"

enum {
	DESCRIPTOR_BYTES = 48, /* before its SGEs or inline data */
	SMALL_BUDGET_BYTES = 8192,
	TINY_QUEUE_DEPTH = 15,
	LOWERED_DEPTH = 16,
};

static int fail_with(int code)
{
	errno = code;
	return -1;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		   enum rdma_port_space ps)
{
	LOCKED();
	if (should_fail(__func__) || REAL(rdma_create_id)(channel, id, context, ps) != 0)
		return -1;
	object_add(OBJECT_ID, *id, channel, NULL);
	return 0;
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
	LOCKED();
	require(id->qp == NULL, "rdma_destroy_id before its QP");

	int fault = object_remove(id, __func__);
	int result = REAL(rdma_destroy_id)(id);

	return fault != 0 ? fail_with(fault) : result;
}

int rdma_set_option(struct rdma_cm_id *id, int level, int optname, void *optval, size_t optlen)
{
	LOCKED();
	return should_fail(__func__) ? -1
				     : REAL(rdma_set_option)(id, level, optname, optval, optlen);
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	LOCKED();
	if (should_fail(__func__) || REAL(rdma_bind_addr)(id, addr) != 0)
		return -1;
	return is_device_removed && id->verbs != NULL ? fail_with(ENODEV) : 0;
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	LOCKED();
	return should_fail(__func__) ? -1 : REAL(rdma_listen)(id, backlog);
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr,
		      int timeout_ms)
{
	LOCKED();
	if (should_fail(__func__))
		return -1;
	return is_device_removed ? fail_with(ENODEV)
				 : REAL(rdma_resolve_addr)(id, src_addr, dst_addr, timeout_ms);
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
	LOCKED();
	return should_fail(__func__) ? -1 : REAL(rdma_resolve_route)(id, timeout_ms);
}

static bool is_refused(const struct ibv_qp_cap *cap)
{
	uint64_t descriptor =
		DESCRIPTOR_BYTES +
		max_u64(cap->max_inline_data, cap->max_send_sge * sizeof(struct ibv_sge));

	return has_profile(PROFILE_REFUSES_RC) ||
	       (has_profile(PROFILE_SMALL_BUDGET) &&
		cap->max_send_wr * descriptor > SMALL_BUDGET_BYTES) ||
	       (has_profile(PROFILE_NO_TINY_QUEUES) &&
		min_u64(cap->max_send_wr, cap->max_recv_wr) <= TINY_QUEUE_DEPTH) ||
	       (has_profile(PROFILE_NO_INLINE) && cap->max_inline_data > 0) ||
	       (has_profile(PROFILE_ONE_SGE) && max_u64(cap->max_send_sge, cap->max_recv_sge) > 1);
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
	LOCKED();
	struct ibv_qp_cap cap = qp_init_attr->cap;

	require(pd != NULL, "a QP in the PD that a whole device shares");
	require(cap.max_send_sge > 0 && cap.max_recv_sge > 0, "a QP with no SGEs");
	require(!qp_init_attr->sq_sig_all, "with sq_sig_all, ConnectX delivers READs by memcpy()");
	if (should_fail(__func__))
		return -1;
	if (is_refused(&cap)) {
		qp_init_attr->cap = (struct ibv_qp_cap){0}; /* not to be trusted after a failure */
		return fail_with(EINVAL);
	}
	if (object_of(pd)->is_dead)
		return fail_with(EIO);
	if (REAL(rdma_create_qp)(id, pd, qp_init_attr) != 0)
		return -1;
	if (has_profile(PROFILE_LOWERED_DEPTH))
		cap.max_send_wr = (uint32_t)min_u64(cap.max_send_wr, LOWERED_DEPTH);

	struct object *object = object_add(OBJECT_QP, id->qp, pd, qp_init_attr->send_cq);

	qp_init_attr->cap = object->qp.cap = cap;
	object->qp.send_ids = calloc(cap.max_send_wr, sizeof(uint64_t));
	return 0;
}

static struct rdma_conn_param checked_terms(struct rdma_cm_id *id,
					    const struct rdma_conn_param *offered, size_t data_max)
{
	struct rdma_conn_param terms = *offered;

	require(object_of(id->qp)->qp.receive_count > 0, "connecting with no receive posted");
	require(terms.private_data_len <= data_max, "too much private data");
	require(terms.retry_count < 7 && terms.rnr_retry_count < 7, "retrying for ever");
	require(terms.initiator_depth > 0 && terms.responder_resources > 0, "READ is turned off");
	require(!has_profile(PROFILE_ONE_READ) ||
			(terms.initiator_depth == 1 && terms.responder_resources == 1),
		"more READs in flight than the device allows");
	terms.rnr_retry_count = 0; /* as on iWARP, a SEND that finds no receive is fatal */
	return terms;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	LOCKED();
	struct rdma_conn_param terms = checked_terms(id, conn_param, 56);

	return should_fail(__func__) ? -1 : REAL(rdma_connect)(id, &terms);
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	LOCKED();
	struct rdma_conn_param terms = checked_terms(id, conn_param, 196);

	object_of(id->qp)->qp.must_listen_first = has_profile(PROFILE_IWARP);
	return should_fail(__func__) ? -1 : REAL(rdma_accept)(id, &terms);
}

int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
	LOCKED();
	require(private_data_len <= 148, "too much private data");
	return should_fail(__func__) ? -1 : REAL(rdma_reject)(id, private_data, private_data_len);
}

int rdma_disconnect(struct rdma_cm_id *id)
{
	LOCKED();
	if (should_fail(__func__))
		return -1;
	if (object_of(id)->is_dead)
		return fail_with(EIO);
	if (id->qp != NULL)
		object_of(id->qp)->qp.has_failed = true;
	return REAL(rdma_disconnect)(id);
}
