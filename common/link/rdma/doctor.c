#include "common/link/rdma/doctor.h"

#include <ifaddrs.h>

#include "common/link/rdma/interfaces.h"
#include "common/link/rdma/libraries.h"
#include "common/link/rdma/pd.h"
#include "common/link/rdma/port.h"
#include "common/link/rdma/port_mapper.h"
#include "common/link/rdma/queues.h"
#include "common/link/rdma/strerror.h"

enum {
	TRIAL_BYTES = 4096,
	PORTS_MAX = 64,
};

/* As deep as a data link's. */
static const struct queue_params trial_params = {TRIAL_BYTES, 8, 256};

struct doctor {
	struct findings *findings;
	unsigned address_count;
	/* Those that work, each with its first address. */
	struct device_port ports[PORTS_MAX];
	struct sockaddr_storage addresses[PORTS_MAX];
	unsigned port_count;
	char bare_interface[IF_NAMESIZE]; /* one that has an address and no RDMA device */
};

static void check_libraries(struct findings *findings)
{
	struct verbs_libraries libraries = verbs_libraries();

	if (libraries.is_mixed)
		finding(findings, SEVERITY_WARNING, "libraries", "%s; " MIXED_LIBRARIES_ADVICE,
			libraries.text);
	else
		finding(findings, SEVERITY_OK, "libraries", "%s", libraries.text);
}

/* Tries before it looks, since trying makes the kernel load what it can. */
static int check_support(struct error *error)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();

	if (channel == NULL)
		return strerror_unusable_host(verbs_errno(), error);
	rdma_destroy_event_channel(channel);
	return 0;
}

static const char *fabric_of(struct ibv_context *verbs, uint8_t number,
			     const struct ibv_port_attr *port)
{
	struct ibv_gid_entry gid;

	if (verbs->device->transport_type == IBV_TRANSPORT_IWARP)
		return "iWARP";
	if (port->link_layer != IBV_LINK_LAYER_ETHERNET)
		return "InfiniBand";
	for (int i = 0; i < port->gid_tbl_len; i++)
		if (ibv_query_gid_ex(verbs, number, (uint32_t)i, &gid, 0) == 0 &&
		    gid.gid_type == IBV_GID_TYPE_ROCE_V2)
			return "RoCE v2";
	return "RoCE v1, which no router passes";
}

static void check_port(struct findings *findings, struct ibv_context *verbs, uint8_t number)
{
	struct ibv_port_attr port;
	struct error error;

	if (port_query(verbs, number, &port, &error) < 0) {
		finding(findings, SEVERITY_WARNING, "port", "%s", error.text);
		return;
	}

	bool could_be_larger =
		port.link_layer == IBV_LINK_LAYER_ETHERNET && port.active_mtu < port.max_mtu;

	finding(findings, SEVERITY_OK, "port", "port %u of %s is active: %s, RDMA MTU %u%s", number,
		verbs->device->name, fabric_of(verbs, number, &port), mtu_bytes(port.active_mtu),
		could_be_larger ? "; an Ethernet MTU of 4200 or more on the whole path is faster"
				: "");
}

static void check_device(struct findings *findings, struct ibv_device *device)
{
	struct ibv_context *verbs = ibv_open_device(device);
	struct ibv_device_attr limits;
	struct error error;

	if (verbs == NULL || ibv_query_device(verbs, &limits) != 0) {
		strerror_call(verbs_errno(), "open it", &error);
		finding(findings, SEVERITY_WARNING, "device", "%s: %s", device->name, error.text);
	} else {
		finding(findings, SEVERITY_OK, "device", "%s: vendor 0x%x, part %u, firmware %s",
			device->name, limits.vendor_id, limits.vendor_part_id, limits.fw_ver);
		for (unsigned number = 1; number <= limits.phys_port_cnt; number++)
			check_port(findings, verbs, (uint8_t)number);
		if (device->transport_type == IBV_TRANSPORT_IWARP && port_mapper_runs())
			finding(findings, SEVERITY_NOTE, "device",
				"%s: iwpmd runs here, and may move a listener to any TCP "
				"port; " PORT_MAPPER_ADVICE,
				device->name);
	}
	if (verbs != NULL)
		ibv_close_device(verbs);
}

static void check_devices(struct findings *findings)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	if (devices == NULL)
		return;
	for (size_t i = 0; devices[i] != NULL; i++)
		check_device(findings, devices[i]);
	ibv_free_device_list(devices);
}

static int try_mr(struct link_pd *pd, struct error *error)
{
	struct link_mr *mr = NULL;
	void *page = pages_map(TRIAL_BYTES);
	int err = pd->reg_mr(pd, page, TRIAL_BYTES, LINK_USE_PEER_READS | LINK_USE_PEER_WRITES, &mr,
			     error);

	pd->dereg_mr(pd, mr);
	pages_unmap(page, TRIAL_BYTES);
	return err;
}

/* Does all that a connection would, short of finding a peer. */
static int try_endpoint(struct rdma_cm_id *id, struct queue_sizes *granted, struct error *error)
{
	struct device_user user = {0};
	struct rdma_pd *pd = NULL;
	struct queues queues = {0};
	uint32_t mtu;
	int err = port_check(id, &mtu, error);

	if (err == 0)
		err = pd_create(id->verbs, &pd, error);
	if (err == 0)
		err = try_mr(&pd->base, error);
	if (err == 0)
		err = queues_create(&queues, &user, id, pd, &trial_params, error);
	*granted = queues.granted;
	queues_destroy(&queues, id);
	pd_release(pd);
	return err;
}

static void note_working_port(struct doctor *doctor, struct rdma_cm_id *id)
{
	struct device_port port = cm_port_of(id);

	for (unsigned i = 0; i < doctor->port_count; i++)
		if (cm_is_same_port(&doctor->ports[i], &port))
			return;
	if (doctor->port_count == PORTS_MAX)
		return;
	doctor->ports[doctor->port_count] = port;
	doctor->addresses[doctor->port_count++] = socket_with_port(&id->route.addr.src_storage, 0);
}

static void check_endpoint(struct doctor *doctor, struct rdma_cm_id *id, const char *host,
			   const char *interface)
{
	struct queue_sizes granted = {0};
	struct error error;

	doctor->address_count++;
	if (id->verbs == NULL)
		strerror_zero_guid(&error);
	if (id->verbs == NULL || try_endpoint(id, &granted, &error) < 0) {
		finding(doctor->findings, SEVERITY_WARNING, "address", "%s on %s: %s", host,
			interface, error.text);
		return;
	}
	note_working_port(doctor, id);
	finding(doctor->findings, SEVERITY_OK, "address",
		"%s on %s belongs to port %u of %s; a trial registration and queue pair work (%u "
		"sends, %u inline bytes)",
		host, interface, id->port_num, id->verbs->device->name,
		granted.message_slots + granted.transfer_slots, granted.inline_bytes);
}

/* Binding is how the kernel tells which device an address belongs to, on every kind of fabric. */
static int check_address(struct doctor *doctor, const struct ifaddrs *entry, struct error *error)
{
	struct sockaddr_storage socket = socket_copy(entry->ifa_addr);
	struct rdma_cm_id *id;

	if (socket.ss_family == AF_UNSPEC || socket_is_loopback(&socket))
		return 0;

	struct address address = address_of_socket(LINK_RDMA, &socket);
	int err = cm_create(&id, error);

	if (err < 0)
		return err;
	if (rdma_bind_addr(id, (struct sockaddr *)&socket) == 0) {
		check_endpoint(doctor, id, address.host, entry->ifa_name);
	} else {
		finding(doctor->findings, SEVERITY_NOTE, "address", "%s on %s has no RDMA device",
			address.host, entry->ifa_name);
		text_copy(doctor->bare_interface, IF_NAMESIZE, entry->ifa_name);
	}
	cm_destroy(&id);
	return 0;
}

static int check_addresses(struct doctor *doctor, struct error *error)
{
	struct ifaddrs *all;
	int err = 0;

	if (getifaddrs(&all) != 0)
		return strerror_call(-errno, "list this host's addresses", error);
	for (struct ifaddrs *entry = all; entry != NULL && err == 0; entry = entry->ifa_next)
		err = check_address(doctor, entry, error);
	freeifaddrs(all);
	if (err < 0 || doctor->port_count > 0)
		return err;
	if (doctor->address_count > 0)
		return error_set(error, -EIO, "no address can carry RDMA; mend the warnings above");
	return error_set(error, -ENODEV,
			 "no IP address belongs to an RDMA device; bring its interface up with an "
			 "address (on InfiniBand, 'modprobe ib_ipoib' first), or set up Soft-RoCE "
			 "with " SOFT_ROCE_ADVICE,
			 doctor->bare_interface);
}

void rdma_doctor(struct findings *findings,
		 void (*each_port)(struct findings *findings,
				   const struct sockaddr_storage *address))
{
	struct doctor doctor = {.findings = findings, .bare_interface = "INTERFACE"};
	struct error error;

	check_libraries(findings);

	int err = check_support(&error);

	if (err == 0) {
		finding(findings, SEVERITY_OK, "rdma",
			"modules, device nodes, permissions and providers are in place");
		check_devices(findings);
		err = check_addresses(&doctor, &error);
	}
	if (err < 0)
		finding(findings, SEVERITY_FAILURE, "rdma", "%s", error.text);
	for (unsigned i = 0; i < doctor.port_count; i++)
		each_port(findings, &doctor.addresses[i]);
}
