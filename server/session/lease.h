/* Who may write to an export. Plain data and rules: no I/O, and no clock of its own. */
#pragma once

#include "server/session/client_names.h"

enum {
	WRITERS_MAX = 64,
	LEASES_MAX = WRITERS_MAX + 1, /* with one that displaces others */
	LEASE_HOLDERS_KEPT = 64,
};

/* Who a writer says that it is. */
struct lease_claim {
	struct id token; /* the same for each start of a client on its host */
	uint64_t run;    /* counts those starts */
	struct id session;
	uint64_t epoch; /* 0 for a fresh start */
	uint64_t duration;
	char holder[CLIENT_DESCRIPTION_BYTES];
	struct client_names names;
};

/*
 * An expired lease stays in the table until it is released or another writer takes its place. So a
 * writer that finds its lease knows that nobody else has written meanwhile.
 *
 * A new lease is provisional until it is confirmed, just before its holder learns of it. The leases
 * that it displaces stay until then, and are valid again if it is removed first.
 */
struct lease {
	struct lease_claim claim; /* with the epoch that it was given */
	uint64_t away_since;      /* FOREVER while the holder is connected */
	bool is_used; /* if it never carried I/O, it expires as soon as its holder is away */
	bool is_confirmed;
	uint64_t displaced_by; /* the epoch of a provisional lease, or 0 */
	uint64_t version;      /* of the export's state, when this last changed */
};

struct lease_table {
	struct lease leases[LEASES_MAX]; /* oldest first */
	unsigned count;
	uint64_t epoch;         /* the last one given */
	uint64_t damaged_epoch; /* writers with epochs up to this one may have lost writes */
	uint64_t admissions;    /* counts the writers that were let in while none was there */
	/* The two as of the last confirmed lease, and so durable. These are not saved. */
	uint64_t confirmed_epoch, confirmed_admissions;
	unsigned connected_count; /* of writers with a connection in any state, lease or no lease */
	/* The latest sessions to have had a confirmed lease, in a ring. It is not saved. */
	struct id holders[LEASE_HOLDERS_KEPT];
	unsigned holder_count;
};

struct lease_terms {
	unsigned writers;
	bool is_takeover;
	uint64_t now;
};

/*
 * Grants or resumes a lease, and sets claim->epoch. Fails, changing nothing, with -EAGAIN if
 * others hold the export, and with -ESTALE if the claim resumes a lease that is gone.
 */
int lease_grant(struct lease_table *table, struct lease_claim *claim,
		const struct lease_terms *terms, struct error *error);

/*
 * A session takes over only until it has had a lease. Its OPEN on another path may arrive much
 * later, and must not end the lease of a writer that has come since.
 */
bool lease_may_take_over(const struct lease_table *table, const struct id *session);

/* Fails with -ESTALE if the claim has an epoch, and its lease is gone. */
int lease_check_resume(struct lease_table *table, const struct lease_claim *claim,
		       struct error *error);
/* Removes the leases that it displaces, so pointers into the table become invalid. */
void lease_confirm(struct lease_table *table, struct lease *lease);

/* The lease of a granted claim, or NULL if it has since been lost. */
struct lease *lease_find(struct lease_table *table, const struct lease_claim *claim);
void lease_remove(struct lease_table *table, struct lease *lease);

/* FOREVER while the holder is connected. */
uint64_t lease_time_left(const struct lease *lease, uint64_t now);
/* Any lease that has time left, or NULL. */
const struct lease *lease_find_held(const struct lease_table *table, uint64_t now);
