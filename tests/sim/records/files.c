#include "tests/sim/records/files.h"

#include <stdlib.h>
#include <string.h>

#include "tests/sim/world/process.h"

#define FILE_BYTES ((uint64_t)FILE_BLOCKS * FILE_BLOCK_BYTES)

struct file {
	struct list node;
	char path[64]; /* empty for a draft, and once it is removed */
	char *text;    /* NULL for a source */
	struct id id;
	uint8_t cached[FILE_BLOCKS], durable[FILE_BLOCKS];
	unsigned open_count;
	bool has_writer;
};

struct open_source {
	struct backend backend;
	struct holding holding;
	struct file *file;
	char path[64];
};

static struct list files;

static struct file *find(const char *path)
{
	list_for_each(file, &files, struct file, node)
		if (strcmp(file->path, path) == 0)
			return file;
	return NULL;
}

static struct file *create(const char *path)
{
	struct file *file = world_allocate(sizeof(*file));

	text_copy(file->path, sizeof(file->path), path);
	file->id = id_random();
	list_append(&files, &file->node);
	return file;
}

void files_begin(void)
{
	list_init(&files);
}

void files_end(void)
{
	list_for_each(file, &files, struct file, node) {
		free(file->text);
		free(file);
	}
}

void files_lose_power(void)
{
	list_for_each(file, &files, struct file, node)
		memcpy(file->cached, file->durable, sizeof(file->cached));
}

/* Config files. */

void files_put_text(const char *path, const char *text)
{
	struct file *file = find(path) ?: create(path);

	free(file->text);
	file->text = text != NULL ? strdup(text) : NULL;
}

int files_read_config(struct config *config, struct error *error)
{
	list_for_each(file, &files, struct file, node)
		if (file->text != NULL && config_files_parse(&config->files, file->path, file->text,
							     strlen(file->text), error) < 0)
			return -EINVAL;
	return 0;
}

int files_write_drop_in(const char *path, const char *text, struct error *error)
{
	int err = shortage_strikes("write a drop-in", error);

	if (err == 0)
		files_put_text(path, text);
	return err;
}

/* Sources. */

static struct open_source *source_of(struct backend *backend)
{
	return container_of(backend, struct open_source, backend);
}

void files_write_block(struct backend *backend, unsigned block, uint8_t value)
{
	struct file *file = source_of(backend)->file;

	file->cached[block] = file->durable[block] = value;
}

uint8_t files_read_block(struct backend *backend, unsigned block)
{
	return source_of(backend)->file->cached[block];
}

static int perform(struct backend *backend, struct disk_op *op)
{
	uint8_t *blocks = source_of(backend)->file->cached + op->offset / FILE_BLOCK_BYTES;
	struct error error;

	require(op->offset % FILE_BLOCK_BYTES == 0 &&
			range_fits(op->offset, op->length, FILE_BYTES),
		"I/O is not of the source's blocks");
	if (op->command == DISK_EXTENTS) {
		*(struct disk_extent *)op->data =
			(struct disk_extent){(uint32_t)min_u64(op->length, FILE_BLOCK_BYTES),
					     blocks[0] == 0 ? DISK_EXTENT_ZERO : 0};
		return 0;
	}
	if (op->command != DISK_READ && shortage_strikes("write", &error) < 0)
		return -ENOSPC;
	for (size_t i = 0; i < op->length / FILE_BLOCK_BYTES; i++) {
		if (op->command == DISK_READ)
			memset((uint8_t *)op->data + i * FILE_BLOCK_BYTES, blocks[i],
			       FILE_BLOCK_BYTES);
		else
			blocks[i] =
				op->data != NULL ? ((uint8_t *)op->data)[i * FILE_BLOCK_BYTES] : 0;
	}
	return 0;
}

static int sync_source(struct backend *backend)
{
	struct file *file = source_of(backend)->file;

	memcpy(file->durable, file->cached, sizeof(file->durable));
	return 0;
}

static void check_size(struct backend *backend)
{
}

static int publish(struct backend *backend, struct error *error)
{
	struct open_source *source = source_of(backend);

	text_copy(source->file->path, sizeof(source->file->path), source->path);
	backend->was_created |= backend->is_draft;
	backend->is_draft = false;
	return 0;
}

static void reclaim(struct holding *holding, enum ending ending)
{
	struct open_source *source = container_of(holding, struct open_source, holding);

	source->file->has_writer &= --source->file->open_count > 0;
	list_remove(&holding->node);
	free(source);
}

static void close_source(struct backend *backend)
{
	reclaim(&source_of(backend)->holding, ENDING_EXIT);
}

int files_open_backend(const struct backend_settings *settings, struct backend **backend,
		       struct error *error)
{
	static const struct backend_ops ops = {.sync = sync_source,
					       .check_size = check_size,
					       .perform = perform,
					       .publish = publish,
					       .close = close_source};
	struct file *file = find(settings->source);
	bool is_new = file == NULL;
	int err = shortage_strikes("open a source", error);

	if (err < 0)
		return err;
	if (is_new && (settings->size == 0 || settings->must_exist))
		return error_set(error, -ENOENT, "%s does not exist", settings->source);
	if (is_new)
		file = create(settings->is_draft ? "" : settings->source);
	if (file->has_writer || (file->open_count > 0 && !settings->is_read_only))
		return error_set(error, -EBUSY, "%s is locked", settings->source);
	file->open_count++;
	file->has_writer = !settings->is_read_only;

	struct open_source *source = world_allocate(sizeof(*source));

	*backend = &source->backend;
	source->backend.ops = &ops;
	source->backend.id = settings->id != NULL ? backend_hash_id(settings->id) : file->id;
	source->backend.source_id = file->id;
	source->backend.size = FILE_BYTES;
	source->backend.is_read_only = settings->is_read_only;
	source->backend.is_draft = is_new && settings->is_draft;
	source->backend.was_created = is_new && !settings->is_draft;
	source->file = file;
	text_copy(source->path, sizeof(source->path), settings->source);
	process_hold(&source->holding, "an open source", reclaim);
	return 0;
}

int files_remove_source(const char *path)
{
	require(find(path) != NULL, "%s is removed, and does not exist", path);
	find(path)->path[0] = '\0';
	return 0;
}

bool files_has_source(const char *path)
{
	return find(path) != NULL;
}
