#include <stdlib.h>

#include "tests/sim/world/connection.h"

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
	*mr = &added->mr;
	return 0;
}

static void dereg_mr(struct link_pd *pd, struct link_mr *mr)
{
	struct sim_mr *removed = container_of(mr, struct sim_mr, mr);

	list_remove(&removed->node);
	free(removed);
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
		free(mr);
	}
	free(pd);
}

void *sim_pd_reach(struct sim_pd *pd, uint32_t key, uint64_t address, uint64_t size,
		   enum link_use use)
{
	list_for_each(found, &pd->mrs, struct sim_mr, node)
		if (found->mr.key == key && (found->uses & use) &&
		    range_fits(address - found->mr.address, size, found->mr.size))
			return (char *)found->mr.base + (address - found->mr.address);
	return NULL;
}
