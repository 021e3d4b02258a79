#include "client/lib/buffers.h"

static struct buffer *find(struct buffer_table *table, const void *base)
{
	for (unsigned i = 0; i < BUFFERS_MAX; i++)
		if (table->slots[i].base == base)
			return &table->slots[i];
	return NULL;
}

static bool overlap(const struct buffer *a, const struct buffer *b)
{
	uintptr_t a_start = (uintptr_t)a->base, b_start = (uintptr_t)b->base;

	return a_start < b_start + b->size && b_start < a_start + a->size;
}

int buffer_table_add(struct buffer_table *table, struct buffer buffer, struct error *error)
{
	struct buffer *slot = find(table, NULL);

	for (unsigned i = 0; i < BUFFERS_MAX; i++)
		if (overlap(&table->slots[i], &buffer))
			return error_set(
				error, -EEXIST,
				"this memory overlaps the buffer at %p, which is registered "
				"already; unregister that first",
				table->slots[i].base);
	if (slot == NULL)
		return error_set(
			error, -ENOSPC,
			"%d buffers are registered already; register fewer and larger ones",
			BUFFERS_MAX);
	*slot = buffer;
	table->version++;
	return 0;
}

int buffer_table_remove(struct buffer_table *table, const void *base, struct error *error)
{
	struct buffer *slot = base != NULL ? find(table, base) : NULL;

	if (slot == NULL)
		return error_set(error, -ENOENT,
				 "no registered buffer starts at %p; give the address that was "
				 "registered",
				 base);
	*slot = (struct buffer){0};
	table->version++;
	return 0;
}

bool buffer_table_has(const struct buffer_table *table, const struct link_mr *mr)
{
	for (unsigned i = 0; i < BUFFERS_MAX; i++)
		if (table->slots[i].base == mr->base && table->slots[i].size == mr->size)
			return true;
	return false;
}
