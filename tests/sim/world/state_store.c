#include "tests/sim/world/state_store.h"

#include <stdlib.h>
#include <string.h>

struct file {
	struct record record;
	struct holding holding;
	struct list node;
	const struct sim_keeper *keeper;
	char name[128];
	char *text;
	char *opened_text; /* NULL while closed */
};

static int save_file(struct record *record, const char *text, struct error *error)
{
	struct file *file = container_of(record, struct file, record);
	int err = world_now() < file->keeper->full_until
			  ? error_set(error, -ENOSPC, "the state directory is full")
			  : shortage_strikes("save", error);

	/* A save may fail at its last step, the folder's sync. */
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

static void close_file(struct record *record, bool should_remove)
{
	struct file *file = container_of(record, struct file, record);

	unlock_file(&file->holding, ENDING_EXIT);
	if (should_remove)
		delete_file(file);
}

static struct file *find_file(const struct sim_keeper *keeper, const char *name)
{
	list_for_each(file, &keeper->files, struct file, node)
		if (strcmp(file->name, name) == 0)
			return file;
	return NULL;
}

static struct file *add_file(struct sim_keeper *keeper, const char *name, const char *text)
{
	struct file *file = world_allocate(sizeof(*file));

	file->keeper = keeper;
	text_copy(file->name, sizeof(file->name), name);
	file->text = strdup(text);
	list_append(&keeper->files, &file->node);
	return file;
}

static int open_file(const struct keeper *base, const char *name, unsigned flags,
		     struct record **record, struct error *error)
{
	struct sim_keeper *keeper = container_of(base, struct sim_keeper, keeper);
	struct file *file = find_file(keeper, name);

	if (file == NULL && !(flags & RECORD_CREATE))
		return error_set(error, -ENOENT, "there is no record %s", name);
	if (file != NULL && file->opened_text != NULL)
		return error_set(error, -EBUSY, "the record %s is held", name);
	if (file == NULL)
		file = add_file(keeper, name, "");
	file->opened_text = strdup(file->text);
	file->record = (struct record){save_file, close_file, file->name, file->opened_text, NULL};
	process_hold(&file->holding, "an open record", unlock_file);
	*record = &file->record;
	return 0;
}

void keeper_init(struct sim_keeper *keeper)
{
	keeper->keeper.open = open_file;
	list_init(&keeper->files);
}

void keeper_wipe(struct sim_keeper *keeper)
{
	list_for_each(file, &keeper->files, struct file, node) {
		assert(file->opened_text == NULL);
		delete_file(file);
	}
}

void keeper_copy(struct sim_keeper *to, const struct sim_keeper *from)
{
	list_for_each(file, &from->files, struct file, node)
		add_file(to, file->name, file->text);
}
