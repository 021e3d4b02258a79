#include "server/session/lease.h"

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
	uint64_t epoch = lease->claim.epoch;

	memmove(lease, lease + 1, (size_t)(last - lease) * sizeof(*lease));
	for (unsigned i = 0; i < table->count; i++)
		if (table->leases[i].displaced_by == epoch)
			table->leases[i].displaced_by = 0;
}

void lease_confirm(struct lease_table *table, struct lease *lease)
{
	uint64_t epoch = lease->claim.epoch;

	if (!lease->is_confirmed)
		table->holders[table->holder_count++ % LEASE_HOLDERS_KEPT] = lease->claim.session;
	lease->is_confirmed = true;
	table->confirmed_epoch = max_u64(table->confirmed_epoch, epoch);
	table->confirmed_admissions = table->admissions;
	for (unsigned i = table->count; i-- > 0;)
		if (table->leases[i].displaced_by == epoch)
			lease_remove(table, &table->leases[i]);
}

bool lease_may_take_over(const struct lease_table *table, const struct id *session)
{
	for (unsigned i = 0; i < LEASE_HOLDERS_KEPT; i++)
		if (id_equal(&table->holders[i], session))
			return false;
	return true;
}

uint64_t lease_time_left(const struct lease *lease, uint64_t now)
{
	uint64_t end = time_add(lease->away_since, lease->is_used ? lease->claim.duration : 0);

	return end == FOREVER ? FOREVER : end - min_u64(end, now);
}

const struct lease *lease_find_held(const struct lease_table *table, uint64_t now)
{
	for (unsigned i = 0; i < table->count; i++)
		if (lease_time_left(&table->leases[i], now) > 0)
			return &table->leases[i];
	return NULL;
}

static int refuse_as_held(const struct lease *lease, uint64_t now, struct error *error)
{
	uint64_t left = lease_time_left(lease, now);

	if (lease->away_since == FOREVER)
		return error_set_reason(
			error, REASON_LEASE_HELD,
			"%s holds the writer's lease; stop that client, or use --wait, --takeover, "
			"or --read-only with --shared",
			lease->claim.holder);
	return error_set_reason(
		error, REASON_LEASE_HELD,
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
		return error_set_reason(
			error, REASON_STALE_HISTORY,
			"the server's state for this export is missing or out of date, so "
			"it cannot tell whether writes were lost; %s",
			advice);
	if (claim->epoch <= table->damaged_epoch)
		return error_set_reason(
			error, REASON_WRITES_LOST,
			"a sync failed or the export shrank, so acknowledged writes may be "
			"gone; check the server's disk, then %s",
			advice);
	if (table->count > 0)
		return error_set_reason(
			error, REASON_LEASE_LOST,
			"the lease was lost, and another writer, %s, has the export; %s",
			table->leases[table->count - 1].claim.holder, advice);
	return error_set_reason(
		error, REASON_LEASE_LOST,
		"the lease was lost: another writer took it, the client was evicted, or the "
		"file was replaced (the server's log says which); %s",
		advice);
}

int lease_check_resume(struct lease_table *table, const struct lease_claim *claim,
		       struct error *error)
{
	const struct lease *own = find_token(table, &claim->token);

	if (claim->epoch == 0)
		return 0;
	if (own == NULL || own->claim.epoch != claim->epoch)
		return refuse_as_lost(table, claim, error);
	if (!id_equal(&own->claim.session, &claim->session) && claim->run <= own->claim.run)
		return refuse_as_lost(table, claim, error);
	return 0;
}

static int refuse_as_changing(struct error *error)
{
	return error_set_reason(
		error, REASON_TAKEOVER_PENDING,
		"another writer is taking the export over; try again once that is settled");
}

static int resume(struct lease_table *table, struct lease *own, const struct lease_claim *claim,
		  struct error *error)
{
	int err = lease_check_resume(table, claim, error);

	if (err < 0)
		return err;
	assert(own != NULL);
	if (own->displaced_by != 0)
		return refuse_as_changing(error);
	own->claim = *claim;
	own->away_since = FOREVER;
	return 0;
}

/*
 * A claim with a higher run number is from the holder, restarted. An equal number means a copy of
 * the holder's state on another host. A lower one is most likely a late message from an old run.
 */
static bool may_replace_own(const struct lease *own, const struct lease_claim *claim,
			    const struct lease_terms *terms)
{
	if (claim->run > own->claim.run || lease_time_left(own, terms->now) == 0)
		return true;
	return terms->is_takeover && (claim->run == own->claim.run || own->away_since != FOREVER);
}

/*
 * Returns NULL if there is room for another writer, which for a takeover means no other lease.
 * Otherwise returns the lease with the least time left, and of several such the oldest.
 */
static struct lease *surplus_lease(struct lease_table *table, const struct lease_terms *terms)
{
	struct lease *weakest = NULL;
	unsigned count = 0;

	for (struct lease *lease = table->leases; lease < table->leases + table->count; lease++) {
		if (lease->displaced_by != 0)
			continue;
		count++;
		if (weakest == NULL ||
		    lease_time_left(lease, terms->now) < lease_time_left(weakest, terms->now))
			weakest = lease;
	}
	return terms->is_takeover || count >= terms->writers ? weakest : NULL;
}

/* Whether `lease` would count against the limit of writers once `own` is removed. */
static bool is_in_the_way(const struct lease *lease, const struct lease *own, uint64_t now)
{
	bool is_in_place = lease->displaced_by == 0 ||
			   (own != NULL && lease->displaced_by == own->claim.epoch);

	return lease != own && is_in_place && lease_time_left(lease, now) > 0;
}

/* If that takeover is refused after all, the holder gets its place back. */
static bool is_being_taken_over(const struct lease *lease, const struct lease *own, uint64_t now)
{
	return lease->displaced_by != 0 && lease != own && lease_time_left(lease, now) > 0 &&
	       !is_in_the_way(lease, own, now);
}

/*
 * Removes `own`, the claimant's earlier lease if it has one, and displaces others until a place is
 * free. That can take several, after a restart with a lower limit.
 */
static int make_room(struct lease_table *table, struct lease *own, const struct lease_terms *terms,
		     struct error *error)
{
	unsigned held_count = 0;

	for (unsigned i = 0; i < table->count && !terms->is_takeover; i++)
		if (is_in_the_way(&table->leases[i], own, terms->now) &&
		    ++held_count == terms->writers)
			return refuse_as_held(&table->leases[i], terms->now, error);
	for (unsigned i = 0; i < table->count && !terms->is_takeover; i++)
		if (is_being_taken_over(&table->leases[i], own, terms->now))
			return refuse_as_changing(error);
	if (own == NULL && table->count == LEASES_MAX)
		return refuse_as_changing(error);
	if (own != NULL)
		lease_remove(table, own);
	for (struct lease *lease; (lease = surplus_lease(table, terms)) != NULL;) {
		if (lease->is_confirmed)
			lease->displaced_by = table->epoch + 1;
		else
			lease_remove(table, lease);
	}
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
	table->leases[table->count++] = (struct lease){.claim = *claim, .away_since = FOREVER};
	return 0;
}
