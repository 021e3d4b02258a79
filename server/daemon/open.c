#include "server/daemon/open.h"

#include <stdlib.h>

#include "common/base/file.h"
#include "common/base/log.h"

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
static int try_pin(struct backend *backend, bool is_demanded, struct error *error)
{
	struct backend_pinning *pinning = &backend->pinning;
	unsigned uses = LINK_USE_PEER_READS | (pinning->is_writable ? LINK_USE_PEER_WRITES : 0);
	uint32_t bytes = (uint32_t)min_u64(backend->size, 4096);
	void *page = NULL;

	if (pinning->mode == PIN_NOTHING || bytes == 0 || (pinning->is_writable && !is_demanded))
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

/* A source in memory has another source_id once it has lost its contents. */
static bool has_moved_here(const struct state_store *store, const struct id *id,
			   const struct backend *backend)
{
	struct source_history *history = allocate(sizeof(*history));
	struct error error;
	bool is_here = state_writer_peek(store, id, history, NULL, &error) == 0 &&
		       history_is_at(history, &backend->source_id);

	free(history);
	return is_here;
}

static bool has_state_file(const struct state_store *store, const struct id *id)
{
	struct error ignored;
	int err = state_writer_peek(store, id, NULL, NULL, &ignored);

	return err == 0 || err == -EBUSY;
}

/*
 * An --id that is spelled like an export's id is that id, so that an export can be moved. Other
 * text is hashed. So is any text under whose hash an earlier release has left a state file.
 */
static int take_literal_id(const struct state_store *store, const char *text,
			   struct backend *backend, struct error *error)
{
	struct id id = export_id_of_text(text), hash = backend_hash_id(text);
	bool is_literal = !id_equal(&id, &hash);

	if (is_literal && backend->is_volatile && has_moved_here(store, &id, backend)) {
		backend->id = id;
		return 0;
	}
	if (is_literal && backend->is_volatile && has_state_file(store, &id))
		return error_set(error, -EINVAL,
				 "a source in memory cannot take over the id %s, so that export's "
				 "clients would fail; put the copy on a disk, or leave out --id",
				 text);
	/*
	 * A device known only by its path may get another path at boot. With a text id, that is no
	 * move.
	 */
	if (backend->is_volatile ||
	    (!is_literal && backend->is_device && backend->is_known_by_path))
		backend->source_id = (struct id){0};
	if (is_literal && !backend->is_volatile && !has_state_file(store, &hash))
		backend->id = id;
	return 0;
}

int open_backend(const struct opening *opening, struct backend_settings settings,
		 struct backend **backend, struct error *error)
{
	const struct server_world *world = &opening->env->world;
	uint64_t pinnable = opening->uses_rdma ? host_pinnable_bytes() : UINT64_MAX;

	if (pinnable != UINT64_MAX)
		settings.pinnable_bytes = pinnable - min_u64(pinnable, least_client_bytes());

	int err = world->open_backend(&settings, backend, error);

	if (err < 0)
		return err;
	if (settings.id != NULL && !opening->is_move)
		err = take_literal_id(world->state_store, settings.id, *backend, error);
	if (err == 0 && opening->uses_rdma)
		err = try_pin(*backend, settings.data_path == DATA_PATH_ONE_SIDED, error);
	else if ((*backend)->pinning.mode == PIN_HOT_PARTS)
		give_up_pins(*backend, WHY_STAGED_OVER_TCP);
	if (err < 0 && (*backend)->was_created)
		world->remove_source(settings.source);
	if (err < 0)
		(*backend)->ops->close(*backend);
	return err;
}

/* Images. One that has existed and is gone may only be unmounted, so `size` makes no blank one. */

static bool may_create(const struct export_settings *settings)
{
	return settings->size > 0 && !settings->is_read_only && !source_is_memory(settings->source);
}

static int find_image_note(const struct state_store *store, const struct export_settings *settings,
			   bool *exists, struct error *error)
{
	struct note note = {0};
	int err = may_create(settings) ? note_read(store, "image", settings->source, &note, error)
				       : 0;

	*exists = note.exists;
	if (note.exists)
		error_set(
			error, -ENOENT,
			"%.250s has existed and is gone, so no blank image takes its place; mount "
			"or restore it, or, to start afresh with a blank one, remove %.250s",
			settings->source, note.place);
	return err;
}

int open_check_image_is_new(const struct state_store *store, const struct export_settings *settings,
			    struct error *error)
{
	bool has_existed;
	int err = find_image_note(store, settings, &has_existed, error);

	return has_existed ? -ENOENT : err;
}

/* Moves. */

struct move_key {
	char text[EXPORT_NAME_BYTES + 2 * PATH_MAX];
};

/* A relative path means another file in another directory. */
static struct move_key move_key(const struct export_settings *settings)
{
	struct move_key key;
	struct file_path path;
	struct error error;
	bool is_path = !source_is_memory(settings->source) &&
		       file_absolute_path(settings->source, &path, &error) == 0;

	text_format(key.text, sizeof(key.text), "%s=%s", settings->name,
		    is_path ? path.text : settings->source);
	return key;
}

int open_note_move(const struct state_store *store, const struct export_settings *settings,
		   const struct id *id, struct error *error)
{
	return note_write(store, "moved", move_key(settings).text, id, error);
}

void open_forget_move(const struct state_store *store, const struct export_settings *settings)
{
	note_remove(store, "moved", move_key(settings).text);
}

/* False only if the path leads to a source that the export has not left. */
static bool has_moved_on(const struct opening *opening, const struct source_history *history)
{
	const char *source = opening->settings.source;
	struct backend *backend;

	if (history->path[0] == '\0' || source_is_memory(source))
		return history->path[0] != '\0';
	backend = history_open_source(&opening->env->world, source);
	if (backend == NULL)
		return strcmp(history->path, source) != 0;

	bool has_left = history_has_left(history, &backend->source_id);

	backend->ops->close(backend);
	return has_left;
}

static int follow_move(struct opening *opening, struct note *note, struct error *error)
{
	const struct state_store *store = opening->env->world.state_store;
	struct export_settings *settings = &opening->settings;

	/* A server whose exports need no state may have no state directory that it can read. */
	if (note_read(store, "moved", move_key(settings).text, note, error) < 0 || !note->exists)
		return 0;

	struct source_history *history = allocate(sizeof(*history));
	int err = state_writer_peek(store, &note->id, history, NULL, error);

	opening->has_followed_move = err == 0 && has_moved_on(opening, history);
	if (opening->has_followed_move) {
		struct id id = export_id_of_text(settings->id);

		text_copy(settings->source, sizeof(settings->source), history->path);
		if (!id_equal(&id, &note->id))
			text_copy(settings->id, sizeof(settings->id), id_text(&note->id).text);
		settings->size = 0;
	}
	free(history);
	return err == -ENOENT ? 0 : err;
}

/* With the id of the export that was being moved, its state file decides. */
static int check_finished(const struct opening *opening, const struct backend *backend,
			  struct error *error)
{
	const struct state_store *store = opening->env->world.state_store;
	struct id_text key = id_text(&backend->source_id);
	struct note note;

	if (note_read(store, "unfinished", key.text, &note, error) < 0 || !note.exists)
		return 0;
	if (backend->was_created)
		note_remove(store, "unfinished", key.text);
	if (backend->was_created || id_equal(&note.id, &backend->id))
		return 0;
	return error_set(
		error, -ESTALE,
		"%.250s holds the copy of a move that did not end; repeat that move, or, to "
		"use it all the same, remove %.250s",
		opening->settings.source, note.place);
}

/* All of it. */

void open_undo(const struct opening *opening)
{
	const struct server_world *world = &opening->env->world;

	if (opening->has_noted_image)
		note_remove(world->state_store, "image", opening->settings.source);
	if (opening->has_created)
		world->remove_source(opening->settings.source);
}

static int open_source(struct opening *opening, struct backend **backend, struct error *error)
{
	const struct state_store *store = opening->env->world.state_store;
	struct backend_settings settings = export_backend_settings(&opening->settings);
	bool wants_note = opening->creates_once && may_create(&opening->settings);
	struct error loss;
	int err = wants_note
			  ? find_image_note(store, &opening->settings, &settings.must_exist, &loss)
			  : 0;

	if (err < 0)
		return error_set(error, err, "%s", loss.text);
	err = open_backend(opening, settings, backend, error);
	if (err == -ENOENT && settings.must_exist)
		*error = loss;
	if (err < 0)
		return err;
	opening->has_created = (*backend)->was_created;
	opening->has_noted_image = wants_note && !settings.must_exist;
	err = check_finished(opening, *backend, error);
	if (err == 0 && opening->has_noted_image)
		err = note_write(store, "image", settings.source, NULL, error);
	if (err < 0)
		(*backend)->ops->close(*backend);
	return err;
}

int open_export(struct opening *opening, struct error *error)
{
	struct backend *backend = NULL;
	struct note move;
	int err = opening->is_remembered ? follow_move(opening, &move, error) : 0;

	if (err == 0)
		err = open_source(opening, &backend, error);
	if (err == 0)
		err = export_open(opening->env, &opening->settings, backend, &opening->export,
				  error);
	if (err == -ENOENT && opening->has_followed_move)
		error_set(error, err,
			  "it has moved to %.250s, which is gone; mount or restore that, or, to "
			  "forget the move, remove %.250s",
			  opening->settings.source, move.place);
	if (err < 0)
		open_undo(opening);
	else if (opening->has_followed_move)
		note_remove(opening->env->world.state_store, "unfinished",
			    id_text(&backend->source_id).text);
	return err;
}
