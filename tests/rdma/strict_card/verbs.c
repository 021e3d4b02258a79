/* The verbs that make and destroy objects. One that is told to fail a release still releases. */
#include <stdlib.h>

#include "tests/rdma/strict_card/card.h"

#undef ibv_get_device_list

enum {
	INTEL_VENDOR = 0x8086,
	MELLANOX_VENDOR = 0x02c9,
	HUAWEI_VENDOR = 0x19e5,
};

struct ibv_device **ibv_get_device_list(int *num_devices)
{
	LOCKED();
	return should_fail(__func__) ? NULL : REAL(ibv_get_device_list)(num_devices);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	SLOW_CALL();
	struct ibv_context *verbs = should_fail(__func__) ? NULL : REAL(ibv_open_device)(device);

	if (verbs == NULL)
		return NULL;
	traffic_intercept(verbs);
	if (has_profile(PROFILE_THREAD_DOMAINS))
		thread_domains_offer(verbs);
	if (has_profile(PROFILE_IWARP))
		device->transport_type = IBV_TRANSPORT_IWARP;
	return verbs;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
	SLOW_CALL();
	int result = should_fail(__func__) ? errno : REAL(ibv_query_device)(context, device_attr);

	if (has_profile(PROFILE_ONE_SGE))
		device_attr->max_sge = device_attr->max_sge_rd = 1;
	if (has_profile(PROFILE_ONE_READ))
		device_attr->max_qp_rd_atom = device_attr->max_qp_init_rd_atom = 1;
	if (has_profile(PROFILE_ODD_READ_LIMIT))
		device_attr->max_qp_rd_atom = device_attr->max_qp_init_rd_atom = ODD_READ_LIMIT;
	if (has_profile(PROFILE_REPORTED_MR_LIMIT))
		device_attr->max_mr_size = MR_LIMIT_BYTES;
	if (has_profile(PROFILE_IWARP) || has_profile(PROFILE_INTEL))
		device_attr->vendor_id = INTEL_VENDOR;
	if (has_profile(PROFILE_MELLANOX))
		device_attr->vendor_id = MELLANOX_VENDOR;
	if (has_profile(PROFILE_HNS))
		device_attr->vendor_id = HUAWEI_VENDOR;
	return result;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
	LOCKED();
	return has_profile(PROFILE_ZERO_GUID) && !is_nested() ? 0
							      : REAL(ibv_get_device_guid)(device);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	LOCKED();
	return should_fail(__func__) ? -1 : REAL(ibv_get_async_event)(context, event);
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	SLOW_CALL();
	struct ibv_pd *pd = should_fail(__func__) ? NULL : REAL(ibv_alloc_pd)(context);

	object_add(OBJECT_PD, pd, NULL, NULL);
	return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	SLOW_CALL();
	bool is_parent_domain = !is_nested() && object_of(pd)->kind == OBJECT_PARENT_DOMAIN;
	int fault = object_remove(pd, __func__);

	if (is_parent_domain) {
		free(pd);
		return fault;
	}

	int result = REAL(ibv_dealloc_pd)(pd);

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
	SLOW_CALL();
	if (should_fail(__func__))
		return NULL;
	tally_wish(comp_vector == 0 ? "first vector" : "later vector");

	struct ibv_cq *cq = REAL(ibv_create_cq)(context, cqe, cq_context, channel, comp_vector);

	if (object_add(OBJECT_CQ, cq, channel, NULL) != NULL)
		cq->cqe = cqe; /* no more than was asked for */
	return cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	SLOW_CALL();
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
	SLOW_CALL();
	if (should_fail(__func__))
		return errno;
	return !is_nested() && object_of(qp)->is_dead ? EIO
						      : REAL(ibv_modify_qp)(qp, attr, attr_mask);
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	SLOW_CALL();
	if (!is_nested())
		unpin_queues(object_of(qp));

	int fault = object_remove(qp, __func__);
	int result = REAL(ibv_destroy_qp)(qp);

	return result != 0 ? result : fault;
}
