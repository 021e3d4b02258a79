#include <stdlib.h>

#include "tests/sim/world/connection.h"

static int add_region(struct link_domain *base, void *memory, uint64_t size, unsigned uses,
		      struct link_region **region, struct error *error)
{
	struct sim_domain *domain = container_of(base, struct sim_domain, domain);
	int err = shortage_strikes("register memory", error);

	if (err < 0)
		return err;

	struct sim_region *added = world_allocate(sizeof(*added));

	require((uintptr_t)memory % 4096 == 0 && size > 0, "a region is misaligned or empty");
	added->region = (struct link_region){memory, size, (uint32_t)chance_between(1, UINT32_MAX),
					     link_region_address(memory, uses)};
	added->uses = uses;
	list_append(&domain->regions, &added->node);
	*region = &added->region;
	return 0;
}

static void remove_region(struct link_domain *domain, struct link_region *region)
{
	struct sim_region *removed = container_of(region, struct sim_region, region);

	list_remove(&removed->node);
	free(removed);
}

struct sim_domain *sim_domain_create(void)
{
	struct sim_domain *domain = world_allocate(sizeof(*domain));

	domain->domain = (struct link_domain){add_region, remove_region};
	list_init(&domain->regions);
	return domain;
}

void sim_domain_destroy(struct sim_domain *domain, enum ending ending)
{
	require(domain->link_count == 0, "a domain is destroyed before its links");
	list_for_each(region, &domain->regions, struct sim_region, node) {
		require(ending != ENDING_EXIT, "a domain is destroyed before its regions");
		free(region);
	}
	free(domain);
}

void *sim_domain_reach(struct sim_domain *domain, uint32_t key, uint64_t address, uint64_t size,
		       enum link_use use)
{
	list_for_each(found, &domain->regions, struct sim_region, node)
		if (found->region.key == key && (found->uses & use) &&
		    range_fits(address - found->region.address, size, found->region.size))
			return (char *)found->region.base + (address - found->region.address);
	return NULL;
}
