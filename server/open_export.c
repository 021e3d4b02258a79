#include "server/open_export.h"

#include <unistd.h>

#include "common/base/log.h"
#include "server/export/image_note.h"

uint64_t least_client_bytes(void)
{
	return queue_params_pinned_bytes(&wire_control_params) +
	       queue_params_pinned_bytes(&wire_io_queue_params_min) + WIRE_IO_BYTES_MAX;
}

static void give_up_pins(struct backend *backend, const char *why)
{
	backend->pinning = (struct backend_pinning){0};
	text_copy(backend->pinning.why_staged, sizeof(backend->pinning.why_staged), why);
}

/* What the kernel will never pin is better found now than under load. */
static int try_pin(const struct daemon *daemon, struct backend *backend, bool is_demanded,
		   struct error *error)
{
	struct backend_pinning *pinning = &backend->pinning;
	unsigned uses = LINK_USE_PEER_READS | (pinning->is_writable ? LINK_USE_PEER_WRITES : 0);
	uint32_t bytes = (uint32_t)min_u64(backend->size, 4096);
	bool uses_rdma = daemon_settings_use_rdma(&daemon->settings);
	void *page = NULL;

	if (!uses_rdma && pinning->mode == PIN_HOT_PARTS)
		give_up_pins(backend, WHY_STAGED_OVER_TCP);
	if (!uses_rdma || pinning->mode == PIN_NOTHING || bytes == 0 ||
	    (pinning->is_writable && !is_demanded))
		return 0;

	int err = backend->ops->map_part(backend, 0, bytes, true, &page, error);

	if (page != NULL) {
		err = rdma_transport.try_mr(page, bytes, uses, error);
		backend->ops->unmap_part(backend, page, bytes);
	}
	/* A missing device is the listener's to report, or to wait for. */
	if (err == 0 || err == -ENODEV)
		return 0;
	if (is_demanded) {
		text_append(error->text, sizeof(error->text), ", or use --data-path staged");
		return error_prefix(error, err, "--data-path one-sided");
	}
	if (err == -EFAULT || err == -EOPNOTSUPP)
		give_up_pins(backend, error->text);
	return 0;
}

static int open_backend(const struct daemon *daemon, const struct export_settings *settings,
			const struct image_note *note, struct backend **backend,
			struct error *error)
{
	struct backend_settings backend_settings = settings->backend;
	uint64_t pinnable =
		daemon_settings_use_rdma(&daemon->settings) ? host_pinnable_bytes() : UINT64_MAX;

	backend_settings.must_exist = note->exists;
	backend_settings.pinnable_bytes =
		pinnable == UINT64_MAX ? pinnable
				       : pinnable - min_u64(pinnable, least_client_bytes());

	int err = backend_open(&backend_settings, backend, error);

	if (err == -ENOENT && note->exists)
		*error = note->loss;
	return err;
}

/*
 * An --id that is spelled like an export's id is that id, so that an export can be moved. Other
 * text is hashed. So is any text under whose hash an earlier release has left a state file.
 */
static void take_literal_id(const struct state_store *state_store, const char *text,
			    struct backend *backend)
{
	struct id id;
	bool is_literal = id_parse(text, &id) && id_is_set(&id);

	if (is_literal && backend->is_volatile)
		log_warning("a source in memory cannot take over the id %s, so no client of that "
			    "export resumes on it; move the export to a disk",
			    text);
	if (!is_literal || backend->is_volatile || state_writer_knows(state_store, &backend->id)) {
		backend->source_id = (struct id){0};
		return;
	}
	backend->id = id;
}

int daemon_open_export(struct daemon *daemon, const struct export_settings *settings,
		       struct export **export, struct error *error)
{
	const struct state_store *state_store = daemon->server.env.world.state_store;
	const char *source = settings->backend.source;
	struct image_note note;
	struct backend *backend;
	int err = image_note_find(state_store, settings, &note, error);

	if (err < 0)
		return err;
	err = open_backend(daemon, settings, &note, &backend, error);
	if (err < 0)
		return err;

	bool was_created = backend->was_created;

	if (settings->backend.id != NULL)
		take_literal_id(state_store, settings->backend.id, backend);
	err = try_pin(daemon, backend, settings->backend.data_path == DATA_PATH_ONE_SIDED, error);
	if (err == 0 && note.is_wanted && !note.exists)
		err = image_note_write(state_store, source, error);
	if (err < 0)
		backend->ops->close(backend);
	else
		err = export_open(&daemon->server.env, settings, backend, export, error);
	/* Otherwise the next try would mistake this blank file for the one that its writers knew.
	 */
	if (err < 0 && was_created)
		unlink(source);
	if (err < 0 && was_created && note.is_wanted)
		image_note_remove(state_store, source);
	return err;
}
