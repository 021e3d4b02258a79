/* An intrusive, circular, doubly linked list. A head needs list_init(); a node may start zeroed. */
#pragma once

#include "common/base/util.h"

struct list {
	struct list *next, *prev;
};

static inline void list_init(struct list *head)
{
	head->next = head->prev = head;
}

static inline bool list_is_empty(const struct list *head)
{
	return head->next == head;
}

static inline bool list_is_linked(const struct list *node)
{
	return node->next != NULL;
}

static inline void list_insert_after(struct list *place, struct list *node)
{
	assert(!list_is_linked(node));
	node->prev = place;
	node->next = place->next;
	place->next->prev = node;
	place->next = node;
}

static inline void list_append(struct list *head, struct list *node)
{
	list_insert_after(head->prev, node);
}

/* Harmless on a node that is in no list. */
static inline void list_remove(struct list *node)
{
	if (!list_is_linked(node))
		return;
	node->prev->next = node->next;
	node->next->prev = node->prev;
	node->next = node->prev = NULL;
}

/* Moves all of `from` to the end of `to`. */
static inline void list_splice(struct list *to, struct list *from)
{
	if (list_is_empty(from))
		return;
	from->next->prev = to->prev;
	to->prev->next = from->next;
	from->prev->next = to;
	to->prev = from->prev;
	list_init(from);
}

static inline void *list_item_or_null(const struct list *head, struct list *node, size_t offset)
{
	return node == head ? NULL : (char *)node - offset;
}

static inline void *list_take_first(struct list *head, size_t offset)
{
	struct list *node = head->next;

	if (node == head)
		return NULL;
	list_remove(node);
	return (char *)node - offset;
}

/* These give NULL where there is no such item. */
#define list_after(head, node, type, member)                                                       \
	((type *)list_item_or_null(head, (node)->next, offsetof(type, member)))
#define list_first(head, type, member) list_after(head, head, type, member)
#define list_pop(head, type, member) ((type *)list_take_first(head, offsetof(type, member)))

/* Declares `item`. The body may remove it, but no other. */
#define list_for_each(item, head, type, member)                                                    \
	for (type *item = list_first(head, type, member), *item##_next;                            \
	     item != NULL && (item##_next = list_after(head, &item->member, type, member), true);  \
	     item = item##_next)
