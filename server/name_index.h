/* An intrusive hash table of names. It starts zeroed, allocates nothing, and allows duplicates. */
#pragma once

#include "common/base/util.h"

enum {
	NAME_INDEX_BUCKETS = 1024
};

struct name_entry {
	const char *name; /* borrowed; NULL while it is in no index */
	struct name_entry *next;
};

struct name_index {
	struct name_entry *buckets[NAME_INDEX_BUCKETS];
};

void name_index_add(struct name_index *index, struct name_entry *entry, const char *name);
/* Harmless on an entry that is in no index. */
void name_index_remove(struct name_index *index, struct name_entry *entry);
/* The entry of that name that was added last, or NULL. */
struct name_entry *name_index_find(const struct name_index *index, const char *name);
