#include "server/export/export_table.h"

void export_table_init(struct export_table *table)
{
	*table = (struct export_table){0};
	list_init(&table->exports);
	list_init(&table->absent);
}

void export_table_add(struct export_table *table, struct export_entry *entry, const char *name,
		      const char *id)
{
	list_append(&table->exports, &entry->node);
	name_index_add(&table->names, &entry->by_name, name);
	if (id != NULL)
		name_index_add(&table->ids, &entry->by_id, id);
	table->export_count++;
}

void export_table_remove(struct export_table *table, struct export_entry *entry)
{
	list_remove(&entry->node);
	name_index_remove(&table->names, &entry->by_name);
	name_index_remove(&table->ids, &entry->by_id);
	table->export_count--;
}

struct export *export_table_find(const struct export_table *table, const char *name)
{
	struct name_entry *found = name_index_find(&table->names, name);

	return found != NULL ? container_of(found, struct export_entry, by_name)->export : NULL;
}

struct export *export_table_find_id(const struct export_table *table, const char *id)
{
	struct name_entry *found = name_index_find(&table->ids, id);

	return found != NULL ? container_of(found, struct export_entry, by_id)->export : NULL;
}

static void insert_absent(struct export_table *table, struct list *after,
			  struct absent_export *absent)
{
	list_insert_after(after, &absent->node);
	name_index_add(&table->absent_names, &absent->by_name, absent->settings.name);
	table->absent_count++;
}

void export_table_add_absent(struct export_table *table, struct absent_export *absent)
{
	insert_absent(table, table->absent.prev, absent);
}

void export_table_remove_absent(struct export_table *table, struct absent_export *absent)
{
	table->absent_count -= list_is_linked(&absent->node);
	list_remove(&absent->node);
	name_index_remove(&table->absent_names, &absent->by_name);
}

void export_table_replace_absent(struct export_table *table, struct absent_export *old,
				 struct absent_export *absent)
{
	insert_absent(table, old->node.prev, absent);
	export_table_remove_absent(table, old);
}

struct absent_export *export_table_find_absent(const struct export_table *table, const char *name)
{
	struct name_entry *found = name_index_find(&table->absent_names, name);

	return found != NULL ? container_of(found, struct absent_export, by_name) : NULL;
}
