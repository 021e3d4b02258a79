/* Packs an I/O queue's records into messages, and takes them out again. */
#pragma once

#include <string.h>

#include "common/wire/wire.h"

/* Past this much in transfers a message goes at once, so that the peer works while more travels. */
enum {
	PACKER_BULK_BYTES = 128 * 1024
};

struct packer {
	struct link *link;
	uint8_t *message; /* NULL if none is open */
	size_t used;
	size_t bulk_bytes;
};

static inline void packer_close_message(struct packer *packer)
{
	if (packer->used > 0)
		link_send_message(packer->link, packer->used);
	*packer = (struct packer){.link = packer->link};
}

/* Room for a record and its payload, or NULL until the link is writable. */
static inline void *packer_add(struct packer *packer, size_t size)
{
	size = wire_padded(size);
	assert(size <= packer->link->message_capacity);
	if (size > packer->link->message_capacity - packer->used ||
	    packer->bulk_bytes >= PACKER_BULK_BYTES)
		packer_close_message(packer);
	if (packer->message == NULL)
		packer->message = link_open_message(packer->link);
	if (packer->message == NULL)
		return NULL;
	packer->used += size;
	memset(packer->message + packer->used - 8, 0, 8); /* the padding */
	return packer->message + packer->used - size;
}

/* Writes the payload of the record just added, ahead of the message that holds it. */
static inline void packer_write(struct packer *packer, const struct link_transfer *transfer)
{
	link_write(packer->link, transfer);
	packer->bulk_bytes += transfer->length;
}

static inline void packer_flush(struct packer *packer)
{
	packer_close_message(packer);
	link_flush(packer->link);
}

struct unpacker {
	const uint8_t *next;
	size_t left;
};

/* The next record or payload, or NULL if the message ends before it does. */
static inline const void *unpacker_take(struct unpacker *unpacker, size_t size)
{
	const void *taken = unpacker->next;

	if (size > unpacker->left || wire_padded(size) > unpacker->left)
		return NULL;
	unpacker->next += wire_padded(size);
	unpacker->left -= wire_padded(size);
	return taken;
}
