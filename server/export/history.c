#include "server/export/history.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/log.h"
#include "common/report.h"

/* In the state file. */

void history_put(json_object *fields, const struct source_history *history)
{
	json_object *sources = report_add_list(fields, "sources");
	json_object *samples = report_add_list(fields, "samples");

	for (unsigned i = 0; i < history->count; i++)
		state_json_put_id(report_add_item(sources), "id", &history->ids[i]);
	for (unsigned i = 0; i < history->samples.count; i++) {
		const struct sample *sample = &history->samples.items[i];
		json_object *item = report_add_item(samples);

		state_json_put_number(item, "offset", sample->range.offset);
		state_json_put_number(item, "length", sample->range.length);
		if (history->are_samples_current)
			state_json_put_id(item, "hash", &sample->hash);
	}
	state_json_put_text(fields, "source", history->path);
	state_json_put_number(fields, "source_size", history->size);
}

bool history_get(json_object *fields, struct source_history *history)
{
	report_for_each(source, fields, "sources")
		if (history->count == HISTORY_SOURCES_MAX ||
		    !state_json_get_id(source.part, "id", &history->ids[history->count++]))
			return false;
	report_for_each(item, fields, "samples") {
		if (history->samples.count == SAMPLES_MAX)
			return false;

		struct sample *sample = &history->samples.items[history->samples.count++];

		sample->range.offset = report_number(item.part, "offset");
		sample->range.length = report_number(item.part, "length");
		history->are_samples_current = state_json_get_id(item.part, "hash", &sample->hash);
	}
	state_json_get_text(fields, "source", history->path, sizeof(history->path));
	history->size =
		max_u64(report_number(fields, "source_size"), report_number(fields, "size"));
	return true;
}

/* Sources. */

static unsigned position_of(const struct source_history *history, const struct id *source_id)
{
	unsigned index = 0;

	while (index < history->count && !id_equal(&history->ids[index], source_id))
		index++;
	return index;
}

bool history_has_left(const struct source_history *history, const struct id *source_id)
{
	return position_of(history, source_id) + 1 < history->count;
}

bool history_is_at(const struct source_history *history, const struct id *source_id)
{
	return position_of(history, source_id) + 1 == history->count;
}

bool history_is_new_source(const struct source_history *history, const struct backend *backend)
{
	return id_is_set(&backend->source_id) && history->count > 0 &&
	       !history_is_at(history, &backend->source_id);
}

void history_note_source(struct source_history *history, const struct backend *backend,
			 const char *path)
{
	unsigned index = position_of(history, &backend->source_id);

	text_copy(history->path, sizeof(history->path), path);
	history->size = atomic_load(&backend->size);
	if (!id_is_set(&backend->source_id))
		return;
	/* The first is never forgotten, since it opens as this export even without --id. */
	if (index == HISTORY_SOURCES_MAX)
		index = 1;
	if (index < history->count)
		memmove(history->ids + index, history->ids + index + 1,
			(--history->count - index) * sizeof(history->ids[0]));
	history->ids[history->count++] = backend->source_id;
}

/* Copies. */

struct backend *history_open_source(const struct server_world *world, const char *path)
{
	/* The id is of no use, but spares a warning about a source with none of its own. */
	const struct backend_settings settings = {
		.source = path,
		.id = path,
		.is_read_only = true,
		.data_path = DATA_PATH_STAGED,
		.cache = BACKEND_CACHE_DEFAULT,
	};
	struct backend *backend;
	struct error ignored;

	if (path[0] == '\0' || source_is_memory(path) ||
	    world->open_backend(&settings, &backend, &ignored) < 0)
		return NULL;
	return backend;
}

/* NULL if the latest source is no longer where it was, or is on another host. */
static struct backend *open_latest(const struct source_history *history,
				   const struct server_world *world)
{
	struct backend *backend = history_open_source(world, history->path);

	if (backend == NULL || !history_is_new_source(history, backend))
		return backend;
	backend->ops->close(backend);
	return NULL;
}

static bool matches_samples(const struct source_history *history, struct backend *backend)
{
	return !history->are_samples_current || contents_match(backend, &history->samples);
}

/* Samples can miss a difference, so the original decides if it is still there and unchanged. */
static bool is_true_copy(const struct source_history *history, const struct server_world *world,
			 struct backend *copy, const char *path)
{
	struct backend *original = open_latest(history, world);
	bool is_true = matches_samples(history, copy);

	if (original == NULL)
		return is_true;
	if (matches_samples(history, original) == is_true) {
		log_info("comparing %s with %s", path, history->path);
		is_true = contents_equal(original, copy);
	}
	original->ops->close(original);
	return is_true;
}

int history_check_copy(const struct source_history *history, const struct server_world *world,
		       struct backend *backend, const char *path, struct error *error)
{
	uint64_t size = atomic_load(&backend->size);

	if (size < history->size)
		return error_set(error, -ESTALE,
				 "%.250s is a short copy, with %" PRIu64 " of the export's %" PRIu64
				 " bytes; copy it again",
				 path, size, history->size);
	if (!is_true_copy(history, world, backend, path))
		return error_set(error, -ESTALE,
				 "%.200s is a stale or incomplete copy, which differs from %.200s; "
				 "copy it again once the export is removed",
				 path, history->path);
	return 0;
}
