#include <stdlib.h>
#include <string.h>

#include "tests/sim/tally.h"
#include "tests/sim/world/connection.h"
#include "tests/sim/world/medium.h"

static struct list medium_mrs = {&medium_mrs, &medium_mrs};

static bool overlaps(const struct sim_mr *mr, const void *base, uint64_t size)
{
	return (uintptr_t)mr->mr.base < (uintptr_t)base + size &&
	       (uintptr_t)base < (uintptr_t)mr->mr.base + mr->mr.size;
}

bool sim_mrs_overlap(const void *base, uint64_t size)
{
	list_for_each(mr, &medium_mrs, struct sim_mr, medium_node)
		if (overlaps(mr, base, size))
			return true;
	return false;
}

/* Where writes are one-sided, the medium takes them as if all were well, and notes the loss. */
void sim_mrs_orphan(uint64_t start, uint64_t end)
{
	list_for_each(mr, &medium_mrs, struct sim_mr, medium_node) {
		if (mr->is_orphaned || !overlaps(mr, medium.bytes + start, end - start))
			continue;
		tally(TALLY_GRANTS_ORPHANED, 1);
		mr->is_orphaned = true;
		mr->orphaned = medium.now;
		if (!medium.is_volatile)
			mr->old_bytes =
				memcpy(world_allocate(mr->mr.size), mr->mr.base, mr->mr.size);
	}
}

moment sim_mrs_oldest_moment(void)
{
	moment oldest = medium.now;

	list_for_each(mr, &medium_mrs, struct sim_mr, medium_node)
		if (mr->old_bytes != NULL)
			oldest = (moment)min_u64(oldest, mr->orphaned);
	return oldest;
}

static void mr_destroy(struct sim_mr *mr)
{
	list_remove(&mr->node);
	list_remove(&mr->medium_node);
	free(mr->old_bytes);
	free(mr);
}

static int reg_mr(struct link_pd *base, void *memory, uint64_t size, unsigned uses,
		  struct link_mr **mr, struct error *error)
{
	struct sim_pd *pd = container_of(base, struct sim_pd, pd);
	int err = shortage_strikes("register memory", error);

	if (err < 0)
		return err;

	struct sim_mr *added = world_allocate(sizeof(*added));

	require((uintptr_t)memory % 4096 == 0 && size > 0, "a region is misaligned or empty");
	added->mr = (struct link_mr){memory, size, (uint32_t)chance_between(1, UINT32_MAX),
				     (uintptr_t)memory};
	added->uses = uses;
	list_append(&pd->mrs, &added->node);
	if (overlaps(added, medium.bytes, (uint64_t)medium.block_bytes * medium.block_count))
		list_append(&medium_mrs, &added->medium_node);
	*mr = &added->mr;
	return 0;
}

static void dereg_mr(struct link_pd *pd, struct link_mr *mr)
{
	mr_destroy(container_of(mr, struct sim_mr, mr));
}

struct sim_pd *sim_pd_create(void)
{
	struct sim_pd *pd = world_allocate(sizeof(*pd));

	pd->pd = (struct link_pd){reg_mr, dereg_mr};
	list_init(&pd->mrs);
	return pd;
}

void sim_pd_destroy(struct sim_pd *pd, enum ending ending)
{
	require(pd->link_count == 0, "a domain is destroyed before its links");
	list_for_each(mr, &pd->mrs, struct sim_mr, node) {
		require(ending != ENDING_EXIT, "a domain is destroyed before its regions");
		mr_destroy(mr);
	}
	free(pd);
}

void *sim_pd_reach(struct sim_pd *pd, uint32_t key, uint64_t address, uint64_t size,
		   enum link_use use)
{
	list_for_each(found, &pd->mrs, struct sim_mr, node) {
		uint64_t offset = address - found->mr.address;

		if (found->mr.key != key || !(found->uses & use) ||
		    !range_fits(offset, size, found->mr.size))
			continue;
		if (list_is_linked(&found->medium_node) && use == LINK_USE_PEER_READS)
			tally(medium.is_volatile ? TALLY_MEMORY_READS : TALLY_CACHE_READS, 1);
		if (found->is_orphaned && use == LINK_USE_PEER_WRITES)
			medium.orphan_written();
		return (found->old_bytes ?: (uint8_t *)found->mr.base) + offset;
	}
	return NULL;
}
