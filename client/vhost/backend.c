#include "client/vhost/backend.h"

#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/base/log.h"

/* A VMM changes the device in a burst of messages. This long a pause ends one. */
#define QUIET_TIME (100 * MILLISECOND)

/* Values of `vmm` beside a process id. */
#define VMM_NONE 0
#define VMM_UNKNOWN (-1)
#define VMM_BARRED (-2)

enum vhost_message_type {
	GET_FEATURES = 1,
	SET_FEATURES = 2,
	SET_OWNER = 3,
	RESET_OWNER = 4,
	SET_MEM_TABLE = 5,
	SET_LOG_BASE = 6,
	SET_LOG_FD = 7,
	SET_VRING_NUM = 8,
	SET_VRING_ADDR = 9,
	SET_VRING_BASE = 10,
	GET_VRING_BASE = 11,
	SET_VRING_KICK = 12,
	SET_VRING_CALL = 13,
	SET_VRING_ERR = 14,
	GET_PROTOCOL_FEATURES = 15,
	SET_PROTOCOL_FEATURES = 16,
	GET_QUEUE_NUM = 17,
	SET_VRING_ENABLE = 18,
	SET_BACKEND_REQ_FD = 21,
	GET_CONFIG = 24,
	SET_CONFIG = 25,
	GET_INFLIGHT_FD = 31,
	SET_INFLIGHT_FD = 32,
	GET_MAX_MEM_SLOTS = 36,
	ADD_MEM_REG = 37,
	REM_MEM_REG = 38,
};

enum {
	BACKEND_CONFIG_CHANGE = 2, /* the one message that we begin */

	FLAG_VERSION = 1,
	FLAG_VERSION_MASK = 3,
	FLAG_REPLY = BIT(2),
	FLAG_NEED_REPLY = BIT(3),

	FEATURE_LOG_ALL = BIT(VHOST_F_LOG_ALL),
	FEATURE_PROTOCOL_FEATURES = BIT(30),

	PROTOCOL_MQ = BIT(0),
	PROTOCOL_LOG_SHMFD = BIT(1),
	PROTOCOL_REPLY_ACK = BIT(3),
	PROTOCOL_BACKEND_REQ = BIT(5),
	PROTOCOL_CONFIG = BIT(9),
	PROTOCOL_INFLIGHT_SHMFD = BIT(12),
	PROTOCOL_CONFIGURE_MEM_SLOTS = BIT(15),
};

#define PAYLOAD_BYTES(member) sizeof(((union vhost_payload *)0)->member)
#define PAYLOAD_BYTES_BEFORE(member) offsetof(union vhost_payload, member)

static struct loop *loop_of(const struct vhost_backend *backend)
{
	return backend->device.main_loop;
}

/* The socket. */

/* `passed_fd` may be -1. A VMM waits for each reply, so the socket always has room for one. */
static int send_message(int fd, struct vhost_header header, void *payload, int passed_fd,
			struct error *error)
{
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(int))];
	} control = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)),
				.cmsg_level = SOL_SOCKET,
				.cmsg_type = SCM_RIGHTS}};
	struct iovec parts[] = {{&header, sizeof(header)}, {payload, header.size}};
	struct msghdr message = {.msg_iov = parts,
				 .msg_iovlen = ARRAY_LENGTH(parts),
				 .msg_control = &control,
				 .msg_controllen = passed_fd >= 0 ? sizeof(control) : 0};

	memcpy(CMSG_DATA(&control.header), &passed_fd, sizeof(int));
	if (sendmsg(fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL) ==
	    (ssize_t)(sizeof(header) + header.size))
		return 0;
	return error_set(error, errno == EPIPE ? -ECONNRESET : -EPROTO,
			 "messages without reading the replies");
}

/* Sends the first `size` bytes of the request's payload, which the handler has overwritten. */
static int reply(struct vhost_backend *backend, size_t size, int passed_fd, struct error *error)
{
	struct vhost_message *message = &backend->message;
	struct vhost_header header = {message->header.type, FLAG_VERSION | FLAG_REPLY, size};

	message->header.flags &= ~FLAG_NEED_REPLY;
	return send_message(backend->fd, header, &message->payload, passed_fd, error);
}

static int reply_number(struct vhost_backend *backend, uint64_t number, struct error *error)
{
	backend->message.payload.number = number;
	return reply(backend, sizeof(number), -1, error);
}

static void clear_message(struct vhost_message *message)
{
	for (unsigned i = 0; i < message->fd_count; i++)
		fd_close(&message->fds[i]);
	*message = (struct vhost_message){0};
}

/* Gives -EAGAIN if nothing has come, and -ECONNRESET once the VMM has hung up. */
static int receive_part(int fd, struct vhost_message *message, void *to, size_t size,
			struct error *error)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(message->fds))];
	struct msghdr part = {
		.msg_iov = &(struct iovec){to, size},
		.msg_iovlen = 1,
		.msg_control = control,
		.msg_controllen = CMSG_LEN((VHOST_FDS_MAX - message->fd_count) * sizeof(int)),
	};
	ssize_t count = recvmsg(fd, &part, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);

	if (count <= 0)
		return count < 0 && errno == EAGAIN ? -EAGAIN : -ECONNRESET;

	struct cmsghdr *rights = CMSG_FIRSTHDR(&part);

	if (rights != NULL && rights->cmsg_type == SCM_RIGHTS) {
		size_t bytes = rights->cmsg_len - CMSG_LEN(0);

		memcpy(message->fds + message->fd_count, CMSG_DATA(rights), bytes);
		message->fd_count += bytes / sizeof(int);
	}
	message->received_bytes += (size_t)count;
	if (part.msg_flags & MSG_CTRUNC)
		return error_set(error, -EPROTO,
				 "more descriptors than a message or 'ulimit -n' allows");
	return 0;
}

static int receive(int fd, struct vhost_message *message, struct error *error)
{
	const struct vhost_header *header = &message->header;
	size_t *count = &message->received_bytes;
	int err = 0;

	while (err == 0 && *count < sizeof(*header))
		err = receive_part(fd, message, (uint8_t *)header + *count,
				   sizeof(*header) - *count, error);
	if (err == 0 && ((header->flags & FLAG_VERSION_MASK) != FLAG_VERSION ||
			 header->size > sizeof(message->payload)))
		return error_set(error, -EPROTO, "bytes that are no vhost-user message");
	while (err == 0 && *count < sizeof(*header) + header->size)
		err = receive_part(fd, message,
				   (uint8_t *)&message->payload + (*count - sizeof(*header)),
				   sizeof(*header) + header->size - *count, error);
	return err;
}

/* Handlers, which run with the device locked. A failure's text is what the VMM has sent. */

struct call {
	struct vhost_backend *backend;
	struct block_device *device;
	union vhost_payload *payload;
	struct block_queue *queue; /* if the message names one */
	struct error *error;
};

/* Gives -1 if the message has none. */
static int take_fd(const struct call *call)
{
	struct vhost_message *message = &call->backend->message;

	return message->fd_count > 0 ? message->fds[--message->fd_count] : -1;
}

static int ignore(const struct call *call)
{
	return 0;
}

static int get_features(const struct call *call)
{
	return reply_number(call->backend,
			    block_offered_features(call->device) | FEATURE_LOG_ALL |
				    FEATURE_PROTOCOL_FEATURES,
			    call->error);
}

static int set_features(const struct call *call)
{
	call->device->features = call->payload->number;
	call->device->memory.is_logging = call->payload->number & FEATURE_LOG_ALL;
	return 0;
}

static int get_protocol_features(const struct call *call)
{
	return reply_number(call->backend,
			    PROTOCOL_MQ | PROTOCOL_LOG_SHMFD | PROTOCOL_REPLY_ACK |
				    PROTOCOL_BACKEND_REQ | PROTOCOL_CONFIG |
				    PROTOCOL_INFLIGHT_SHMFD | PROTOCOL_CONFIGURE_MEM_SLOTS,
			    call->error);
}

static int set_protocol_features(const struct call *call)
{
	call->backend->protocol_features = call->payload->number;
	return 0;
}

static int get_queue_count(const struct call *call)
{
	return reply_number(call->backend, BLOCK_QUEUES_MAX, call->error);
}

static int set_channel(const struct call *call)
{
	fd_close(&call->backend->channel_fd);
	call->backend->channel_fd = take_fd(call);
	return 0;
}

static int get_config(const struct call *call)
{
	struct virtio_blk_config config = block_config(call->device);
	uint8_t space[VHOST_CONFIG_BYTES_MAX] = {0};
	uint32_t offset = call->payload->config.offset, size = call->payload->config.size;

	if (!range_fits(offset, size, sizeof(space)))
		return error_set(call->error, -EPROTO, "a read past the device's configuration");
	memcpy(space, &config, sizeof(config));
	memcpy(call->payload->config.bytes, space + offset, size);
	if (offset == 0)
		call->backend->told_capacity = config.capacity;
	return reply(call->backend, PAYLOAD_BYTES_BEFORE(config.bytes) + size, -1, call->error);
}

/* Memory. A region is changed by a removal and an addition, so a removal pauses the device. */

static void resume_device(struct block_device *device)
{
	device->is_paused = false;
	block_map_queues(device);
}

static int get_region_limit(const struct call *call)
{
	return reply_number(call->backend, GUEST_REGIONS_MAX, call->error);
}

static int set_memory_table(const struct call *call)
{
	const struct vhost_message *message = &call->backend->message;
	unsigned count = call->payload->table.count;
	int err = 0;

	if (count != message->fd_count)
		return error_set(call->error, -EPROTO, "%u memory regions with %u descriptors",
				 count, message->fd_count);
	guest_memory_remove_all(&call->device->memory);
	for (unsigned i = 0; i < count && err == 0; i++)
		err = guest_memory_add(&call->device->memory, &call->payload->table.regions[i],
				       message->fds[i], call->error);
	resume_device(call->device);
	return err;
}

static int add_region(const struct call *call)
{
	return guest_memory_add(&call->device->memory, &call->payload->table.regions[0],
				call->backend->message.fds[0], call->error);
}

static int remove_region(const struct call *call)
{
	call->device->is_paused = true;
	return guest_memory_remove(&call->device->memory, &call->payload->table.regions[0],
				   call->error);
}

static int map_area(const struct call *call, struct shared_area *area)
{
	return shared_area_map(area, call->backend->message.fds[0], call->payload->area.offset,
			       call->payload->area.size, call->error);
}

static int set_dirty_log(const struct call *call)
{
	int err = map_area(call, &call->device->memory.dirty_log);

	return err < 0 ? err : reply_number(call->backend, 0, call->error);
}

static size_t inflight_bytes(const union vhost_payload *payload)
{
	return payload->area.queue_count * inflight_table_bytes(payload->area.queue_size);
}

static int get_inflight_area(const struct call *call)
{
	int fd = memfd_create("rdma-nbd-inflight", MFD_CLOEXEC), err;

	call->payload->area.size = inflight_bytes(call->payload);
	call->payload->area.offset = 0;
	if (fd < 0 || ftruncate(fd, (off_t)call->payload->area.size) < 0)
		err = error_set(call->error, -errno, "a request for memory that we cannot get (%s)",
				strerror(errno));
	else
		err = reply(call->backend, PAYLOAD_BYTES(area), fd, call->error);
	fd_close(&fd);
	return err;
}

static int set_inflight_area(const struct call *call)
{
	const union vhost_payload *payload = call->payload;

	for (unsigned i = 0; i < call->device->queue_count; i++)
		if (call->device->queues[i].is_started)
			return error_set(call->error, -EPROTO,
					 "an in-flight area while queues run");
	if (payload->area.size < inflight_bytes(payload) || payload->area.offset % 8 != 0)
		return error_set(call->error, -EPROTO, "a short or misaligned in-flight area");
	call->backend->inflight_queue_count = payload->area.queue_count;
	call->backend->inflight_queue_size = payload->area.queue_size;
	return map_area(call, &call->backend->inflight);
}

/* Queues. */

static int set_ring_size(const struct call *call)
{
	unsigned size = call->payload->state.num;

	if (size > RING_SIZE_MAX || __builtin_popcount(size) != 1)
		return error_set(call->error, -EPROTO, "a ring size of %u", size);
	call->queue->ring.size = (uint16_t)size;
	return 0;
}

static int set_ring_base(const struct call *call)
{
	call->queue->ring.next_available = (uint16_t)call->payload->state.num;
	return 0;
}

static int set_ring_addresses(const struct call *call)
{
	call->queue->ring.addresses = call->payload->addresses;
	resume_device(call->device);
	return 0;
}

/* The loop cannot refuse a watch, and a file or memfd takes none. */
static int check_kick_fd(int fd, struct error *error)
{
	int epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	int err = 0;

	if (epoll_fd < 0 || epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){0}) < 0)
		err = error_set(error, -EPROTO, "a kick descriptor that cannot be watched (%s)",
				strerror(errno));
	fd_close(&epoll_fd);
	return err;
}

static int start_queue(const struct call *call)
{
	struct vhost_backend *backend = call->backend;
	struct block_queue *queue = call->queue;
	unsigned index = (unsigned)(queue - call->device->queues);
	bool is_tracked = backend->inflight.data != NULL;

	if (queue->ring.size == 0 ||
	    (is_tracked && (index >= backend->inflight_queue_count ||
			    queue->ring.size > backend->inflight_queue_size)))
		return error_set(call->error, -EPROTO,
				 "a ring that has no size, or does not fit the in-flight area");
	if (check_kick_fd(backend->message.fds[0], call->error) < 0)
		return -EPROTO;
	if (is_tracked)
		queue->ring.inflight =
			(void *)(backend->inflight.data +
				 index * inflight_table_bytes(backend->inflight_queue_size));
	queue->is_enabled |= !(call->device->features & FEATURE_PROTOCOL_FEATURES);
	resume_device(call->device);
	block_start_queue(queue, take_fd(call));
	backend->guest_started(backend);
	return 0;
}

/* The reply waits for the queue's requests. */
static int stop_queue(const struct call *call)
{
	resume_device(call->device);
	block_stop_queue(call->queue);
	call->backend->state = VHOST_STOPPING;
	return 0;
}

static int enable_queue(const struct call *call)
{
	call->queue->is_enabled = call->payload->state.num != 0;
	return 0;
}

/* An interrupt may have gone to the descriptor that this one replaces. */
static int set_call_fd(const struct call *call)
{
	fd_close(&call->queue->call_fd);
	call->queue->call_fd = take_fd(call);
	if (call->queue->is_started && call->queue->call_fd >= 0)
		eventfd_write(call->queue->call_fd, 1);
	return 0;
}

static int set_error_fd(const struct call *call)
{
	fd_close(&call->queue->error_fd);
	call->queue->error_fd = take_fd(call);
	return 0;
}

enum {
	NEEDS_FD = BIT(0),
	NAMES_QUEUE = BIT(1),         /* in its first 32 bits */
	NAMES_QUEUE_IN_BYTE = BIT(2), /* the lowest of its number */
	NEEDS_STOPPED_QUEUE = BIT(3),
};

static const struct rule {
	int (*handle)(const struct call *call);
	size_t least_bytes;
	unsigned flags;
} rules[] = {
	[GET_FEATURES] = {get_features, 0, 0},
	[SET_FEATURES] = {set_features, PAYLOAD_BYTES(number), 0},
	[SET_OWNER] = {ignore, 0, 0},
	[RESET_OWNER] = {ignore, 0, 0},
	[SET_MEM_TABLE] = {set_memory_table, PAYLOAD_BYTES_BEFORE(table.regions), 0},
	[SET_LOG_BASE] = {set_dirty_log, PAYLOAD_BYTES_BEFORE(area.queue_count), NEEDS_FD},
	[SET_LOG_FD] = {ignore, 0, 0},
	[SET_VRING_NUM] = {set_ring_size, PAYLOAD_BYTES(state), NAMES_QUEUE | NEEDS_STOPPED_QUEUE},
	[SET_VRING_ADDR] = {set_ring_addresses, PAYLOAD_BYTES(addresses), NAMES_QUEUE},
	[SET_VRING_BASE] = {set_ring_base, PAYLOAD_BYTES(state), NAMES_QUEUE | NEEDS_STOPPED_QUEUE},
	[GET_VRING_BASE] = {stop_queue, PAYLOAD_BYTES(state), NAMES_QUEUE},
	[SET_VRING_KICK] = {start_queue, PAYLOAD_BYTES(number), NAMES_QUEUE_IN_BYTE | NEEDS_FD},
	[SET_VRING_CALL] = {set_call_fd, PAYLOAD_BYTES(number), NAMES_QUEUE_IN_BYTE},
	[SET_VRING_ERR] = {set_error_fd, PAYLOAD_BYTES(number), NAMES_QUEUE_IN_BYTE},
	[GET_PROTOCOL_FEATURES] = {get_protocol_features, 0, 0},
	[SET_PROTOCOL_FEATURES] = {set_protocol_features, PAYLOAD_BYTES(number), 0},
	[GET_QUEUE_NUM] = {get_queue_count, 0, 0},
	[SET_VRING_ENABLE] = {enable_queue, PAYLOAD_BYTES(state), NAMES_QUEUE},
	[SET_BACKEND_REQ_FD] = {set_channel, 0, NEEDS_FD},
	[GET_CONFIG] = {get_config, PAYLOAD_BYTES_BEFORE(config.bytes), 0},
	[SET_CONFIG] = {ignore, 0, 0},
	[GET_INFLIGHT_FD] = {get_inflight_area, PAYLOAD_BYTES(area) - sizeof(uint32_t), 0},
	[SET_INFLIGHT_FD] = {set_inflight_area, PAYLOAD_BYTES(area) - sizeof(uint32_t), NEEDS_FD},
	[GET_MAX_MEM_SLOTS] = {get_region_limit, 0, 0},
	[ADD_MEM_REG] = {add_region, PAYLOAD_BYTES_BEFORE(table.regions[1]), NEEDS_FD},
	[REM_MEM_REG] = {remove_region, PAYLOAD_BYTES_BEFORE(table.regions[1]), 0},
};

static int dispatch(struct vhost_backend *backend, struct error *error)
{
	struct vhost_message *message = &backend->message;
	struct call call = {backend, &backend->device, &message->payload, NULL, error};
	uint32_t type = message->header.type;

	if (type >= ARRAY_LENGTH(rules) || rules[type].handle == NULL)
		return error_set(error, -EPROTO, "a message of the unknown type %u", type);

	const struct rule *rule = &rules[type];
	unsigned index = rule->flags & NAMES_QUEUE ? message->payload.state.index
						   : (uint8_t)message->payload.number;

	if (message->header.size < rule->least_bytes ||
	    ((rule->flags & NEEDS_FD) && message->fd_count != 1))
		return error_set(error, -EPROTO, "a message of type %u that lacks a part", type);
	if (!(rule->flags & (NAMES_QUEUE | NAMES_QUEUE_IN_BYTE)))
		return rule->handle(&call);
	if (index >= BLOCK_QUEUES_MAX)
		return error_set(error, -EPROTO, "a message for queue %u", index);
	call.queue = &call.device->queues[index];
	call.device->queue_count = (unsigned)max_u64(call.device->queue_count, index + 1);
	if ((rule->flags & NEEDS_STOPPED_QUEUE) && call.queue->is_started)
		return error_set(error, -EPROTO, "a change to queue %u while it runs", index);
	return rule->handle(&call);
}

/* The connection. */

/* With the device locked, since a handler that fails may have left it half changed. */
static void hang_up(struct vhost_backend *backend, int cause, const struct error *error)
{
	const char *name = backend->device.volume->name;

	if (cause == -ECONNRESET)
		log_limited(LOG_LEVEL_INFO, "%s: the VMM has left", name);
	else if (cause != -ESHUTDOWN)
		log_limited(LOG_LEVEL_WARNING,
			    "%s: dropped the VMM, which sent %s; check that it is set up for "
			    "vhost-user-blk",
			    name, error->text);
	block_abandon(&backend->device);
	shared_area_unmap(&backend->inflight);
	timer_stop(&backend->quiet_timer);
	watch_stop(&backend->messages);
	fd_close(&backend->fd);
	fd_close(&backend->channel_fd);
	backend->protocol_features = backend->told_capacity = 0;
	backend->vmm = VMM_NONE;
	backend->state = VHOST_ABANDONING;
}

/* Takes the outcome of a message, with the device locked, and unlocks it. */
static void conclude(struct vhost_backend *backend, int err, struct error *error)
{
	if (err == 0 && backend->state == VHOST_SERVING &&
	    (backend->protocol_features & PROTOCOL_REPLY_ACK) &&
	    (backend->message.header.flags & FLAG_NEED_REPLY))
		err = reply_number(backend, 0, error);
	if (err < 0)
		hang_up(backend, err, error);
	else
		timer_start(&backend->quiet_timer, loop_of(backend), QUIET_TIME);
	block_unlock(&backend->device);
	if (backend->state != VHOST_STOPPING)
		clear_message(&backend->message);
	if (backend->state != VHOST_SERVING)
		block_settle(&backend->device, &backend->step_done);
}

static void review_soon(struct vhost_backend *backend)
{
	loop_defer(loop_of(backend), &backend->review);
}

static void on_message(struct watch *watch, unsigned events)
{
	review_soon(container_of(watch, struct vhost_backend, messages));
}

static void refuse_next(struct vhost_backend *backend)
{
	log_limited(LOG_LEVEL_WARNING,
		    "%s: refused a second VMM; stop the first, or give each a client of its own",
		    backend->device.volume->name);
	fd_close(&backend->next_fd);
}

/* One message in each turn, so that a VMM cannot hold up the loop. */
static void review_serving(struct vhost_backend *backend)
{
	struct error error;
	int err = backend->closed != NULL ? -ESHUTDOWN
					  : receive(backend->fd, &backend->message, &error);

	if (err == -EAGAIN) {
		if (backend->next_fd >= 0)
			refuse_next(backend);
		return;
	}
	block_lock(&backend->device);
	conclude(backend, err < 0 ? err : dispatch(backend, &error), &error);
	loop_yield(loop_of(backend), &backend->review);
}

static void admit_next(struct vhost_backend *backend)
{
	struct ucred peer = {0};

	getsockopt(backend->next_fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
	if (!atomic_compare_exchange_strong(&backend->vmm, &(pid_t){VMM_NONE},
					    peer.pid ?: VMM_UNKNOWN)) {
		fd_close(&backend->next_fd);
		return;
	}
	log_limited(LOG_LEVEL_INFO, "%s: a VMM has connected (pid %d)",
		    backend->device.volume->name, peer.pid);
	backend->fd = backend->next_fd;
	backend->next_fd = -1;
	backend->state = VHOST_SERVING;
	watch_start(&backend->messages, loop_of(backend), backend->fd, POLLIN);
}

static void on_closed(struct task *task)
{
	struct vhost_backend *backend = container_of(task, struct vhost_backend, step_done);

	task_cancel(&backend->review);
	block_destroy(&backend->device);
	loop_defer(loop_of(backend), backend->closed);
}

static void review(struct task *task)
{
	struct vhost_backend *backend = container_of(task, struct vhost_backend, review);

	if (backend->state == VHOST_SERVING) {
		review_serving(backend);
	} else if (backend->state == VHOST_IDLE && backend->closed != NULL) {
		backend->state = VHOST_CLOSED;
		backend->step_done.run = on_closed;
		block_settle(&backend->device, &backend->step_done);
	} else if (backend->state == VHOST_IDLE && backend->next_fd >= 0) {
		admit_next(backend);
	}
}

static void report_stopped_queue(struct vhost_backend *backend)
{
	struct vhost_vring_state *state = &backend->message.payload.state;
	struct error error;

	backend->state = VHOST_SERVING;
	block_lock(&backend->device);
	state->num = backend->device.queues[state->index].ring.next_available;
	conclude(backend, reply(backend, sizeof(*state), -1, &error), &error);
}

/* A guest that migrates sends its next flush to another client, which knows of no unflushed write.
 */
static void on_step_done(struct task *task)
{
	struct vhost_backend *backend = container_of(task, struct vhost_backend, step_done);

	if (backend->state == VHOST_ABANDONING) {
		backend->state = VHOST_IDLE;
	} else if (backend->state == VHOST_STOPPING && backend->device.memory.is_logging) {
		backend->state = VHOST_FLUSHING;
		block_flush(&backend->device, &backend->step_done);
	} else {
		report_stopped_queue(backend);
	}
	review_soon(backend);
}

static void on_accepted(struct accept_watch *watch, int fd, const struct sockaddr_storage *peer)
{
	struct vhost_backend *backend = container_of(watch, struct vhost_backend, acceptor);

	if (backend->next_fd >= 0)
		refuse_next(backend);
	backend->next_fd = fd;
	review_soon(backend);
}

/* qemu 7 mixes up the replies if it hears of a new size while it waits for one. */
static void on_quiet(struct timer *timer)
{
	struct vhost_backend *backend = container_of(timer, struct vhost_backend, quiet_timer);
	struct vhost_header change = {BACKEND_CONFIG_CHANGE, FLAG_VERSION, 0};
	uint64_t capacity = block_config(&backend->device).capacity;
	struct error ignored;

	if (backend->state != VHOST_SERVING)
		return;
	if (backend->device.is_paused) {
		block_lock(&backend->device);
		resume_device(&backend->device);
		block_unlock(&backend->device);
	}
	if (backend->channel_fd >= 0 && backend->told_capacity != capacity &&
	    send_message(backend->channel_fd, change, NULL, -1, &ignored) == 0)
		backend->told_capacity = capacity;
}

void vhost_backend_note_size(struct vhost_backend *backend)
{
	if (backend->state == VHOST_SERVING)
		timer_start(&backend->quiet_timer, loop_of(backend), QUIET_TIME);
}

void vhost_backend_open(struct vhost_backend *backend, struct loop *main_loop,
			const struct volume *volume, uint32_t sector_bytes, int listening_fd)
{
	block_init(&backend->device, main_loop, volume, sector_bytes);
	backend->fd = backend->next_fd = backend->channel_fd = -1;
	backend->messages.ready = on_message;
	backend->review.run = review;
	backend->step_done.run = on_step_done;
	backend->quiet_timer.expired = on_quiet;
	backend->acceptor = (struct accept_watch){.accepted = on_accepted, .what = "a VMM"};
	accept_watch_start(&backend->acceptor, main_loop, listening_fd);
}

void vhost_backend_close(struct vhost_backend *backend, struct task *closed)
{
	backend->closed = closed;
	accept_watch_stop(&backend->acceptor);
	fd_close(&backend->next_fd);
	review_soon(backend);
}

int vhost_backend_claim(struct vhost_backend *backend, struct error *error)
{
	pid_t vmm = VMM_NONE;

	if (atomic_compare_exchange_strong(&backend->vmm, &vmm, VMM_BARRED) || vmm == VMM_BARRED)
		return 0;
	if (vmm == VMM_UNKNOWN)
		return error_set(error, -EBUSY, "a VMM is connected");
	return error_set(error, -EBUSY, "a VMM is connected (pid %d)", vmm);
}

bool vhost_backend_is_connected(const struct vhost_backend *backend)
{
	return backend->vmm != VMM_NONE && backend->vmm != VMM_BARRED;
}

/* The lock waits for a worker that is still writing the text. */
const char *vhost_backend_fault(struct vhost_backend *backend)
{
	if (!backend->device.is_broken || backend->state != VHOST_SERVING)
		return NULL;
	block_lock(&backend->device);
	block_unlock(&backend->device);
	return backend->device.fault.text;
}
