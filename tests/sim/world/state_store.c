#include "tests/sim/world/state_store.h"

#include <stdlib.h>
#include <string.h>

struct file {
	struct state_file base;
	struct holding holding;
	struct list node;
	const struct sim_state_store *state_store;
	char name[128];
	char *text;
	char *opened_text; /* NULL while closed */
};

static int save_file(struct state_file *base, const char *text, struct error *error)
{
	struct file *file = container_of(base, struct file, base);
	int err = world_now() < file->state_store->full_until
			  ? error_set(error, -ENOSPC, "the state directory is full")
			  : shortage_strikes("save", error);

	/* A save may fail at its last step, the directory's sync. */
	if (err == 0 || chance_one_in(4)) {
		free(file->text);
		file->text = strdup(text);
	}
	return err;
}

static void delete_file(struct file *file)
{
	list_remove(&file->node);
	free(file->text);
	free(file);
}

static void unlock_file(struct holding *holding, enum ending ending)
{
	struct file *file = container_of(holding, struct file, holding);

	list_remove(&holding->node);
	free(file->opened_text);
	file->opened_text = NULL;
}

static void close_file(struct state_file *base, bool should_remove)
{
	struct file *file = container_of(base, struct file, base);

	unlock_file(&file->holding, ENDING_EXIT);
	if (should_remove)
		delete_file(file);
}

static struct file *find_file(const struct sim_state_store *state_store, const char *name)
{
	list_for_each(file, &state_store->files, struct file, node)
		if (strcmp(file->name, name) == 0)
			return file;
	return NULL;
}

static struct file *add_file(struct sim_state_store *state_store, const char *name,
			     const char *text)
{
	struct file *file = world_allocate(sizeof(*file));

	file->state_store = state_store;
	text_copy(file->name, sizeof(file->name), name);
	file->text = strdup(text);
	list_append(&state_store->files, &file->node);
	return file;
}

static int open_file(const struct state_store *base, const char *name, unsigned flags,
		     struct state_file **opened, struct error *error)
{
	struct sim_state_store *state_store =
		container_of(base, struct sim_state_store, state_store);
	struct file *file = find_file(state_store, name);

	if (file == NULL && !(flags & STATE_FILE_CREATE))
		return error_set(error, -ENOENT, "there is no record %s", name);
	if (file != NULL && file->opened_text != NULL)
		return error_set(error, -EBUSY, "the record %s is held", name);
	if (file == NULL)
		file = add_file(state_store, name, "");
	file->opened_text = strdup(file->text);
	file->base =
		(struct state_file){save_file, close_file, file->name, file->opened_text, NULL};
	process_hold(&file->holding, "an open record", unlock_file);
	*opened = &file->base;
	return 0;
}

void state_store_init(struct sim_state_store *state_store)
{
	state_store->state_store.open = open_file;
	list_init(&state_store->files);
}

void state_store_wipe(struct sim_state_store *state_store)
{
	list_for_each(file, &state_store->files, struct file, node) {
		assert(file->opened_text == NULL);
		delete_file(file);
	}
}

void state_store_copy(struct sim_state_store *to, const struct sim_state_store *from)
{
	list_for_each(file, &from->files, struct file, node)
		add_file(to, file->name, file->text);
}
