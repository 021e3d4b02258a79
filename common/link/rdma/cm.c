#include "common/link/rdma/cm.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>

#include "common/link/address.h"
#include "common/link/rdma/host.h"
#include "common/link/rdma/strerror.h"

static struct rdma_event_channel *create_channel(void)
{
	strerror_note_credentials();
	errno = 0;
	struct rdma_event_channel *channel = rdma_create_event_channel();

	if (channel != NULL)
		fcntl(channel->fd, F_SETFL, O_NONBLOCK);
	return channel;
}

int cm_create(struct rdma_cm_id **id, struct error *error)
{
	struct rdma_event_channel *channel = create_channel();

	if (channel == NULL)
		return strerror_unusable_host(verbs_errno(), error);
	if (rdma_create_id(channel, id, NULL, RDMA_PS_TCP) == 0)
		return 0;

	int err = strerror_call(verbs_errno(), "create an RDMA endpoint", error);

	*id = NULL;
	rdma_destroy_event_channel(channel);
	return err;
}

int cm_adopt(struct rdma_cm_id *id, struct error *error)
{
	struct rdma_event_channel *channel = create_channel();

	if (channel != NULL && rdma_migrate_id(id, channel) == 0)
		return 0;

	int err = strerror_call(verbs_errno(), "create an RDMA endpoint", error);

	if (channel != NULL)
		rdma_destroy_event_channel(channel);
	return err;
}

void cm_destroy(struct rdma_cm_id **id)
{
	if (*id == NULL)
		return;

	struct rdma_event_channel *channel = (*id)->channel;

	rdma_destroy_id(*id);
	rdma_destroy_event_channel(channel);
	*id = NULL;
}

static bool await_event(const struct rdma_cm_id *id, int timeout_ms)
{
	return poll(&(struct pollfd){.fd = id->channel->fd, .events = POLLIN}, 1, timeout_ms) > 0;
}

bool cm_has_event(const struct rdma_cm_id *id)
{
	return id != NULL && await_event(id, 0);
}

int cm_fetch_event(struct rdma_cm_id *id, int timeout_ms, struct cm_event *event)
{
	struct rdma_cm_event *raw;

	if (timeout_ms > 0)
		await_event(id, timeout_ms);
	if (rdma_get_cm_event(id->channel, &raw) != 0)
		return verbs_errno();

	const struct rdma_conn_param *offer = &raw->param.conn;

	*event = (struct cm_event){
		.type = raw->event,
		.status = raw->status,
		.id = raw->id,
		.initiator_depth = offer->initiator_depth,
		.responder_resources = offer->responder_resources,
	};
	if (offer->private_data != NULL) {
		event->data_size = offer->private_data_len;
		memcpy(event->data, offer->private_data, event->data_size);
	}
	rdma_ack_cm_event(raw);
	return 0;
}

struct device_port cm_port_of(const struct rdma_cm_id *id)
{
	struct device_port port = {.number = id->port_num};

	text_copy(port.device, sizeof(port.device), id->verbs->device->name);
	return port;
}

bool cm_is_same_port(const struct device_port *a, const struct device_port *b)
{
	return a->number == b->number && strcmp(a->device, b->device) == 0;
}

int cm_find_port(const struct sockaddr_storage *address, struct device_port *port)
{
	struct sockaddr_storage any_port = socket_with_port(address, 0);
	struct rdma_cm_id *id = NULL;
	struct error ignored;

	/* These two can be bound, to no device. */
	if (socket_is_wildcard(address) || socket_is_loopback(address))
		return -ENODEV;

	int err = cm_create(&id, &ignored);

	if (id == NULL)
		return err;
	if (rdma_bind_addr(id, (struct sockaddr *)&any_port) != 0)
		err = verbs_errno();
	else if (id->verbs == NULL)
		err = -ENXIO;
	else
		*port = cm_port_of(id);
	cm_destroy(&id);
	return err;
}

static struct sockaddr_storage find_in_family(const struct ifaddrs *each, int family)
{
	for (; each != NULL; each = each->ifa_next) {
		struct sockaddr_storage address = socket_copy(each->ifa_addr);
		struct device_port port;

		if (address.ss_family == family && (each->ifa_flags & IFF_UP) &&
		    cm_find_port(&address, &port) == 0)
			return address;
	}
	return socket_copy(NULL);
}

struct sockaddr_storage cm_find_any_address(void)
{
	struct ifaddrs *all;

	if (getifaddrs(&all) != 0)
		return socket_copy(NULL);

	struct sockaddr_storage address = find_in_family(all, AF_INET);

	if (address.ss_family == AF_UNSPEC)
		address = find_in_family(all, AF_INET6);
	freeifaddrs(all);
	return address;
}

/* iWARP connects that we have given up. */

enum {
	BACKOFF_DOUBLINGS_MAX = 5
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list connects = {&connects, &connects}; /* oldest first */

void abandoned_add(struct abandoned *connect, const struct sockaddr_storage *peer, uint64_t now)
{
	connect->peer = peer;
	connect->since = now;
	pthread_mutex_lock(&lock);
	list_append(&connects, &connect->node);
	pthread_mutex_unlock(&lock);
}

void abandoned_remove(struct abandoned *connect)
{
	pthread_mutex_lock(&lock);
	list_remove(&connect->node);
	pthread_mutex_unlock(&lock);
}

bool abandoned_connects_exist(void)
{
	pthread_mutex_lock(&lock);

	bool exist = !list_is_empty(&connects);

	pthread_mutex_unlock(&lock);
	return exist;
}

/* Those that are left keep retransmitting, and end when the host is back, which ends the wait. */
uint64_t abandoned_backoff(const struct sockaddr_storage *peer, uint64_t now)
{
	uint64_t count = 0, latest = 0;

	pthread_mutex_lock(&lock);
	list_for_each(connect, &connects, struct abandoned, node) {
		if (socket_same_host(connect->peer, peer)) {
			count++;
			latest = connect->since;
		}
	}
	pthread_mutex_unlock(&lock);
	if (count < 2)
		return 0;

	uint64_t due = latest + (SECOND << min_u64(count - 1, BACKOFF_DOUBLINGS_MAX));

	return due - min_u64(due, now);
}
