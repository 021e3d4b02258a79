#include "server/export/history.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/pages.h"
#include "common/json/json.h"
#include "common/json/report.h"

/* Copies, compares and samples the bytes of backends. Every call blocks. */

#define PIECE_BYTES MIB
#define EXTENT_BYTES_MAX GIB
#define SAMPLE_BYTES_MAX (256 * KIB)
#define PAGE_BYTES (4 * KIB)

/* Room for two pieces, aligned for O_DIRECT; or NULL. */
static uint8_t *map_pieces(void)
{
	return pages_map(2 * PIECE_BYTES);
}

static void unmap_pieces(uint8_t **pieces)
{
	pages_unmap(*pieces, 2 * PIECE_BYTES);
}

#define SCOPED_PIECES __attribute__((cleanup(unmap_pieces))) uint8_t *

static uint64_t size_of(struct backend *backend)
{
	return atomic_load(&backend->size);
}

static int perform(struct backend *backend, enum disk_command command, uint64_t offset,
		   uint64_t length, void *data)
{
	struct disk_op op = {command, .offset = offset, .length = (uint32_t)length, .data = data};

	if (data == NULL && disk_op_has_payload(&op))
		return -ENOMEM;
	return backend->ops->perform(backend, &op);
}

static struct disk_extent extent_at(struct backend *backend, uint64_t offset, uint64_t limit)
{
	struct disk_extent extent;
	struct disk_op op = {DISK_EXTENTS, .offset = offset, .length = (uint32_t)limit,
			     .extent_count = 1, .data = &extent};

	return backend->ops->perform(backend, &op) == 0 ? extent
							: (struct disk_extent){op.length, 0};
}

uint64_t contents_hole_bytes(struct backend *backend, uint64_t offset)
{
	uint64_t left = size_of(backend) - min_u64(size_of(backend), offset);

	/* To find the end of data costs more than to find that of a hole, so ask narrowly first. */
	if (left == 0 || !(extent_at(backend, offset, 1).flags & DISK_EXTENT_ZERO))
		return 0;

	struct disk_extent extent = extent_at(backend, offset, min_u64(left, EXTENT_BYTES_MAX));

	return extent.flags & DISK_EXTENT_ZERO ? extent.length : 0;
}

static uint64_t next_data(struct backend *backend, uint64_t offset, uint64_t end)
{
	for (uint64_t hole; offset < end && (hole = contents_hole_bytes(backend, offset)) > 0;)
		offset += hole;
	return min_u64(offset, end);
}

static bool is_zeroes(const uint8_t *data, size_t length)
{
	return data[0] == 0 && memcmp(data, data + 1, length - 1) == 0;
}

/* Samples. */

static bool hash_range(struct backend *backend, struct byte_range range, uint8_t *piece,
		       struct id *hash)
{
	if (range.length > SAMPLE_BYTES_MAX ||
	    !range_fits(range.offset, range.length, size_of(backend)) ||
	    perform(backend, DISK_READ, range.offset, range.length, piece) < 0)
		return false;
	*hash = id_of_bytes(piece, range.length);
	return true;
}

static void add_sample(struct samples *samples, uint64_t offset, uint64_t length, uint64_t end)
{
	if (offset < end && length > 0)
		samples->items[samples->count++].range =
			(struct byte_range){offset, min_u64(length, end - offset)};
}

void contents_sample(struct backend *backend, const struct byte_range *recent,
		     struct samples *samples)
{
	SCOPED_PIECES piece = map_pieces();
	uint64_t size = size_of(backend), parts = SPREAD_SAMPLES - 1;
	uint64_t stride = round_up(size / parts + 1, PAGE_BYTES);

	samples->count = 0;
	for (unsigned i = 0; i < RECENT_WRITES; i++)
		add_sample(samples, recent[i].offset, min_u64(recent[i].length, SAMPLE_BYTES_MAX),
			   size);
	for (uint64_t start = 0; start < size; start += stride) {
		uint64_t end = min_u64(start + stride, size);

		add_sample(samples, next_data(backend, start, end), PAGE_BYTES, end);
	}
	add_sample(samples, size - min_u64(size, PAGE_BYTES), PAGE_BYTES, size);
	for (unsigned i = 0; i < samples->count; i++)
		if (!hash_range(backend, samples->items[i].range, piece, &samples->items[i].hash))
			samples->count = 0;
}

bool contents_match(struct backend *backend, const struct samples *samples)
{
	SCOPED_PIECES piece = map_pieces();
	struct id hash;

	for (unsigned i = 0; i < samples->count; i++)
		if (!hash_range(backend, samples->items[i].range, piece, &hash) ||
		    !id_equal(&hash, &samples->items[i].hash))
			return false;
	return true;
}

/* Whole backends. */

/* `copy` may be longer. */
static bool contents_equal(struct backend *original, struct backend *copy)
{
	SCOPED_PIECES pieces = map_pieces();
	uint64_t size = size_of(original);

	if (size_of(copy) < size || pieces == NULL)
		return false;
	for (uint64_t offset = 0, length; offset < size; offset += length) {
		length = min_u64(contents_hole_bytes(original, offset),
				 contents_hole_bytes(copy, offset));
		if (length > 0)
			continue;
		length = min_u64(size - offset, PIECE_BYTES);
		if (perform(original, DISK_READ, offset, length, pieces) < 0 ||
		    perform(copy, DISK_READ, offset, length, pieces + PIECE_BYTES) < 0 ||
		    memcmp(pieces, pieces + PIECE_BYTES, length) != 0)
			return false;
	}
	return true;
}

bool contents_are_blank(struct backend *backend)
{
	SCOPED_PIECES piece = map_pieces();
	uint64_t size = size_of(backend), last_piece = size - min_u64(size, PIECE_BYTES);

	for (uint64_t offset = 0; (offset = next_data(backend, offset, size)) < size;) {
		uint64_t length = min_u64(size - offset, PIECE_BYTES);

		if (perform(backend, DISK_READ, offset, length, piece) < 0 ||
		    !is_zeroes(piece, length))
			return false;
		offset = max_u64(offset + length, backend->is_device ? last_piece : 0);
	}
	return true;
}

bool contents_erase(struct backend *backend)
{
	uint64_t size = size_of(backend);

	for (uint64_t offset = 0; offset < size; offset += EXTENT_BYTES_MAX)
		if (perform(backend, DISK_ZERO, offset, min_u64(size - offset, EXTENT_BYTES_MAX),
			    NULL) < 0)
			return false;
	return true;
}

/* Copying. */

static int put(struct copy *copy, uint64_t offset, uint64_t length, uint8_t *data,
	       struct error *error)
{
	if (data == NULL && copy->is_blank)
		return 0;

	int err = perform(copy->to, data != NULL ? DISK_WRITE : DISK_ZERO, offset, length, data);

	if (err < 0)
		return error_set(error, err,
				 "the new source cannot be written: %s; check its disk and its "
				 "free space",
				 strerror(-err));
	return 0;
}

/* In runs of pages that are all data or all zeroes. */
static int put_sparsely(struct copy *copy, uint64_t offset, uint64_t length, uint8_t *data,
			struct error *error)
{
	int err = 0;

	for (uint64_t start = 0, end; start < length && err == 0; start = end) {
		bool is_hole = is_zeroes(data + start, min_u64(length - start, PAGE_BYTES));

		end = start;
		do
			end = min_u64(end + PAGE_BYTES, length);
		while (end < length &&
		       is_zeroes(data + end, min_u64(length - end, PAGE_BYTES)) == is_hole);
		err = put(copy, offset + start, end - start, is_hole ? NULL : data + start, error);
	}
	return err;
}

static int copy_piece(struct copy *copy, uint64_t offset, uint64_t length, uint8_t *piece,
		      struct error *error)
{
	int err = perform(copy->from, DISK_READ, offset, length, piece);

	if (err < 0)
		return error_set(error, err, "the old source cannot be read: %s; check its disk",
				 strerror(-err));
	copy->done_bytes += max_u64(length, CHANGE_BYTES_MIN);
	return put_sparsely(copy, offset, length, piece, error);
}

int contents_copy(struct copy *copy, struct byte_range range, struct error *error)
{
	SCOPED_PIECES piece = map_pieces();
	uint64_t size = size_of(copy->from), end = range.offset + range.length;
	int err = 0;

	for (uint64_t offset = range.offset, length; offset < end && err == 0; offset += length) {
		uint64_t hole =
			offset < size ? contents_hole_bytes(copy->from, offset) : EXTENT_BYTES_MAX;

		length = min_u64(end - offset,
				 hole > 0 ? hole : min_u64(size - offset, PIECE_BYTES));
		if (hole == 0) {
			err = copy_piece(copy, offset, length, piece, error);
		} else {
			err = put(copy, offset, length, NULL, error);
			copy->done_bytes += copy->is_blank ? 0 : length;
		}
	}
	return err;
}

/* Small facts in the state directory, each in a file named by its kind and key. */

static int open_note(const struct state_store *store, const char *kind, const char *key,
		     unsigned flags, struct state_file **file, struct error *error)
{
	struct id hash = id_of_text(key);
	char name[64];

	text_format(name, sizeof(name), "%s-%s", kind, id_text(&hash).text);
	return store->open(store, name, flags, file, error);
}

int note_read(const struct state_store *store, const char *kind, const char *key, struct note *note,
	      struct error *error)
{
	struct state_file *file;
	int err = open_note(store, kind, key, 0, &file, error);

	*note = (struct note){0};
	if (err < 0)
		return err == -ENOENT ? 0 : err;

	json_object *fields = json_tokener_parse(file->text);

	note->exists = file->text[0] != '\0';
	state_json_get_id(fields, "id", &note->id);
	text_copy(note->place, sizeof(note->place), file->place);
	json_object_put(fields);
	file->close(file, false);
	return 0;
}

int note_write(const struct state_store *store, const char *kind, const char *key,
	       const struct id *id, struct error *error)
{
	struct state_file *file;
	int err = open_note(store, kind, key, STATE_FILE_CREATE, &file, error);

	if (err < 0)
		return err;

	json_object *fields = state_json_create();

	state_json_put_text(fields, "about", key);
	if (id != NULL)
		state_json_put_id(fields, "id", id);
	err = state_json_save(file, fields, error);
	file->close(file, err < 0 && file->text[0] == '\0');
	return err;
}

void note_remove(const struct state_store *store, const char *kind, const char *key)
{
	struct state_file *file;
	struct error ignored;

	if (open_note(store, kind, key, 0, &file, &ignored) == 0)
		file->close(file, true);
}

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
	/* A dummy id avoids the warning about a source that has no identity of its own. */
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
