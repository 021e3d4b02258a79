#include "common/link/rdma/port.h"

#include <stdlib.h>

#include "common/link/rdma/strerror.h"

uint32_t mtu_bytes(unsigned code)
{
	return code >= IBV_MTU_256 && code <= IBV_MTU_4096 ? 128U << code : 0;
}

int port_query(struct ibv_context *verbs, uint8_t number, struct ibv_port_attr *port,
	       struct error *error)
{
	*port = (struct ibv_port_attr){0};

	int err = ibv_query_port(verbs, number, port);
	bool is_ethernet = port->link_layer == IBV_LINK_LAYER_ETHERNET;

	if (err != 0)
		return strerror_call(-abs(err), "query the RDMA port", error);
	if (port->state != IBV_PORT_ACTIVE && port->state != IBV_PORT_ACTIVE_DEFER)
		return error_set(error, -ENETDOWN,
				 "port %u of %s is not active (%s); check the cable and %s", number,
				 verbs->device->name, ibv_port_state_str(port->state),
				 is_ethernet ? "'ip link'" : "the subnet manager");
	return 0;
}

int port_check(const struct rdma_cm_id *id, uint32_t *mtu, struct error *error)
{
	struct ibv_port_attr port;
	int err = port_query(id->verbs, id->port_num, &port, error);

	if (err < 0)
		return err;
	*mtu = mtu_bytes(id->route.num_paths > 0 ? id->route.path_rec->mtu : port.active_mtu);
	/* On RoCE the client alone picks the path's MTU, and larger packets would just vanish. */
	if (*mtu > mtu_bytes(port.active_mtu))
		return error_set(error, -EMSGSIZE,
				 "the client's RDMA MTU is %u, but that of %s is %u; set the same "
				 "MTU on both hosts",
				 *mtu, id->verbs->device->name, mtu_bytes(port.active_mtu));
	return 0;
}
