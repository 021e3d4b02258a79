#include "server/export/lease.h"

#include <string.h>

#include "common/base/quantity.h"

static struct lease *find_token(struct lease_table *table, const struct id *token)
{
	for (unsigned i = 0; i < table->count; i++)
		if (id_equal(&table->leases[i].claim.token, token))
			return &table->leases[i];
	return NULL;
}

struct lease *lease_find(struct lease_table *table, const struct lease_claim *claim)
{
	struct lease *lease = find_token(table, &claim->token);

	if (lease == NULL || lease->claim.epoch != claim->epoch ||
	    !id_equal(&lease->claim.session, &claim->session))
		return NULL;
	return lease;
}

void lease_remove(struct lease_table *table, struct lease *lease)
{
	const struct lease *last = &table->leases[--table->count];

	memmove(lease, lease + 1, (size_t)(last - lease) * sizeof(*lease));
}

uint64_t lease_time_left(const struct lease *lease, uint64_t now)
{
	uint64_t end = time_add(lease->absent_since, lease->is_used ? lease->claim.duration : 0);

	return end == FOREVER ? FOREVER : end - min_u64(end, now);
}

static int refuse_as_held(const struct lease *lease, uint64_t now, struct error *error)
{
	uint64_t left = lease_time_left(lease, now);

	if (lease->absent_since == FOREVER)
		return error_set(
			error, -EAGAIN,
			"%s holds the writer's lease; stop that client, or use --read-only, "
			"--wait or --takeover",
			lease->claim.holder);
	return error_set(error, -EAGAIN,
			 "%s is cut off, and holds the writer's lease for %s more; use --wait, or "
			 "--takeover if it is gone for good",
			 lease->claim.holder,
			 duration_text(left == FOREVER ? left : round_up(left, SECOND)).text);
}

static int refuse_as_lost(const struct lease_table *table, const struct lease_claim *claim,
			  struct error *error)
{
	static const char advice[] = "unmount, attach afresh and check the file system";

	if (claim->epoch > table->epoch)
		return error_set(error, -ESTALE,
				 "the server's state for this export is missing, so it cannot tell "
				 "whether writes were lost; %s",
				 advice);
	if (claim->epoch <= table->damaged_epoch)
		return error_set(
			error, -ESTALE,
			"a sync failed or the export shrank, so acknowledged writes may be "
			"gone; check the server's disk, then %s",
			advice);
	if (table->count > 0)
		return error_set(error, -ESTALE,
				 "the lease was lost, and another writer, %s, has the export; %s",
				 table->leases[table->count - 1].claim.holder, advice);
	return error_set(error, -ESTALE,
			 "the lease was lost to another writer, by eviction, or with a change to "
			 "the file that the server's log names; %s",
			 advice);
}

static int resume(struct lease_table *table, struct lease *own, const struct lease_claim *claim,
		  struct error *error)
{
	if (own == NULL || own->claim.epoch != claim->epoch)
		return refuse_as_lost(table, claim, error);
	if (!id_equal(&own->claim.session, &claim->session) && claim->run <= own->claim.run)
		return refuse_as_lost(table, claim, error);
	own->claim = *claim;
	own->absent_since = FOREVER;
	return 0;
}

/*
 * A later run is the holder restarted. An equal one is a copy of its state on another host, and an
 * earlier one is most likely a late message from a run that has ended.
 */
static bool may_replace_own(const struct lease *own, const struct lease_claim *claim,
			    const struct lease_terms *terms)
{
	if (claim->run > own->claim.run || lease_time_left(own, terms->now) == 0)
		return true;
	return terms->is_takeover && (claim->run == own->claim.run || own->absent_since != FOREVER);
}

/* The one with the least time left; the oldest, among equals. */
static struct lease *weakest_lease(struct lease_table *table, uint64_t now)
{
	struct lease *weakest = &table->leases[0];

	for (unsigned i = 1; i < table->count; i++)
		if (lease_time_left(&table->leases[i], now) < lease_time_left(weakest, now))
			weakest = &table->leases[i];
	return weakest;
}

/* `own`, if any, goes first. The others can exceed the limit after a restart with a lower one. */
static int make_room(struct lease_table *table, struct lease *own, const struct lease_terms *terms,
		     struct error *error)
{
	unsigned held_count = 0;

	for (unsigned i = 0; i < table->count && !terms->is_takeover; i++)
		if (&table->leases[i] != own &&
		    lease_time_left(&table->leases[i], terms->now) > 0 &&
		    ++held_count == terms->writers)
			return refuse_as_held(&table->leases[i], terms->now, error);
	if (own != NULL)
		lease_remove(table, own);
	while (table->count >= terms->writers)
		lease_remove(table, weakest_lease(table, terms->now));
	return 0;
}

int lease_grant(struct lease_table *table, struct lease_claim *claim,
		const struct lease_terms *terms, struct error *error)
{
	struct lease *own = find_token(table, &claim->token);

	assert(terms->writers >= 1 && terms->writers <= WRITERS_MAX);
	/* A session's second path, or second try, may not have heard its epoch yet. */
	if (claim->epoch == 0 && own != NULL && id_equal(&own->claim.session, &claim->session))
		claim->epoch = own->claim.epoch;
	if (claim->epoch != 0)
		return resume(table, own, claim, error);
	if (own != NULL && !may_replace_own(own, claim, terms))
		return refuse_as_held(own, terms->now, error);

	int err = make_room(table, own, terms, error);

	if (err < 0)
		return err;
	claim->epoch = ++table->epoch;
	table->leases[table->count++] = (struct lease){.claim = *claim, .absent_since = FOREVER};
	return 0;
}
