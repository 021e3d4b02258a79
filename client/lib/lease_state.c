#include "client/lib/lease_state.h"

enum {
	TICKETS_MAX = 64 /* for one export, on one host */
};

/* One wait serves every holder that is dying, so `flags` gains RECORD_NO_WAIT after the first. */
static int open_record(struct ticket *ticket, const struct keeper *keeper, const struct id *export,
		       unsigned number, unsigned *flags, struct error *error)
{
	char name[64];

	*ticket = (struct ticket){0};
	text_format(name, sizeof(name), "writer-%s-%u", id_text(export).text, number);

	int err = keeper->open(keeper, name, *flags, &ticket->record, error);

	if (err == -EBUSY)
		*flags |= RECORD_NO_WAIT;
	return err;
}

/* Gives -EBUSY if there is none. */
static int open_free_record(struct ticket *ticket, const struct keeper *keeper,
			    const struct id *export, unsigned flags, struct error *error)
{
	for (unsigned i = 0; i < TICKETS_MAX; i++) {
		int err = open_record(ticket, keeper, export, i, &flags, error);

		if (err != -EBUSY && (err != -ENOENT || (flags & RECORD_CREATE)))
			return err;
	}
	return error_set(error, -EBUSY,
			 "%d clients on this host write to this export; stop one of them",
			 TICKETS_MAX);
}

static int load(struct ticket *ticket, struct error *error)
{
	json_object *fields;
	int err = fields_load(ticket->record, &fields, error);

	if (err < 0)
		return err;
	ticket->is_new = fields == NULL;
	if (ticket->is_new)
		ticket->token = id_random();
	else if (!fields_get_id(fields, "token", &ticket->token) ||
		 !fields_get_number(fields, "run", &ticket->run) ||
		 !fields_get_number(fields, "epoch", &ticket->epoch) ||
		 !fields_get_id(fields, "cache", &ticket->cache))
		err = fields_damaged(ticket->record, error);
	/* The first release kept none. */
	if (fields_get_id(fields, "branch", &ticket->checkpoint.branch))
		fields_get_number(fields, "serial", &ticket->checkpoint.serial);
	json_object_put(fields);
	return err;
}

int ticket_save(const struct ticket *ticket, struct error *error)
{
	json_object *fields = fields_create();

	fields_put_id(fields, "token", &ticket->token);
	fields_put_number(fields, "run", ticket->run);
	fields_put_number(fields, "epoch", ticket->epoch);
	fields_put_id(fields, "cache", &ticket->cache);
	fields_put_id(fields, "branch", &ticket->checkpoint.branch);
	fields_put_number(fields, "serial", ticket->checkpoint.serial);
	return fields_save(ticket->record, fields, error);
}

static int begin_run(struct ticket *ticket, uint64_t epoch, struct error *error)
{
	ticket->run++;
	ticket->epoch = epoch;
	return ticket_save(ticket, error);
}

int ticket_take(struct ticket *ticket, const struct keeper *keeper, const struct id *export,
		struct error *error)
{
	int err = open_free_record(ticket, keeper, export, 0, error);

	if (err == -EBUSY)
		err = open_free_record(ticket, keeper, export, RECORD_CREATE | RECORD_NO_WAIT,
				       error);
	if (err == 0)
		err = load(ticket, error);
	if (err == 0)
		err = begin_run(ticket, 0, error);
	if (err < 0)
		ticket_put_back(ticket, ticket->is_new);
	return err;
}

int ticket_resume(struct ticket *ticket, const struct keeper *keeper, const struct id *export,
		  uint64_t epoch, struct error *error)
{
	bool has_seen_other = false;
	unsigned flags = 0;

	for (unsigned i = 0; i < TICKETS_MAX; i++) {
		int err = open_record(ticket, keeper, export, i, &flags, error);

		if (err == -EBUSY || err == -ENOENT)
			continue;
		if (err == 0)
			err = load(ticket, error);

		bool is_match = err == 0 && epoch != 0 && ticket->epoch == epoch;

		if (is_match)
			err = begin_run(ticket, epoch, error);
		if (is_match && err == 0)
			return 0;
		ticket_put_back(ticket, ticket->is_new);
		if (err < 0)
			return err;
		has_seen_other = true;
	}
	if (has_seen_other)
		return error_set(error, -ESTALE,
				 "another writer on this host has had the export, or the earlier "
				 "client never recorded its lease; unmount and attach afresh");
	return error_set(
		error, -ENOENT,
		"the earlier client's state is missing or in use, so its session cannot be "
		"resumed; give the same --state-dir, or unmount and attach afresh");
}

void ticket_put_back(struct ticket *ticket, bool should_destroy)
{
	if (ticket->record != NULL)
		ticket->record->close(ticket->record, should_destroy);
	ticket->record = NULL;
}
