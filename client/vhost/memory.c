#include "client/vhost/memory.h"

#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

int shared_area_map(struct shared_area *area, int fd, uint64_t offset, uint64_t size,
		    struct error *error)
{
	struct stat status;

	/* To touch a mapping past its file's end would raise SIGBUS. */
	if (fstat(fd, &status) < 0 || size == 0 ||
	    !range_fits(offset, size, S_ISREG(status.st_mode) ? status.st_size : INT64_MAX))
		return error_set(error, -EPROTO, "shared memory that its file does not hold");

	/* Huge pages can only be mapped whole, and the block size is theirs. */
	size_t mapped_bytes = round_up(offset + size, (uint64_t)status.st_blksize);
	uint8_t *mapping =
		mmap(NULL, mapped_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);

	if (mapping == MAP_FAILED)
		return error_set(error, -errno, "memory that cannot be mapped (%s)",
				 strerror(errno));
	madvise(mapping, mapped_bytes, MADV_DONTDUMP);
	shared_area_unmap(area);
	*area = (struct shared_area){mapping + offset, size, mapping, mapped_bytes};
	return 0;
}

void shared_area_unmap(struct shared_area *area)
{
	if (area->mapping != NULL)
		munmap(area->mapping, area->mapped_bytes);
	*area = (struct shared_area){0};
}

int guest_memory_add(struct guest_memory *memory, const struct guest_region *place, int fd,
		     struct error *error)
{
	if (memory->region_count == GUEST_REGIONS_MAX)
		return error_set(error, -EPROTO, "more than %d memory regions", GUEST_REGIONS_MAX);
	if (!range_fits(place->guest_address, place->size, UINT64_MAX) ||
	    !range_fits(place->vmm_address, place->size, UINT64_MAX))
		return error_set(error, -EPROTO, "a memory region that wraps around");

	struct mapped_region region = {.place = *place};
	int err = shared_area_map(&region.area, fd, place->file_offset, place->size, error);

	if (err == 0)
		memory->regions[memory->region_count++] = region;
	return err;
}

int guest_memory_remove(struct guest_memory *memory, const struct guest_region *place,
			struct error *error)
{
	for (unsigned i = 0; i < memory->region_count; i++) {
		struct mapped_region *region = &memory->regions[i];

		if (region->place.guest_address == place->guest_address &&
		    region->place.size == place->size) {
			shared_area_unmap(&region->area);
			*region = memory->regions[--memory->region_count];
			return 0;
		}
	}
	return error_set(error, -EPROTO, "the removal of a memory region that was never added");
}

void guest_memory_remove_all(struct guest_memory *memory)
{
	while (memory->region_count > 0)
		shared_area_unmap(&memory->regions[--memory->region_count].area);
}

void *guest_memory_find_vmm_range(const struct guest_memory *memory, uint64_t address,
				  uint64_t length)
{
	for (unsigned i = 0; i < memory->region_count; i++) {
		const struct mapped_region *region = &memory->regions[i];
		uint64_t offset = address - region->place.vmm_address;

		if (range_fits(offset, length, region->place.size))
			return region->area.data + offset;
	}
	return NULL;
}

/* Shortens `length` to what the region holds. */
static uint8_t *find_guest_range(const struct guest_memory *memory, uint64_t address,
				 uint64_t *length)
{
	for (unsigned i = 0; i < memory->region_count; i++) {
		const struct mapped_region *region = &memory->regions[i];
		uint64_t offset = address - region->place.guest_address;

		if (offset < region->place.size) {
			*length = min_u64(*length, region->place.size - offset);
			return region->area.data + offset;
		}
	}
	return NULL;
}

int guest_memory_access(struct guest_memory *memory, enum guest_access access, uint64_t address,
			void *data, uint64_t length, struct error *error)
{
	for (uint64_t done = 0, part; done < length; done += part) {
		part = length - done;

		uint8_t *shared = find_guest_range(memory, address + done, &part);

		if (shared == NULL)
			return error_set(error, -EPROTO,
					 "the address 0x%" PRIx64 ", which is not in shared memory",
					 address + done);
		if (access == GUEST_READ) {
			memcpy((uint8_t *)data + done, shared, part);
		} else if (access == GUEST_WRITE) {
			memcpy(shared, (uint8_t *)data + done, part);
			guest_memory_mark_dirty(memory, address + done, part);
		}
	}
	return 0;
}

/* The VMM clears a bit before it sends the page, so the bit must be set after the write. */
void guest_memory_mark_dirty(struct guest_memory *memory, uint64_t address, uint64_t length)
{
	const struct shared_area *log = &memory->dirty_log;

	if (!memory->is_logging)
		return;
	for (uint64_t page = address / DIRTY_LOG_PAGE_BYTES;
	     page <= (address + length - 1) / DIRTY_LOG_PAGE_BYTES && page / 8 < log->size; page++)
		__atomic_fetch_or(&log->data[page / 8], BIT(page % 8), __ATOMIC_SEQ_CST);
}
