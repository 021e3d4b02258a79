#include "client/vhost/serve.h"

#include <string.h>
#include <unistd.h>

#include "client/daemon/sectors.h"
#include "common/base/log.h"

/* How long the earlier client's VMM gets to reconnect. */
#define RECONNECT_PATIENCE (3 * SECOND)
#define RECONNECT_CHECK_INTERVAL (20 * MILLISECOND)

/* Ends the handover's subject, unless a VMM was connected. */
#define UNUSED_MARK " unused"

static struct vhost_front_end *vhost_of(struct client *client)
{
	return client->front_end_state;
}

static int prepare(struct client *client, struct client_session_settings *settings,
		   struct error *error)
{
	return served_socket_prepare(vhost_of(client)->socket, client, settings, error);
}

static int open_socket(struct client *client, struct error *error)
{
	struct vhost_front_end *vhost = vhost_of(client);
	const struct state_store *store = &client->service.state.state_store;
	struct sector_choice sectors = {.bytes = client->settings.sector_bytes};
	int err = 0;

	if (sectors.bytes == 0 && !client->has_failed_to_resume)
		err = sectors_choose(client->volume, store, &sectors, error);
	/* A guest that is running has its sector size already. */
	if (err < 0 && !client->is_resumed)
		return err;
	vhost->sector_bytes = sectors.bytes ?: SECTOR_SIZE_DEFAULT;
	if (!client->is_resumed)
		sectors_remember(client->volume, store, vhost->sector_bytes);
	return served_socket_open(vhost->socket, client, error);
}

static void on_guest_started(struct vhost_backend *backend)
{
	incoming_note_arrival(
		&container_of(backend, struct vhost_front_end, backend)->client->incoming);
}

static void start(struct client *client)
{
	struct vhost_front_end *vhost = vhost_of(client);

	vhost->client = client;
	vhost->backend.guest_started = on_guest_started;
	vhost_backend_open(&vhost->backend, client->service.main_loop, client->volume,
			   vhost->sector_bytes, vhost->socket->listening.fd);
}

/* Until this returns no stop is heard, which would end the session under a returning guest. */
static int publish(struct client *client, struct error *error)
{
	struct vhost_front_end *vhost = vhost_of(client);
	uint64_t deadline = clock_now() + RECONNECT_PATIENCE;
	bool expects_vmm =
		client->is_resumed && strstr(client->handover.subject, UNUSED_MARK) == NULL;

	text_copy(client->address, sizeof(client->address), vhost->socket->real_path);
	while (expects_vmm && !vhost_backend_is_connected(&vhost->backend) &&
	       clock_now() < deadline)
		usleep(RECONNECT_CHECK_INTERVAL / MICROSECOND);
	if (client->has_failed_to_resume && !vhost_backend_is_connected(&vhost->backend))
		return error_set(error, -ESTALE,
				 "no guest has come back to the failed session; give --fresh for a "
				 "new one");
	log_info("serving vhost-user-blk on %s", client->address);
	return 0;
}

static int save_session(struct client *client, struct error *error)
{
	return served_socket_save(vhost_of(client)->socket, client, error);
}

static int grow(struct client *client, uint64_t size, struct error *error)
{
	return save_session(client, error);
}

static void on_changed(struct client *client)
{
	vhost_backend_note_size(&vhost_of(client)->backend);
}

static void describe(struct client *client, json_object *report)
{
	struct vhost_front_end *vhost = vhost_of(client);
	const char *fault = vhost_backend_fault(&vhost->backend);

	report_put_text(report, "socket",
			client->is_published ? vhost->socket->real_path : vhost->socket->path);
	report_put_text(report, "vmm",
			vhost_backend_is_connected(&vhost->backend) ? "connected" : "none");
	if (fault != NULL && report_flag(report, "healthy")) {
		report_put_flag(report, "healthy", false);
		report_put_text(report, "reason", fault);
	}
}

/* A guest has caches, as a mounted device does, so it counts whoever asks for the stop. */
static int claim(struct client *client, enum stop_cause cause, struct error *error)
{
	return client->has_started ? vhost_backend_claim(&vhost_of(client)->backend, error)
				   : -EAGAIN;
}

static void stop(struct client *client, struct task *done)
{
	struct vhost_front_end *vhost = vhost_of(client);

	vhost->had_vmm = vhost_backend_is_connected(&vhost->backend);
	if (client->has_started)
		vhost_backend_close(&vhost->backend, done);
	else
		loop_defer(client->service.main_loop, done);
}

static void save(struct client *client, struct handover *handover)
{
	served_socket_hand_over(vhost_of(client)->socket, client, handover);
	if (!vhost_of(client)->had_vmm)
		text_append(handover->subject, sizeof(handover->subject), UNUSED_MARK);
}

/* A guest that a forced stop has cut off will reconnect, and must not get a fresh session. */
static void finish(struct client *client, bool has_ended)
{
	struct vhost_front_end *vhost = vhost_of(client);

	served_socket_close(vhost->socket, client, has_ended && !vhost->had_vmm);
}

const struct front_end vhost_front_end = {
	.prepare = prepare,
	.open = open_socket,
	.publish = publish,
	.grow = grow,
	.tune = save_session,
	.claim = claim,
	.start = start,
	.changed = on_changed,
	.describe = describe,
	.stop = stop,
	.suspend = stop,
	.save = save,
	.finish = finish,
	.variable = "socket",
	.reports_failed_resume = true,
};
