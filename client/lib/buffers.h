/* The caller's own memory, registered so that data moves to and from it with no copy. */
#pragma once

#include "common/link/link.h"

enum {
	BUFFERS_MAX = 64
};

struct buffer {
	void *base; /* NULL in a free slot */
	size_t size;
};

/* What a session wants registered on each of its connections. */
struct buffer_table {
	struct buffer slots[BUFFERS_MAX];
	uint64_t version; /* counts the changes */
};

/* What one connection has registered. */
struct buffer_mrs {
	struct link_mr *mrs[BUFFERS_MAX];
	unsigned count;
};

int buffer_table_add(struct buffer_table *table, struct buffer buffer, struct error *error);
int buffer_table_remove(struct buffer_table *table, const void *base, struct error *error);
bool buffer_table_has(const struct buffer_table *table, const struct link_mr *mr);

static inline bool mr_holds(const struct link_mr *mr, const void *data, size_t length)
{
	return range_fits((uintptr_t)data - (uintptr_t)mr->base, length, mr->size);
}

/* The region that holds all of these bytes, or NULL. */
static inline const struct link_mr *buffer_mrs_find(const struct buffer_mrs *set, const void *data,
						    size_t length)
{
	for (unsigned i = 0; i < set->count; i++)
		if (mr_holds(set->mrs[i], data, length))
			return set->mrs[i];
	return NULL;
}
