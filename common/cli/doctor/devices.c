/* The checks of this host's RDMA devices. */
#include <ifaddrs.h>

#include "common/base/quantity.h"
#include "common/cli/doctor/doctor.h"
#include "common/link/rdma/host.h"
#include "common/link/rdma/pd.h"
#include "common/link/rdma/queues.h"
#include "common/link/rdma/strerror.h"
#include "common/wire/self_test.h"

/* Proves a device's data path with no server: connects to itself, and runs the self-test. */

#define TIMEOUT (20 * SECOND)

struct end {
	struct loopback *loopback;
	struct ctrl_msgs msgs;
	struct self_test *test;
};

/* One connection, which tests one layout. */
struct loopback {
	struct loop *loop;
	enum wire_layout layout;
	struct end initiator, responder;
	struct wait_group closing;
	struct timer deadline;
	bool has_connected, has_finished;
	struct link_info info;
	int result;
	struct error error;
};

static void finish(void *context, int result, const struct error *error)
{
	struct loopback *loopback = ((struct end *)context)->loopback;

	if (loopback->has_finished)
		return;
	loopback->has_finished = true;
	loopback->result = result;
	loopback->error = *error;
	loop_stop(loopback->loop);
}

static void on_deadline(struct timer *timer)
{
	struct loopback *loopback = container_of(timer, struct loopback, deadline);
	struct error error;

	finish(&loopback->initiator,
	       error_set(&error, -ETIMEDOUT, "nothing came back within %s; see 'dmesg'",
			 duration_text(TIMEOUT).text),
	       &error);
}

static void on_control_failed(struct ctrl_msgs *msgs, int code, const struct error *error)
{
	finish(container_of(msgs, struct end, msgs), code, error);
}

static int on_received(struct ctrl_msgs *msgs, enum wire_type type, const void *message,
		       size_t size, struct error *error)
{
	struct end *end = container_of(msgs, struct end, msgs);

	if (end->test != NULL)
		return self_test_receive(end->test, type, message, error);

	int err = type == WIRE_TEST ? self_test_check_request(message, error)
				    : wire_violation(error, "a message out of turn");

	if (err == 0)
		end->test = self_test_answer(&(struct self_test_setup){msgs, finish, end}, message);
	return err;
}

static void on_connected(void *context)
{
	struct end *end = context;
	struct loopback *loopback = end->loopback;

	if (loopback->has_finished)
		return;
	ctrl_msg_start(&end->msgs);
	if (end != &loopback->initiator)
		return;
	loopback->has_connected = true;
	loopback->info = end->msgs.link->info;
	end->test = self_test_ask(&(struct self_test_setup){&end->msgs, finish, end},
				  loopback->layout, self_test_bytes());
}

/* The link's queues are as deep as those of the smallest I/O queue. */
static struct link_setup setup_of(struct end *end)
{
	static const struct link_owner owner = {on_connected, finish};

	return (struct link_setup){
		.queue_params = wire_io_queue_params_min, .owner = &owner, .context = end};
}

static void on_request(void *context, struct link *link,
		       const uint8_t private_data[LINK_PRIVATE_DATA_BYTES])
{
	struct loopback *loopback = context;
	struct end *end = &loopback->responder;
	struct link_setup setup = setup_of(end);
	struct error error;

	if (loopback->has_finished || end->msgs.link != NULL) {
		link_reject(link, "this port belongs to a self-test; check the port");
		link_destroy(link, &loopback->closing);
		return;
	}
	end->msgs.link = link;

	int err = link_accept(link, &setup, &error);

	if (err == 0)
		on_connected(end);
	else if (err != -EINPROGRESS)
		finish(end, err, &error);
}

static void run_round(struct loopback *loopback, const struct sockaddr_storage *address)
{
	static const uint8_t private_data[LINK_PRIVATE_DATA_BYTES];
	struct link_setup setup = setup_of(&loopback->initiator);
	struct link_route route = {.source = *address, .tos = -1};
	struct link_listener *listener;

	loopback->result = rdma_transport.listen(loopback->loop, address, on_request, loopback,
						 &listener, &loopback->error);
	if (loopback->result < 0)
		return;
	route.peer = listener->bound;
	loopback->result = rdma_transport.connect(loopback->loop, &route, private_data, &setup,
						  &loopback->initiator.msgs.link, &loopback->error);
	if (loopback->result == 0) {
		timer_start(&loopback->deadline, loopback->loop, TIMEOUT);
		loop_run(loopback->loop);
		timer_stop(&loopback->deadline);
	}
	loopback->has_finished = true;
	listener->destroy(listener, &loopback->closing);
	self_test_end(loopback->initiator.test, &loopback->closing);
	self_test_end(loopback->responder.test, &loopback->closing);
	loopback->initiator.test = loopback->responder.test = NULL;
	ctrl_msg_stop(&loopback->responder.msgs);
	wait_group_await(&loopback->closing, loopback->loop);
	ctrl_msg_close(&loopback->initiator.msgs, &loopback->closing);
	ctrl_msg_close(&loopback->responder.msgs, &loopback->closing);
	wait_group_await(&loopback->closing, loopback->loop);
}

static void test_layout(struct loopback *loopback, struct loop *loop, enum wire_layout layout,
			const struct sockaddr_storage *address)
{
	static const struct ctrl_msg_events events = {on_received, on_control_failed};

	*loopback = (struct loopback){
		.loop = loop,
		.layout = layout,
		.initiator.loopback = loopback,
		.responder.loopback = loopback,
		.deadline.expired = on_deadline,
	};
	ctrl_msg_init(&loopback->initiator.msgs, loop, &events);
	ctrl_msg_init(&loopback->responder.msgs, loop, &events);
	run_round(loopback, address);
}

void check_loopback(struct check_results *results, const struct sockaddr_storage *address)
{
	struct address host = address_of_socket(LINK_RDMA, address);
	struct loopback loopback = {0};
	struct loop *loop = NULL;

	loopback.result = loop_create(&loop, &loopback.error);
	for (unsigned layout = 0; layout < WIRE_LAYOUT_COUNT && loopback.result == 0; layout++)
		test_layout(&loopback, loop, layout, address);
	loop_destroy(loop);
	if (loopback.result == 0)
		add_result(results, SEVERITY_OK, "data_path",
			   "%s, connected to itself at %s: " SELF_TEST_PASSED, loopback.info.device,
			   host.host, size_text(self_test_bytes()).text);
	else if (loopback.has_connected && loopback.result != -ENOMEM)
		add_result(results, SEVERITY_FAILURE, "data_path",
			   "%s, connected to itself at %s: %s", loopback.info.device, host.host,
			   loopback.error.text);
	else /* Not every card can connect to itself. */
		add_result(results, SEVERITY_WARNING, "data_path",
			   "not tested at %s, so try 'rdma-nbd-client doctor' with a server's "
			   "address. The test says: %s",
			   host.host, loopback.error.text);
}

/* The RDMA part of `doctor`, short of moving data. */

enum {
	TRIAL_BYTES = 4096,
	PORTS_MAX = 64,
};

/* As deep as a data link's. */
static const struct queue_params trial_params = {TRIAL_BYTES, 8, 256};

struct doctor {
	struct check_results *results;
	unsigned address_count;
	/* Those that work, each with its first address. */
	struct device_port ports[PORTS_MAX];
	struct sockaddr_storage addresses[PORTS_MAX];
	unsigned port_count;
	char bare_interface[IF_NAMESIZE]; /* one that has an address and no RDMA device */
};

static void check_libraries(struct check_results *results)
{
	struct verbs_libraries libraries = verbs_libraries();

	if (libraries.is_mixed)
		add_result(results, SEVERITY_WARNING, "libraries", "%s; " MIXED_LIBRARIES_ADVICE,
			   libraries.text);
	else
		add_result(results, SEVERITY_OK, "libraries", "%s", libraries.text);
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

static void check_port(struct check_results *results, struct ibv_context *verbs, uint8_t number)
{
	struct ibv_port_attr port;
	struct error error;

	if (port_query(verbs, number, &port, &error) < 0) {
		add_result(results, SEVERITY_WARNING, "port", "%s", error.text);
		return;
	}

	bool could_be_larger =
		port.link_layer == IBV_LINK_LAYER_ETHERNET && port.active_mtu < port.max_mtu;

	add_result(results, SEVERITY_OK, "port", "port %u of %s is active: %s, RDMA MTU %u%s",
		   number, verbs->device->name, fabric_of(verbs, number, &port),
		   mtu_bytes(port.active_mtu),
		   could_be_larger ? "; an Ethernet MTU of 4200 or more on the whole path is faster"
				   : "");
}

static void check_device(struct check_results *results, struct ibv_device *device)
{
	struct ibv_context *verbs = ibv_open_device(device);
	struct ibv_device_attr limits;
	struct error error;

	if (verbs == NULL || ibv_query_device(verbs, &limits) != 0) {
		strerror_call(verbs_errno(), "open it", &error);
		add_result(results, SEVERITY_WARNING, "device", "%s: %s", device->name, error.text);
	} else {
		add_result(results, SEVERITY_OK, "device", "%s: vendor 0x%x, part %u, firmware %s",
			   device->name, limits.vendor_id, limits.vendor_part_id, limits.fw_ver);
		for (unsigned number = 1; number <= limits.phys_port_cnt; number++)
			check_port(results, verbs, (uint8_t)number);
		if (device->transport_type == IBV_TRANSPORT_IWARP && port_mapper_runs())
			add_result(results, SEVERITY_NOTE, "device",
				   "%s: iwpmd runs here, and may move a listener to any TCP "
				   "port; " PORT_MAPPER_ADVICE,
				   device->name);
	}
	if (verbs != NULL)
		ibv_close_device(verbs);
}

static void check_devices(struct check_results *results)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	if (devices == NULL)
		return;
	for (size_t i = 0; devices[i] != NULL; i++)
		check_device(results, devices[i]);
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
		add_result(doctor->results, SEVERITY_WARNING, "address", "%s on %s: %s", host,
			   interface, error.text);
		return;
	}
	note_working_port(doctor, id);
	add_result(
		doctor->results, SEVERITY_OK, "address",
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
		add_result(doctor->results, SEVERITY_NOTE, "address", "%s on %s has no RDMA device",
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

void rdma_doctor(struct check_results *results,
		 void (*each_port)(struct check_results *results,
				   const struct sockaddr_storage *address))
{
	struct doctor doctor = {.results = results, .bare_interface = "INTERFACE"};
	struct error error;

	check_libraries(results);

	int err = check_support(&error);

	if (err == 0) {
		add_result(results, SEVERITY_OK, "rdma",
			   "modules, device nodes, permissions and providers are in place");
		check_devices(results);
		err = check_addresses(&doctor, &error);
	}
	if (err < 0)
		add_result(results, SEVERITY_FAILURE, "rdma", "%s", error.text);
	for (unsigned i = 0; i < doctor.port_count; i++)
		each_port(results, &doctor.addresses[i]);
}
