/* The verbs that make and destroy objects. One that is told to fail a release still releases. */
#include "tests/rdma/strict_card/card.h"

#undef ibv_get_device_list

struct ibv_device **ibv_get_device_list(int *num_devices)
{
	LOCKED();
	return should_fail(__func__) ? NULL : REAL(ibv_get_device_list)(num_devices);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	LOCKED();
	struct ibv_context *verbs = should_fail(__func__) ? NULL : REAL(ibv_open_device)(device);

	if (verbs == NULL)
		return NULL;
	traffic_intercept(verbs);
	if (has_profile(PROFILE_IWARP))
		device->transport_type = IBV_TRANSPORT_IWARP;
	return verbs;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
	LOCKED();
	int result = should_fail(__func__) ? errno : REAL(ibv_query_device)(context, device_attr);

	if (has_profile(PROFILE_ONE_SGE))
		device_attr->max_sge = device_attr->max_sge_rd = 1;
	if (has_profile(PROFILE_ONE_READ))
		device_attr->max_qp_rd_atom = device_attr->max_qp_init_rd_atom = 1;
	if (has_profile(PROFILE_SOFT_IWARP))
		device_attr->vendor_id = 0x626d74;
	return result;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	LOCKED();
	return should_fail(__func__) ? -1 : REAL(ibv_get_async_event)(context, event);
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	LOCKED();
	struct ibv_pd *pd = should_fail(__func__) ? NULL : REAL(ibv_alloc_pd)(context);

	object_add(OBJECT_PD, pd, NULL, NULL);
	return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	LOCKED();
	int fault = object_remove(pd, __func__);
	int result = REAL(ibv_dealloc_pd)(pd);

	return result != 0 ? result : fault;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				unsigned access)
{
	LOCKED();
	require(!(access & IBV_ACCESS_REMOTE_WRITE) || (access & IBV_ACCESS_LOCAL_WRITE),
		"REMOTE_WRITE without LOCAL_WRITE");
	require((uintptr_t)addr % 4096 == iova % 4096, "an iova with another page offset");
	if (should_fail(__func__))
		return NULL;
	if (object_of(pd)->is_dead) {
		errno = EIO;
		return NULL;
	}

	struct ibv_mr *mr = REAL(ibv_reg_mr_iova2)(pd, addr, length, iova, access);
	struct object *object = object_add(OBJECT_MR, mr, pd, NULL);

	if (object != NULL) {
		object->mr.iova = iova;
		object->mr.access = access;
	}
	return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	LOCKED();
	int fault = object_remove(mr, __func__);
	int result = REAL(ibv_dereg_mr)(mr);

	return result != 0 ? result : fault;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	LOCKED();
	struct ibv_comp_channel *channel =
		should_fail(__func__) ? NULL : REAL(ibv_create_comp_channel)(context);

	object_add(OBJECT_CHANNEL, channel, NULL, NULL);
	return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	LOCKED();
	int fault = object_remove(channel, __func__);
	int result = REAL(ibv_destroy_comp_channel)(channel);

	return result != 0 ? result : fault;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
			     struct ibv_comp_channel *channel, int comp_vector)
{
	LOCKED();
	if (should_fail(__func__))
		return NULL;

	struct ibv_cq *cq = REAL(ibv_create_cq)(context, cqe, cq_context, channel, comp_vector);

	if (object_add(OBJECT_CQ, cq, channel, NULL) != NULL)
		cq->cqe = cqe; /* no more than was asked for */
	return cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	LOCKED();
	int fault = object_remove(cq, __func__);
	int result = REAL(ibv_destroy_cq)(cq);

	return result != 0 ? result : fault;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	LOCKED();
	return should_fail(__func__) ? -1 : REAL(ibv_get_cq_event)(channel, cq, cq_context);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	LOCKED();
	if (should_fail(__func__))
		return errno;
	return !is_nested() && object_of(qp)->is_dead ? EIO
						      : REAL(ibv_modify_qp)(qp, attr, attr_mask);
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	LOCKED();
	int fault = object_remove(qp, __func__);
	int result = REAL(ibv_destroy_qp)(qp);

	return result != 0 ? result : fault;
}
