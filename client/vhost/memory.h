/*
 * A guest's memory, as its VMM has shared it, and the log of the pages that we dirty in it. It is
 * never registered with a card: a balloon may drop its pages, and the server would get a key to it.
 */
#pragma once

#include "common/base/error.h"

enum {
	GUEST_REGIONS_MAX = 256,
	DIRTY_LOG_PAGE_BYTES = 4096,
};

/* A part of a file that the VMM has passed. All zeroes means none. */
struct shared_area {
	uint8_t *data;
	uint64_t size;
	void *mapping; /* from the start of the file */
	size_t mapped_bytes;
};

/* Replaces what `area` held. The descriptor stays the caller's. */
int shared_area_map(struct shared_area *area, int fd, uint64_t offset, uint64_t size,
		    struct error *error);
void shared_area_unmap(struct shared_area *area);

/* As vhost-user's messages describe one. */
struct guest_region {
	uint64_t guest_address, size, vmm_address, file_offset;
};

struct guest_memory {
	unsigned region_count;
	struct mapped_region {
		struct guest_region place;
		struct shared_area area;
	} regions[GUEST_REGIONS_MAX];
	struct shared_area dirty_log; /* a bit for each page */
	bool is_logging;
};

int guest_memory_add(struct guest_memory *memory, const struct guest_region *place, int fd,
		     struct error *error);
int guest_memory_remove(struct guest_memory *memory, const struct guest_region *place,
			struct error *error);
void guest_memory_remove_all(struct guest_memory *memory);

/* For a ring's parts, which the VMM gives by its own addresses. NULL unless one region has all. */
void *guest_memory_find_vmm_range(const struct guest_memory *memory, uint64_t address,
				  uint64_t length);

enum guest_access {
	GUEST_CHECK, /* moves nothing */
	GUEST_READ,
	GUEST_WRITE,
};

/* The range may span regions. Fails if any of it is in none. */
int guest_memory_access(struct guest_memory *memory, enum guest_access access, uint64_t address,
			void *data, uint64_t length, struct error *error);
/* After a write that guest_memory_access() did not make. */
void guest_memory_mark_dirty(struct guest_memory *memory, uint64_t address, uint64_t length);
