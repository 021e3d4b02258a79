#include "client/remote/ticket.h"

enum {
	TICKETS_MAX = 64 /* for one export, on one host */
};

static int open_record(struct ticket *ticket, const struct keeper *keeper, const struct id *export,
		       bool may_create, struct error *error)
{
	for (unsigned i = 0; i < TICKETS_MAX; i++) {
		char name[64];

		text_format(name, sizeof(name), "writer-%s-%u", id_text(export).text, i);

		int err = keeper->open(keeper, name, may_create, &ticket->record, error);

		if (err != -EBUSY && (err != -ENOENT || may_create))
			return err;
	}
	if (may_create)
		return error_set(error, -EBUSY,
				 "%d clients on this host write to this export; stop one of them",
				 TICKETS_MAX);
	return error_set(
		error, -ENOENT,
		"the earlier client's state is missing or in use, so its session cannot be "
		"resumed; give the same --state-dir, or unmount and attach afresh");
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
	return fields_save(ticket->record, fields, error);
}

int ticket_take(struct ticket *ticket, const struct keeper *keeper, const struct id *export,
		bool is_resume, struct error *error)
{
	*ticket = (struct ticket){0};

	int err = open_record(ticket, keeper, export, false, error);

	if (err == -ENOENT && !is_resume)
		err = open_record(ticket, keeper, export, true, error);
	if (err == 0)
		err = load(ticket, error);
	if (err == 0 && is_resume && ticket->epoch == 0)
		err = error_set(
			error, -ESTALE,
			"the earlier client never recorded its lease, so its session cannot "
			"be resumed; unmount and attach afresh");
	if (err == 0) {
		ticket->run++;
		ticket->epoch = is_resume ? ticket->epoch : 0;
		err = ticket_save(ticket, error);
	}
	if (err < 0)
		ticket_put_back(ticket, ticket->is_new);
	return err;
}

void ticket_put_back(struct ticket *ticket, bool should_destroy)
{
	if (ticket->record != NULL)
		ticket->record->close(ticket->record, should_destroy);
	ticket->record = NULL;
}
