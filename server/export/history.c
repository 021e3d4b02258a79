#include "server/export/history.h"

#include <string.h>

struct checkpoint history_latest(const struct history *history)
{
	return history->branch_count > 0 ? history->branches[history->branch_count - 1]
					 : (struct checkpoint){0};
}

void history_advance(struct history *history, const struct id *instance)
{
	struct checkpoint latest = history_latest(history);

	if (id_equal(&latest.branch, instance))
		history->branch_count--;
	else if (history->branch_count == HISTORY_BRANCHES_MAX)
		memmove(history->branches, history->branches + 1,
			--history->branch_count * sizeof(latest));
	history->branches[history->branch_count++] =
		(struct checkpoint){*instance, latest.serial + 1};
}

bool history_includes(const struct history *history, const struct checkpoint *checkpoint)
{
	for (unsigned i = 0; i < history->branch_count; i++)
		if (id_equal(&history->branches[i].branch, &checkpoint->branch))
			return checkpoint->serial <= history->branches[i].serial;
	return !id_is_set(&checkpoint->branch);
}

static json_object *branch_list(const struct history *history)
{
	json_object *list = json_object_new_array();

	for (unsigned i = 0; i < history->branch_count; i++) {
		json_object *fields = json_object_new_object();

		state_json_put_id(fields, "branch", &history->branches[i].branch);
		state_json_put_number(fields, "serial", history->branches[i].serial);
		json_object_array_add(list, fields);
	}
	return list;
}

/* The first release kept none. */
static bool read_branches(json_object *fields, struct history *history)
{
	json_object *list = json_object_object_get(fields, "branches");

	if (list == NULL)
		return true;
	if (!json_object_is_type(list, json_type_array) ||
	    json_object_array_length(list) > HISTORY_BRANCHES_MAX)
		return false;
	history->branch_count = (unsigned)json_object_array_length(list);
	for (unsigned i = 0; i < history->branch_count; i++) {
		json_object *item = json_object_array_get_idx(list, i);

		if (!state_json_get_id(item, "branch", &history->branches[i].branch) ||
		    !state_json_get_number(item, "serial", &history->branches[i].serial))
			return false;
	}
	return true;
}

static json_object *lease_fields(const struct lease_claim *claim)
{
	json_object *fields = json_object_new_object();

	state_json_put_id(fields, "token", &claim->token);
	state_json_put_number(fields, "run", claim->run);
	state_json_put_id(fields, "session", &claim->session);
	state_json_put_number(fields, "epoch", claim->epoch);
	state_json_put_number(fields, "duration_ns", claim->duration);
	state_json_put_text(fields, "holder", claim->holder);
	client_names_put(fields, &claim->names);
	return fields;
}

static bool read_lease(json_object *fields, struct lease *lease)
{
	struct lease_claim *claim = &lease->claim;

	if (!state_json_get_text(fields, "holder", claim->holder, sizeof(claim->holder)))
		return false;
	claim->names = client_names_get(fields, claim->holder);
	lease->is_used = lease->is_confirmed = true;
	return state_json_get_id(fields, "token", &claim->token) &&
	       state_json_get_number(fields, "run", &claim->run) &&
	       state_json_get_id(fields, "session", &claim->session) &&
	       state_json_get_number(fields, "epoch", &claim->epoch) &&
	       state_json_get_number(fields, "duration_ns", &claim->duration);
}

json_object *history_fields(const struct history *history)
{
	json_object *fields = state_json_create();
	json_object *leases = json_object_new_array();

	state_json_put_id(fields, "boot", &history->boot);
	state_json_put_number(fields, "clean", history->is_clean);
	state_json_put_number(fields, "size", history->stamp.size);
	state_json_put_number(fields, "modified_ns", history->stamp.modified);
	state_json_put_id(fields, "cache", &history->cache);
	state_json_put_number(fields, "epoch", history->writers.epoch);
	state_json_put_number(fields, "damaged_epoch", history->writers.damaged_epoch);
	for (unsigned i = 0; i < history->writers.count; i++)
		if (history->writers.leases[i].displaced_by == 0)
			json_object_array_add(leases,
					      lease_fields(&history->writers.leases[i].claim));
	json_object_object_add(fields, "leases", leases);
	state_json_put_number(fields, "synced_ns", history->synced_time);
	json_object_object_add(fields, "branches", branch_list(history));
	return fields;
}

static bool read_writers(json_object *fields, struct lease_table *writers)
{
	json_object *leases = json_object_object_get(fields, "leases");

	if (!json_object_is_type(leases, json_type_array) ||
	    json_object_array_length(leases) > WRITERS_MAX)
		return false;
	writers->count = (unsigned)json_object_array_length(leases);
	for (unsigned i = 0; i < writers->count; i++)
		if (!read_lease(json_object_array_get_idx(leases, i), &writers->leases[i]))
			return false;
	return state_json_get_number(fields, "epoch", &writers->epoch) &&
	       state_json_get_number(fields, "damaged_epoch", &writers->damaged_epoch);
}

static bool read_history(json_object *fields, struct history *history)
{
	uint64_t clean;

	if (!state_json_get_number(fields, "clean", &clean))
		return false;
	history->is_clean = clean == 1;
	state_json_get_number(fields, "synced_ns", &history->synced_time);
	return state_json_get_id(fields, "boot", &history->boot) &&
	       state_json_get_number(fields, "size", &history->stamp.size) &&
	       state_json_get_number(fields, "modified_ns", &history->stamp.modified) &&
	       state_json_get_id(fields, "cache", &history->cache) &&
	       read_writers(fields, &history->writers) && read_branches(fields, history);
}

int history_load(struct history *history, const struct state_file *file, const struct id *boot,
		 struct error *error)
{
	json_object *fields;
	int err = state_json_load(file, &fields, error);

	if (err == 0 && fields != NULL && !read_history(fields, history))
		err = state_json_damaged(file, error);
	json_object_put(fields);
	if (err < 0)
		return err;
	if (!history->is_clean && !id_equal(&history->boot, boot))
		history->cache = id_random();
	history->boot = *boot;
	history->is_clean = false;
	return 0;
}
