#include "client/nbd/serve.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/json/report.h"

/* For the handover's connections. Programs of different releases must agree on these. */
enum {
	HAS_STRUCTURED_REPLIES = BIT(0),
	HAS_ALLOCATION_CONTEXT = BIT(1),
};

static_assert(1 + NBD_CONNS_MAX <= HANDOVER_SOCKETS_MAX, "every connection must fit");

static struct nbd_front_end *serve_of(struct client *client)
{
	return client->front_end_state;
}

static void find_devices(struct nbd_front_end *serve, struct served_devices *found)
{
	struct nbd_peer_list peers;

	if (serve->listener != NULL)
		nbd_listener_list_peers(serve->listener, &peers);
	served_devices_find(serve->listener != NULL ? &peers : &serve->handed, found);
}

/* A restart. */

static void suspend(struct client *client, struct task *done)
{
	struct nbd_front_end *serve = serve_of(client);

	serve->handed.count = 0;
	nbd_listener_hand_over(serve->listener, &serve->handed, done);
	serve->listener = NULL;
}

static void save(struct client *client, struct handover *handover)
{
	struct nbd_front_end *serve = serve_of(client);

	served_socket_hand_over(serve->socket, client, handover);
	for (unsigned i = 0; i < serve->handed.count; i++) {
		const struct nbd_peer *peer = &serve->handed.peers[i];

		handover->socket_fds[handover->socket_count] = peer->fd;
		handover->socket_flags[handover->socket_count++] =
			(peer->negotiated.has_structured_replies ? HAS_STRUCTURED_REPLIES : 0) |
			(peer->negotiated.has_allocation_context ? HAS_ALLOCATION_CONTEXT : 0);
	}
}

static void inherit_peers(struct nbd_front_end *serve, const struct handover *handover)
{
	for (unsigned i = 1; i < handover->socket_count && i <= NBD_CONNS_MAX; i++) {
		struct nbd_negotiated negotiated = {
			.has_structured_replies =
				handover->socket_flags[i] & HAS_STRUCTURED_REPLIES,
			.has_allocation_context =
				handover->socket_flags[i] & HAS_ALLOCATION_CONTEXT,
		};

		serve->handed.peers[serve->handed.count++] =
			nbd_peer_of(handover->socket_fds[i], &negotiated, true);
	}
}

/* Starting. */

static int prepare(struct client *client, struct client_session_settings *settings,
		   struct error *error)
{
	struct nbd_front_end *serve = serve_of(client);

	serve->client = client;
	pthread_mutex_init(&serve->refused_lock, NULL);
	inherit_peers(serve, &client->handover);
	return served_socket_prepare(serve->socket, client, settings, error);
}

/* Only a device of nbd-client's has sectors, so doubt about their size is no reason to refuse. */
static void choose_sectors(struct nbd_front_end *serve)
{
	struct client *client = serve->client;
	struct error ignored;

	serve->sectors.bytes = SECTOR_SIZE_DEFAULT;
	if (sectors_are_large(client->volume))
		sectors_choose(client->volume, &client->service.state.state_store, &serve->sectors,
			       &ignored);
	serve->sectors.bytes = client->settings.sector_bytes ?: serve->sectors.bytes;
}

static int open_socket(struct client *client, struct error *error)
{
	struct nbd_front_end *serve = serve_of(client);

	choose_sectors(serve);
	return served_socket_open(serve->socket, client, error);
}

static void on_new_peers(struct task *task)
{
	struct nbd_front_end *serve = container_of(task, struct nbd_front_end, new_peers);

	pthread_mutex_lock(&serve->refused_lock);
	if (serve->listener != NULL &&
	    served_devices_welcome(serve->listener, &serve->sectors, &serve->refused))
		client_tune(serve->client);
	pthread_mutex_unlock(&serve->refused_lock);
}

static void start(struct client *client)
{
	struct nbd_front_end *serve = serve_of(client);

	serve->listener = nbd_listener_start(client->service.main_loop, client->volume,
					     &serve->socket->listening);
	serve->new_peers.run = on_new_peers;
	nbd_listener_report_new_peers(serve->listener, &serve->new_peers);
	for (unsigned i = 0; i < serve->handed.count; i++)
		nbd_listener_adopt(serve->listener, serve->handed.peers[i].fd,
				   &serve->handed.peers[i].negotiated, i);
}

/* A socket's address is short, and a deep directory is then reached through our own. */
static struct sockaddr_un reachable_address(const struct nbd_front_end *serve)
{
	struct sockaddr_un address;
	struct error ignored;
	char detour[PATH_MAX];

	text_format(detour, sizeof(detour), "/proc/%d/cwd/%s", getpid(), serve->socket->path);

	const char *const paths[] = {serve->socket->real_path, detour, serve->socket->path};

	for (size_t i = 0; i < ARRAY_LENGTH(paths) && serve->socket->path[0] != '\0'; i++)
		if (access(paths[i], F_OK) == 0 &&
		    unix_socket_address(paths[i], &address, &ignored) == 0)
			return address;
	return (struct sockaddr_un){0};
}

/* With several connections the kernel has a time-out, which must never end a pause. */
static void log_nbd_client_lines(const struct nbd_front_end *serve, const char *path)
{
	unsigned queue_count = serve->client->volume->queue_count;
	char block_size[16] = "";

	if (serve->sectors.bytes != SECTOR_SIZE_DEFAULT)
		text_format(block_size, sizeof(block_size), " -b %u", serve->sectors.bytes);
	log_info("attach it with: nbd-client -u %s /dev/nbd0%s", shell_word(path).text, block_size);
	if (queue_count > 1)
		log_info("or, to use every queue: nbd-client -u %s /dev/nbd0%s -C %u -t %d",
			 shell_word(path).text, block_size, queue_count, ENDLESS_TIMEOUT_SECONDS);
}

static int publish(struct client *client, struct error *error)
{
	struct nbd_front_end *serve = serve_of(client);

	struct sockaddr_un address = reachable_address(serve);

	text_copy(client->address, sizeof(client->address), "nbd+unix:///?socket=");
	for (const unsigned char *next = (unsigned char *)address.sun_path; *next != '\0'; next++)
		text_append(client->address, sizeof(client->address),
			    isalnum(*next) || strchr("/-._~", *next) ? "%c" : "%%%02X", *next);
	log_info("serving %s",
		 address.sun_path[0] != '\0' ? client->address : "the socket that was passed in");
	if (serve->socket->is_new)
		log_nbd_client_lines(serve, address.sun_path);
	return 0;
}

/* Serving. */

static int grow(struct client *client, uint64_t size, struct error *error)
{
	struct served_devices found;

	find_devices(serve_of(client), &found);
	served_devices_grow(&found, client->size, size);
	return served_socket_save(serve_of(client)->socket, client, error);
}

static int tune(struct client *client, struct error *error)
{
	struct nbd_front_end *serve = serve_of(client);
	struct served_devices found;

	pthread_mutex_lock(&serve->refused_lock);
	found = serve->refused;
	serve->refused.count = 0;
	pthread_mutex_unlock(&serve->refused_lock);
	/* With no time-out, the kernel would wait for ever for the requests that we hung up on. */
	served_devices_disconnect(&found);
	find_devices(serve, &found);
	served_devices_tune(&found, &serve->tuned);
	serve->tuned = found;
	if (client->snapshot.state != CLIENT_SESSION_FAILED && !client->settings.incoming_time)
		return 0;
	return served_socket_save(serve->socket, client, error);
}

static void describe(struct client *client, json_object *report)
{
	struct nbd_front_end *serve = serve_of(client);
	json_object *list = report_add_list(report, "nbd_devices");
	struct served_devices found = {0};

	report_put_text(report, "socket",
			client->is_published ? serve->socket->real_path : serve->socket->path);
	if (serve->listener != NULL || !client->has_started)
		find_devices(serve, &found);
	for (unsigned i = 0; i < found.count; i++)
		report_put_text(report_add_item(list), "device",
				device_path(found.devices[i].device).text);
}

/* Stopping. */

static int claim(struct client *client, enum stop_cause cause, struct error *error)
{
	struct nbd_front_end *serve = serve_of(client);

	served_devices_release(&serve->claimed);
	find_devices(serve, &serve->claimed);
	serve->is_stopped_by_command = cause == STOP_BY_COMMAND;
	return served_devices_claim(&serve->claimed, cause, error);
}

static int close_devices(struct client *client, struct error *error)
{
	struct nbd_front_end *serve = serve_of(client);
	struct served_devices found;
	int err = client->has_started ? served_devices_write_back(&serve->claimed, error) : 0;

	if (serve->is_stopped_by_command)
		served_devices_disconnect(&serve->claimed);
	find_devices(serve, &found);
	if (!serve->is_stopped_by_command || serve->claimed.count == 0)
		served_devices_warn_of_stop(&found, &serve->claimed);
	return err;
}

static void stop(struct client *client, struct task *done)
{
	struct nbd_front_end *serve = serve_of(client);

	if (serve->listener == NULL) {
		loop_post(client->service.main_loop, done);
		return;
	}
	nbd_listener_stop(serve->listener, done);
	serve->listener = NULL;
	serve->socket->listening.fd = -1;
}

static void finish(struct client *client, bool has_ended)
{
	served_socket_close(serve_of(client)->socket, client, has_ended);
}

const struct front_end nbd_front_end = {
	.prepare = prepare,
	.open = open_socket,
	.publish = publish,
	.grow = grow,
	.tune = tune,
	.claim = claim,
	.close = close_devices,
	.start = start,
	.describe = describe,
	.stop = stop,
	.suspend = suspend,
	.save = save,
	.finish = finish,
	.variable = "uri",
};
