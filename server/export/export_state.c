#include "server/export/export_state.h"

#include <string.h>

#include "common/report.h"

struct checkpoint export_state_latest(const struct export_state *state)
{
	return state->branch_count > 0 ? state->branches[state->branch_count - 1]
				       : (struct checkpoint){0};
}

void export_state_advance(struct export_state *state, const struct id *instance)
{
	struct checkpoint latest = export_state_latest(state);

	if (id_equal(&latest.branch, instance))
		state->branch_count--;
	else if (state->branch_count == EXPORT_STATE_BRANCHES_MAX)
		memmove(state->branches, state->branches + 1,
			--state->branch_count * sizeof(latest));
	state->branches[state->branch_count++] = (struct checkpoint){*instance, latest.serial + 1};
}

bool export_state_includes(const struct export_state *state, const struct checkpoint *checkpoint)
{
	for (unsigned i = 0; i < state->branch_count; i++)
		if (id_equal(&state->branches[i].branch, &checkpoint->branch))
			return checkpoint->serial <= state->branches[i].serial;
	return !id_is_set(&checkpoint->branch);
}

static json_object *branch_list(const struct export_state *state)
{
	json_object *list = json_object_new_array();

	for (unsigned i = 0; i < state->branch_count; i++) {
		json_object *fields = json_object_new_object();

		state_json_put_id(fields, "branch", &state->branches[i].branch);
		state_json_put_number(fields, "serial", state->branches[i].serial);
		json_object_array_add(list, fields);
	}
	return list;
}

/* A file that release 0.1.0 wrote has none. */
static bool read_branches(json_object *fields, struct export_state *state)
{
	json_object *list = json_object_object_get(fields, "branches");

	if (list == NULL)
		return true;
	if (!json_object_is_type(list, json_type_array) ||
	    json_object_array_length(list) > EXPORT_STATE_BRANCHES_MAX)
		return false;
	state->branch_count = (unsigned)json_object_array_length(list);
	for (unsigned i = 0; i < state->branch_count; i++) {
		json_object *item = json_object_array_get_idx(list, i);

		if (!state_json_get_id(item, "branch", &state->branches[i].branch) ||
		    !state_json_get_number(item, "serial", &state->branches[i].serial))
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

json_object *export_state_fields(const struct export_state *state)
{
	json_object *fields = state_json_create();
	json_object *leases = json_object_new_array();

	state_json_put_id(fields, "boot", &state->boot);
	state_json_put_number(fields, "clean", state->is_clean);
	/* Release 0.2.0 takes a file without these two for damaged. */
	state_json_put_number(fields, "size", 0);
	state_json_put_number(fields, "modified_ns", 0);
	state_json_put_number(fields, "foreign_header", state->is_header_foreign);
	state_json_put_id(fields, "cache", &state->cache);
	state_json_put_number(fields, "epoch", state->writers.epoch);
	state_json_put_number(fields, "damaged_epoch", state->writers.damaged_epoch);
	state_json_put_number(fields, "admissions", state->writers.admissions);
	for (unsigned i = 0; i < state->writers.count; i++)
		if (state->writers.leases[i].displaced_by == 0)
			json_object_array_add(leases,
					      lease_fields(&state->writers.leases[i].claim));
	json_object_object_add(fields, "leases", leases);
	json_object_object_add(fields, "branches", branch_list(state));
	history_put(fields, &state->history);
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
	/* A file that release 0.2.0 wrote has none. */
	state_json_get_number(fields, "admissions", &writers->admissions);
	return state_json_get_number(fields, "epoch", &writers->epoch) &&
	       state_json_get_number(fields, "damaged_epoch", &writers->damaged_epoch);
}

static bool read_state(json_object *fields, struct export_state *state)
{
	uint64_t clean;

	if (!state_json_get_number(fields, "clean", &clean))
		return false;
	state->is_clean = clean == 1;
	state->is_header_foreign = report_number(fields, "foreign_header") == 1;
	return state_json_get_id(fields, "boot", &state->boot) &&
	       state_json_get_id(fields, "cache", &state->cache) &&
	       read_writers(fields, &state->writers) && read_branches(fields, state) &&
	       history_get(fields, &state->history);
}

int export_state_load(struct export_state *state, const struct state_file *file,
		      const struct id *boot, struct error *error)
{
	json_object *fields;
	int err = state_json_load(file, &fields, error);

	state->is_header_foreign = true;
	if (err == 0 && fields != NULL && !read_state(fields, state))
		err = state_json_damaged(file, error);
	json_object_put(fields);
	if (err < 0)
		return err;
	if (!state->is_clean && !id_equal(&state->boot, boot))
		state->cache = id_random();
	state->boot = *boot;
	return 0;
}
