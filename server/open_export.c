#include "server/open_export.h"

#include <unistd.h>

#include "common/base/log.h"
#include "common/base/pages.h"
#include "server/export/image_note.h"

uint64_t least_client_bytes(void)
{
	return queue_params_pinned_bytes(&wire_control_params) +
	       queue_params_pinned_bytes(&wire_io_queue_params_min) + WIRE_IO_BYTES_MAX;
}

/* Drivers check a region's size before they pin it, so an unbacked range tests the size for free.
 */
static int try_mr_size(uint64_t size, unsigned uses, struct error *error)
{
	void *nothing = pages_reserve_at_random(size, HUGE_PAGE_BYTES);
	int err = nothing != NULL ? rdma_transport.try_mr(nothing, size, uses, error) : 0;

	pages_unmap(nothing, size);
	return err == -E2BIG ? err : 0;
}

/* An explicit one-sided path that the kernel refuses is better found now than by a client. */
static int try_window(const struct daemon *daemon, const struct backend *backend,
		      struct error *error)
{
	unsigned uses =
		LINK_USE_PEER_READS | (backend->window.is_writable ? LINK_USE_PEER_WRITES : 0);
	uint64_t bytes = min_u64(backend->size, 4096);

	if (!daemon_settings_use_rdma(&daemon->settings) || backend->window.base == NULL ||
	    bytes == 0)
		return 0;

	int err = rdma_transport.try_mr(backend->window.base, bytes, uses, error);

	if (err == 0)
		err = try_mr_size(backend->size, uses, error);
	/* A missing device is the listener's to report, or to wait for. */
	if (err == 0 || err == -ENODEV)
		return 0;
	text_append(error->text, sizeof(error->text), ", or use --data-path staged");
	return error_prefix(error, err, "--data-path one-sided");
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
	if (settings->backend.data_path == DATA_PATH_ONE_SIDED)
		err = try_window(daemon, backend, error);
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
