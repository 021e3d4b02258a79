#include "common/link/rdma/strerror.h"

#include <endian.h>
#include <glob.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/host.h"
#include "common/base/log.h"
#include "common/link/rdma/host.h"
#include "common/link/rdma/wire.h"

/* InfiniBand's reasons for a rejection. */
enum {
	REJECTED_NO_LISTENER = 8,
	REJECTED_STALE = 10,
	REJECTED_BAD_MTU = 26,
	REJECTED_BY_PROGRAM = 28,
};

static struct address_text socket_text(const struct sockaddr_storage *socket)
{
	struct address address = address_of_socket(LINK_RDMA, socket);

	return address_text(&address);
}

/* The user and group of the first use of RDMA, plus one. */
static _Atomic uint64_t first_credentials;

static uint64_t credentials(void)
{
	return ((uint64_t)geteuid() << 32 | getegid()) + 1;
}

void strerror_note_credentials(void)
{
	atomic_compare_exchange_strong(&first_credentials, &(uint64_t){0}, credentials());
}

/* The kernel takes commands on an RDMA descriptor only from the very credentials that opened it. */
static int explain_denial(const char *action, struct error *error)
{
	if (first_credentials != 0 && first_credentials != credentials())
		return error_set_reason(
			error, REASON_CREDENTIALS_CHANGED,
			"cannot %s, since this program has changed its user or group after it "
			"began "
			"to use RDMA; drop privileges before the first open, or use tcp://",
			action);
	return error_set(
		error, -EACCES,
		"cannot %s: Permission denied; if this program changes its groups or other "
		"privileges, do that before it uses RDMA, and else see 'dmesg'",
		action);
}

int strerror_call(int err, const char *action, struct error *error)
{
	const char *advice = "run 'doctor', and see 'dmesg'";

	if (err == -EACCES)
		return explain_denial(action, error);
	if (err == -ENOMEM && host_memlock_limit() != UINT64_MAX)
		advice = "if the memlock limit is the cause, " MEMLOCK_ADVICE;
	return error_set(error, err, "cannot %s: %s; %s", action, strerror(-err), advice);
}

void report_release(int result, const char *object)
{
	/* EIO means that the device has gone, and all its objects with it. */
	if (result != 0 && result != EIO)
		log_limited(LOG_LEVEL_WARNING, "cannot release %s: %s; see 'dmesg'", object,
			    strerror(abs(result)));
}

/* Whether some path matches, and allows this kind of access. */
static bool any_path(const char *pattern, int mode)
{
	glob_t paths;
	bool is_found = false;

	if (glob(pattern, 0, NULL, &paths) != 0)
		return false;
	for (size_t i = 0; i < paths.gl_pathc; i++)
		is_found |= access(paths.gl_pathv[i], mode) == 0;
	globfree(&paths);
	return is_found;
}

static int check_device_node(const char *module, const char *in_sysfs, const char *node,
			     struct error *error)
{
	if (!any_path(in_sysfs, F_OK))
		return error_set(error, -ENODEV,
				 "the kernel module %s is not loaded; run 'modprobe %s'", module,
				 module);
	if (!any_path(node, F_OK))
		return error_set(error, -ENODEV,
				 "%s is missing; in a container, pass /dev/infiniband in, and "
				 "elsewhere run 'udevadm trigger'",
				 node);
	if (any_path(node, R_OK | W_OK))
		return 0;
	error_set(error, -EACCES,
		  "this user may not open %s; install rdma-core's udev rules, or join the group "
		  "that owns it",
		  node);
	error->class = ERROR_DENIED;
	return -EACCES;
}

static int check_providers(struct error *error)
{
	int count = 0;
	struct ibv_device **devices = ibv_get_device_list(&count);

	if (devices != NULL)
		ibv_free_device_list(devices);
	if (count > 0)
		return 0;
	return error_set(error, -ENODEV,
			 "no provider library drives this host's RDMA devices; install "
			 "ibverbs-providers (Debian, Ubuntu) or libibverbs (Fedora, RHEL)");
}

/* 0 if nothing is missing. */
static int explain_missing_support(struct error *error)
{
	if (!any_path("/sys/class/infiniband/*", F_OK))
		return error_set(
			error, -ENODEV,
			"this host has no RDMA device; load the card's driver, or set up Soft-RoCE "
			"with " SOFT_ROCE_ADVICE ", or try the programs over TCP with "
			"'rdma-nbd-server export disk.img --listen tcp://127.0.0.1' and "
			"'rdma-nbd-client serve tcp://127.0.0.1 --socket disk.sock'",
			"INTERFACE");

	int err = check_device_node("ib_uverbs", "/sys/class/infiniband_verbs/uverbs*",
				    "/dev/infiniband/uverbs*", error);

	if (err == 0)
		err = check_providers(error);
	if (err == 0)
		err = check_device_node("rdma_ucm", "/sys/class/misc/rdma_cm",
					"/dev/infiniband/rdma_cm", error);
	return err;
}

int strerror_unusable_host(int err, struct error *error)
{
	int missing = explain_missing_support(error);

	return missing < 0 ? missing : strerror_call(err, "open the RDMA devices", error);
}

static int explain_no_device(const struct sockaddr_storage *address, const char *interface,
			     struct error *error)
{
	return error_set(
		error, -ENODEV,
		"no RDMA device is behind %s on %s; use an address that 'doctor' lists, or "
		"set up Soft-RoCE with " SOFT_ROCE_ADVICE,
		address_of_socket(LINK_RDMA, address).host, interface, interface);
}

static int explain_local_address(const struct sockaddr_storage *address, struct error *error)
{
	struct interface interface;

	if (interface_with_address(address, &interface))
		return explain_no_device(address, interface.name, error);
	return error_set(error, -EADDRNOTAVAIL,
			 "%s is not an address of this host; use one that 'doctor' lists",
			 address_of_socket(LINK_RDMA, address).host);
}

/* Gives the name of the first device that matches. */
static bool find_device(bool (*matches)(struct ibv_device *device), char name[IBV_SYSFS_NAME_MAX])
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	size_t i = 0;

	if (devices == NULL)
		return false;
	while (devices[i] != NULL && !matches(devices[i]))
		i++;

	bool is_found = devices[i] != NULL;

	if (is_found)
		text_copy(name, IBV_SYSFS_NAME_MAX, devices[i]->name);
	ibv_free_device_list(devices);
	return is_found;
}

static bool has_zero_guid(struct ibv_device *device)
{
	return ibv_get_device_guid(device) == 0;
}

static bool is_iwarp(struct ibv_device *device)
{
	return device->transport_type == IBV_TRANSPORT_IWARP;
}

/* Short, since a rejection has to carry it. */
int strerror_zero_guid(struct error *error)
{
	char name[IBV_SYSFS_NAME_MAX] = "the RDMA device";

	find_device(has_zero_guid, name);
	return error_set(
		error, -ENXIO,
		"%s has a node GUID of 0; on its host, give this virtual function a GUID or "
		"a MAC, then rebind it",
		name);
}

bool host_has_iwarp(void)
{
	char name[IBV_SYSFS_NAME_MAX];

	return find_device(is_iwarp, name);
}

/* Where one of the two addresses is the wildcard, the kernel says EADDRNOTAVAIL. */
static bool is_port_taken(int err, const struct sockaddr_storage *address)
{
	struct device_port port;

	return err == -EADDRINUSE || (err == -EADDRNOTAVAIL && (socket_is_wildcard(address) ||
								cm_find_port(address, &port) == 0));
}

int strerror_bind(int err, const struct sockaddr_storage *address, struct error *error)
{
	if (is_port_taken(err, address)) {
		bool may_be_tcp = host_has_iwarp();

		return error_set(error, -EADDRINUSE,
				 "another program listens for RDMA%s on port %u; stop it ('rdma "
				 "resource show cm_id'%s names it), or choose another port",
				 may_be_tcp ? ", or for TCP, whose ports iWARP shares," : "",
				 address_of_socket(LINK_RDMA, address).port,
				 may_be_tcp ? " or 'ss -ltnp'" : "");
	}
	if (err == -EACCES)
		return error_set(error, err,
				 "this user may not listen on port %u; use one above 1023",
				 address_of_socket(LINK_RDMA, address).port);
	if ((err == -ENODEV || err == -EADDRNOTAVAIL) && !socket_is_wildcard(address))
		return explain_local_address(address, error);
	return strerror_call(err, "listen for RDMA connections", error);
}

int strerror_resolution(int err, const struct link_route *route, struct error *error)
{
	struct sockaddr_storage source = route->source;
	bool has_source = source.ss_family != AF_UNSPEC;
	struct interface interface;

	if (err == -EACCES)
		return explain_denial("resolve an RDMA address", error);
	if (socket_is_loopback(&route->peer))
		return error_set(error, -ENODEV,
				 "RDMA cannot reach the loopback address; even on one host, use an "
				 "address that 'doctor' lists, or else tcp://");
	if (has_source && source.ss_family != route->peer.ss_family)
		return error_set(error, -EINVAL,
				 "the source address and %s are not both IPv4 or both IPv6; change "
				 "the source",
				 socket_text(&route->peer).text);
	if (has_source && (err == -ENODEV || err == -EADDRNOTAVAIL))
		return explain_local_address(&source, error);
	if (!has_source && !source_towards(&route->peer, &source))
		return error_set(
			error, -ENETUNREACH,
			"there is no route to %s; check the address, 'ip link' and 'ip route'",
			socket_text(&route->peer).text);
	if ((err == -ENODEV || err == -EADDRNOTAVAIL) &&
	    interface_with_address(&source, &interface))
		return explain_no_device(&source, interface.name, error);
	return error_set(
		error, -EHOSTUNREACH,
		"%s cannot be found on the network (%s); check the address, the cable, and "
		"that the host is up",
		socket_text(&route->peer).text, strerror(-err));
}

int strerror_address_error(int status, const struct link_route *route, struct error *error)
{
	/* Not an errno: librdmacm's own -1, after the kernel had found the address. */
	if (status != -1)
		return strerror_resolution(-abs(status), route, error);

	int missing = explain_missing_support(error);

	if (missing < 0)
		return missing;
	return error_set(
		error, -ENODEV,
		"the RDMA device that leads to %s cannot be opened; run 'doctor', and in a "
		"container pass that device's /dev/infiniband/uverbs node in",
		socket_text(&route->peer).text);
}

static int explain_no_listener(const struct link_info *info, struct error *error)
{
	return error_set(
		error, -ECONNREFUSED,
		"no rdma-nbd server listens for RDMA at %s; start one, or check the address "
		"and port%s",
		socket_text(&info->peer).text, info->is_iwarp ? ", and " PORT_MAPPER_ADVICE : "");
}

static int explain_silence(const struct link_info *info, struct error *error)
{
	return error_set(
		error, -ETIMEDOUT,
		"%s does not answer over RDMA; run 'doctor' there, and check that firewalls "
		"pass %s",
		socket_text(&info->peer).text,
		info->is_iwarp ? "that TCP port, or with iwpmd UDP port 3935 and any TCP port"
			       : "UDP port 4791 for RoCE");
}

int strerror_connect(int err, const struct link_info *info, struct error *error)
{
	if (err == -ECONNREFUSED || err == -ECONNRESET)
		return explain_no_listener(info, error);
	if (err == -ETIMEDOUT || err == -EHOSTUNREACH || err == -ENETUNREACH)
		return explain_silence(info, error);
	return strerror_call(err, "request an RDMA connection", error);
}

static int explain_rejection(const struct cm_event *event, const struct link_info *info,
			     const char *peer, struct error *error)
{
	struct rdma_rejection rejection;

	memcpy(&rejection, event->data, sizeof(rejection));
	if (le32toh(rejection.preamble.magic) == RDMA_MAGIC)
		return error_set(error, -ECONNABORTED, "%.*s", LINK_REJECTION_BYTES,
				 rejection.reason);
	switch (event->status) {
	case REJECTED_NO_LISTENER:
	case REJECTED_BY_PROGRAM: /* also the kernel's answer for a listener on another address */
	case -ECONNREFUSED:
	case -ECONNRESET: /* from Intel's iWARP */
		return explain_no_listener(info, error);
	case REJECTED_STALE:
		return error_set(error, -ECONNRESET,
				 "%s still remembers an earlier connection; try again", peer);
	case REJECTED_BAD_MTU:
		return error_set(error, -EMSGSIZE,
				 "%s cannot use our MTU; set the same MTU on both hosts", peer);
	default:
		return error_set(
			error, -ECONNRESET,
			"%s gave up the connection (reason %d); see its log and its 'dmesg'", peer,
			event->status);
	}
}

int strerror_cm_event(const struct cm_event *event, const struct link_info *info,
		      struct error *error)
{
	struct address_text peer = socket_text(&info->peer);

	switch (event->type) {
	case RDMA_CM_EVENT_REJECTED:
		return explain_rejection(event, info, peer.text, error);
	case RDMA_CM_EVENT_DISCONNECTED:
		return error_set(error, -ECONNRESET, "%s closed the connection", peer.text);
	case RDMA_CM_EVENT_ROUTE_ERROR:
		return error_set(error, -EHOSTUNREACH,
				 "%s has no RDMA path to %s; on InfiniBand, check that a subnet "
				 "manager runs",
				 info->device, peer.text);
	case RDMA_CM_EVENT_UNREACHABLE:
		return explain_silence(info, error);
	case RDMA_CM_EVENT_DEVICE_REMOVAL:
		return error_set(error, -ENODEV, "the RDMA device %s was removed; see 'dmesg'",
				 info->device);
	case RDMA_CM_EVENT_ADDR_CHANGE:
		return error_set(error, -ENETRESET,
				 "our address has moved away from %s, as in a bond's failover; "
				 "connect again",
				 info->device);
	default:
		return error_set(
			error, -ECONNRESET,
			"the connection with %s failed (%s, status %d); see 'dmesg' on both "
			"hosts",
			peer.text, rdma_event_str(event->type), event->status);
	}
}

int strerror_async_event(enum ibv_event_type type, const struct link_info *info,
			 struct error *error)
{
	switch (type) {
	case IBV_EVENT_PORT_ERR:
		return error_set(
			error, -ENETDOWN,
			"the port of %s went down; check the cable, the switch and 'ip link'",
			info->device);
	case IBV_EVENT_DEVICE_FATAL:
		return error_set(error, -ENODEV,
				 "the RDMA device %s failed or was removed; see 'dmesg'",
				 info->device);
	case IBV_EVENT_QP_ACCESS_ERR:
		return error_set(error, -EACCES,
				 "%s reached for memory that it was not granted; see its log",
				 socket_text(&info->peer).text);
	default:
		return error_set(error, -EIO, "%s ended the connection with %s (%s); see 'dmesg'",
				 info->device, socket_text(&info->peer).text,
				 ibv_event_type_str(type));
	}
}

static const char *completion_meaning(enum ibv_wc_status status)
{
	switch (status) {
	case IBV_WC_RETRY_EXC_ERR:
	case IBV_WC_RESP_TIMEOUT_ERR:
		return "the peer stopped acknowledging packets; check that it is up, and that the "
		       "MTU is the same all along the path";
	case IBV_WC_RNR_RETRY_EXC_ERR:
		return "the peer had no receive posted; check that both ends run the same version";
	case IBV_WC_LOC_LEN_ERR:
		return "it was larger than the buffer or the port allows; check that both ends run "
		       "the same version";
	case IBV_WC_LOC_PROT_ERR:
	case IBV_WC_LOC_ACCESS_ERR:
	case IBV_WC_MW_BIND_ERR:
		return "the card refused our own registered memory; look in 'dmesg' for IOMMU "
		       "faults, and report this";
	case IBV_WC_REM_ACCESS_ERR:
		return "the peer's memory is not granted to us, or no longer; see the peer's log";
	case IBV_WC_REM_INV_REQ_ERR:
	case IBV_WC_BAD_RESP_ERR:
		return "the two cards disagree about the request; check that both hosts use the "
		       "same MTU";
	case IBV_WC_REM_OP_ERR:
	case IBV_WC_REM_ABORT_ERR:
		return "the peer's card could not carry it out; see 'dmesg' there";
	case IBV_WC_LOC_QP_OP_ERR:
		return "the card found the request malformed; run 'doctor' to check for mixed RDMA "
		       "libraries";
	default:
		return "the card reports a fault of its own; see 'dmesg'";
	}
}

int strerror_completion(const struct ibv_wc *completion, const char *request,
			const struct link_info *info, struct error *error)
{
	struct address_text peer = socket_text(&info->peer);
	bool is_timeout = completion->status == IBV_WC_RETRY_EXC_ERR;

	if (completion->status == IBV_WC_WR_FLUSH_ERR)
		return error_set(error, -ECONNRESET, "the connection with %s has ended", peer.text);
	return error_set(error, is_timeout ? -ETIMEDOUT : -EIO,
			 "%s on %s, with %s, failed (%s, vendor code 0x%x): %s", request,
			 info->device, peer.text, ibv_wc_status_str(completion->status),
			 completion->vendor_err, completion_meaning(completion->status));
}
