/* The connection manager's calls. */
#include <rdma/rdma_cma_abi.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/rdma/strict_card/card.h"

enum {
	DESCRIPTOR_BYTES = 48, /* before its SGEs or inline data */
	SMALL_BUDGET_BYTES = 8192,
	TINY_QUEUE_DEPTH = 15,
	LOWERED_DEPTH = 16,
	PORT_MAPPER_SECONDS = 10,
};

static int fail_with(int code)
{
	errno = code;
	return -1;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		   enum rdma_port_space ps)
{
	SLOW_CALL();
	if (should_fail(__func__) || REAL(rdma_create_id)(channel, id, context, ps) != 0)
		return -1;
	object_add(OBJECT_ID, *id, channel, NULL);
	return 0;
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
	SLOW_CALL();
	require(id->qp == NULL, "rdma_destroy_id before its QP");

	if (!is_nested())
		drop_bell(object_of(id));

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

/* Only a name, which is all that a listener asks of its device. */
static struct ibv_context *other_device(const struct ibv_context *verbs)
{
	static struct ibv_device device = {.name = "other0"};
	static struct ibv_context other = {.device = &device};

	device.transport_type = verbs->device->transport_type;
	return &other;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	SLOW_CALL();
	if (should_fail(__func__) || REAL(rdma_bind_addr)(id, addr) != 0)
		return -1;
	if (has_address_moved && id->verbs != NULL)
		id->verbs = other_device(id->verbs);
	return is_device_removed && id->verbs != NULL ? fail_with(ENODEV) : 0;
}

int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel)
{
	LOCKED();
	if (should_fail(__func__) || REAL(rdma_migrate_id)(id, channel) != 0)
		return -1;
	if (!is_nested())
		object_of(id)->parents[0] = channel;
	return 0;
}

/* Clears the GUID in the kernel's answers, so that the real librdmacm does what it would. */
ssize_t write(int fd, const void *buf, size_t n)
{
	const struct ucma_abi_query *query = buf;
	ssize_t result = syscall(SYS_write, fd, buf, n);

	if (has_profile(PROFILE_ZERO_GUID) && is_in_library() && result == sizeof(*query) &&
	    (query->cmd == UCMA_CMD_QUERY_ROUTE ||
	     (query->cmd == UCMA_CMD_QUERY && query->option == UCMA_QUERY_ADDR)))
		*(uint64_t *)(uintptr_t)query->response = 0; /* both answers begin with it */
	return result;
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	SLOW_CALL();
	return should_fail(__func__) ? -1 : REAL(rdma_listen)(id, backlog);
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *src_addr, struct sockaddr *dst_addr,
		      int timeout_ms)
{
	SLOW_CALL();
	if (should_fail(__func__))
		return -1;
	return is_device_removed ? fail_with(ENODEV)
				 : REAL(rdma_resolve_addr)(id, src_addr, dst_addr, timeout_ms);
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms)
{
	SLOW_CALL();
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
	SLOW_CALL();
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
	thread_domains_check(pd);

	struct object *object = object_add(OBJECT_QP, id->qp, pd, qp_init_attr->send_cq);

	qp_init_attr->cap = object->qp.cap = cap;
	object->qp.sends = calloc(cap.max_send_wr, sizeof(struct send));
	if (pin_queues(object, pd))
		return 0;
	object_remove(id->qp, __func__);
	REAL(rdma_destroy_qp)(id);
	return fail_with(ENOMEM);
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
	require(!has_profile(PROFILE_ROUNDS_READS_UP) ||
			(terms.initiator_depth & (terms.initiator_depth - 1)) == 0,
		"the card rounds %u READs up to a power of two, and overruns its peer",
		terms.initiator_depth);
	terms.rnr_retry_count = 0; /* as on iWARP, a SEND that finds no receive is fatal */
	return terms;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	/* Outside the lock, since the kernel holds up no other call meanwhile. */
	if (has_profile(PROFILE_PORT_MAPPER))
		sleep(PORT_MAPPER_SECONDS);

	SLOW_CALL();
	struct rdma_conn_param terms = checked_terms(id, conn_param, 56);

	object_of(id)->id.awaits_answer = true;
	return should_fail(__func__) ? -1 : REAL(rdma_connect)(id, &terms);
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *conn_param)
{
	SLOW_CALL();
	struct rdma_conn_param terms = checked_terms(id, conn_param, 196);

	object_of(id->qp)->qp.must_listen_first = has_profile(PROFILE_IWARP);
	return should_fail(__func__) ? -1 : REAL(rdma_accept)(id, &terms);
}

int rdma_reject(struct rdma_cm_id *id, const void *private_data, uint8_t private_data_len)
{
	SLOW_CALL();
	require(private_data_len <= 148, "too much private data");
	return should_fail(__func__) ? -1 : REAL(rdma_reject)(id, private_data, private_data_len);
}

int rdma_disconnect(struct rdma_cm_id *id)
{
	SLOW_CALL();
	if (should_fail(__func__))
		return -1;
	if (object_of(id)->is_dead)
		return fail_with(EIO);
	if (id->qp != NULL)
		object_of(id->qp)->qp.has_failed = true;
	return REAL(rdma_disconnect)(id);
}
