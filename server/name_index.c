#include "server/name_index.h"

#include <string.h>

/* FNV-1a. Only the operator adds names, so nobody can aim them at one bucket. */
static unsigned bucket_of(const char *name)
{
	uint32_t hash = 2166136261U;

	for (; *name != '\0'; name++)
		hash = (hash ^ (uint8_t)*name) * 16777619U;
	return hash % NAME_INDEX_BUCKETS;
}

void name_index_add(struct name_index *index, struct name_entry *entry, const char *name)
{
	struct name_entry **bucket = &index->buckets[bucket_of(name)];

	*entry = (struct name_entry){name, *bucket};
	*bucket = entry;
}

void name_index_remove(struct name_index *index, struct name_entry *entry)
{
	if (entry->name == NULL)
		return;

	struct name_entry **link = &index->buckets[bucket_of(entry->name)];

	while (*link != entry)
		link = &(*link)->next;
	*link = entry->next;
	*entry = (struct name_entry){0};
}

struct name_entry *name_index_find(const struct name_index *index, const char *name)
{
	struct name_entry *entry = index->buckets[bucket_of(name)];

	while (entry != NULL && strcmp(entry->name, name) != 0)
		entry = entry->next;
	return entry;
}
