#include "server/daemon/lookup.h"

#include <string.h>

#include "common/base/log.h"

static bool is_visible(const struct export *export, const struct conn *conn)
{
	return export_is_serving(export) && export_access_grade(export, conn) != ACCESS_NONE;
}

/* For an export that may not be served now. */
static bool may_name(const struct export_entry *entry, const struct conn *conn)
{
	if (entry->export != NULL)
		return is_visible(entry->export, conn);
	return access_grade(&entry->settings->access, conn->identity, &conn->info.peer) !=
	       ACCESS_NONE;
}

/* The first export after `name`, in byte order, that this client may open. */
static const struct export *next_visible(const struct list *table, const struct conn *conn,
					 const char *name)
{
	const struct export *next = NULL;

	export_table_for_each(export, table)
		if (strcmp(export_name(export), name) > 0 &&
		    (next == NULL || strcmp(export_name(export), export_name(next)) < 0) &&
		    is_visible(export, conn))
			next = export;
	return next;
}

static uint32_t export_flags(const struct export *export, const struct conn *conn)
{
	const struct backend *backend = export_backend(export);
	bool may_write = export_access_grade(export, conn) == ACCESS_WRITE;
	bool reads_one_sided = pins_are_offered(export_info(export)->view.pins);
	bool writes_one_sided = reads_one_sided && may_write && backend->pinning.is_writable;

	return WIRE_EXPORT_COMPLETE | (may_write ? 0 : WIRE_EXPORT_READ_ONLY) |
	       (backend->is_rotational ? WIRE_EXPORT_ROTATIONAL : 0) |
	       (backend->is_volatile ? WIRE_EXPORT_VOLATILE : 0) |
	       (reads_one_sided ? WIRE_EXPORT_ONE_SIDED_READS : 0) |
	       (writes_one_sided ? WIRE_EXPORT_ONE_SIDED_WRITES : 0);
}

static struct wire_export export_message(const struct export *export, const struct conn *conn)
{
	const struct backend *backend = export_backend(export);
	struct wire_export message = {
		.header = wire_header(WIRE_EXPORT, export_flags(export, conn)),
		.id_copy = backend->id,
		.size = to_le64(atomic_load(&backend->size)),
		.block_bytes = to_le32(backend->block_bytes),
		.instance = export_info(export)->view.instance,
		.limits = wire_limits_of(&backend->limits),
		.id = backend->id,
	};

	text_copy(message.name, sizeof(message.name), export_name(export));
	return message;
}

/* NULL ends a list. */
static void describe(struct conn *conn, const struct export *export)
{
	struct wire_export message = {.header = wire_header(WIRE_EXPORT, 0)};

	if (export != NULL)
		message = export_message(export, conn);
	conn_send(conn, &message, sizeof(message));
}

void lookup_list(const struct list *table, struct conn *conn, const char *after)
{
	describe(conn, next_visible(table, conn, after));
}

/* The exports that a client may name, whether or not they are served yet. */
struct choices {
	unsigned count;
	char names[384]; /* as many as fit */
	size_t length;
	bool is_cut;
};

static void add_choice(struct choices *choices, const char *name)
{
	size_t room = sizeof(choices->names) - choices->length;
	const char *comma = choices->count++ > 0 ? ", " : "";

	if (choices->is_cut)
		return;
	choices->is_cut = strlen(comma) + strlen(name) + sizeof(", ...") > room;
	text_format(choices->names + choices->length, room, "%s%s", comma,
		    choices->is_cut ? "..." : name);
	choices->length = strlen(choices->names);
}

static struct choices list_choices(const struct list *table, const struct conn *conn)
{
	struct choices choices = {0};

	export_entry_for_each(entry, table)
		if (may_name(entry, conn))
			add_choice(&choices, entry->settings->name);
	return choices;
}

/* A client cannot tell an export that is denied to it from one that does not exist. */
static int refuse_lookup(const struct list *table, const struct conn *conn, const char *name,
			 struct error *error)
{
	const struct export_entry *entry = export_entry_find(table, name);
	struct choices choices = list_choices(table, conn);

	if (choices.count == 0)
		return error_set_reason(
			error, REASON_NO_SUCH_EXPORT,
			"the server has no export that this client may open; check its "
			"exports and --allow rules");
	if (name[0] == '\0' && choices.count > 1)
		return error_set_reason(
			error, REASON_EXPORT_UNNAMED,
			"the server has several exports; name one as ADDRESS/EXPORT: %s",
			choices.names);
	if (name[0] == '\0' || (entry != NULL && may_name(entry, conn)))
		return error_set_reason(
			error, REASON_SOURCE_MISSING,
			"the server cannot open the source of '%s' yet; see the server's "
			"status",
			name[0] != '\0' ? name : choices.names);
	return error_set_reason(
		error, REASON_NO_SUCH_EXPORT,
		"the server has no export '%s' that this client may open; check its --allow "
		"rules, or choose from: %s",
		name, choices.names);
}

/* The operator, unlike the client, is told that it was the rules. */
static void log_denial(const struct list *table, const struct conn *conn, const char *name)
{
	const struct export *export = export_table_find(table, name);

	if (export != NULL && export_access_grade(export, conn) == ACCESS_NONE)
		log_limited(LOG_LEVEL_WARNING,
			    "%s: the --allow rules deny %s; add a rule if it should have access",
			    name, conn->name);
}

static const struct export *find_visible(const struct list *table, const struct conn *conn,
					 const char *name)
{
	/* An unavailable export counts as a choice, since it may be the one that is meant. */
	if (name[0] == '\0')
		return list_choices(table, conn).count == 1 ? next_visible(table, conn, "") : NULL;

	const struct export *export = export_table_find(table, name);

	return export != NULL && is_visible(export, conn) ? export : NULL;
}

int lookup_export(const struct list *table, struct conn *conn, const char *name,
		  const struct export **found, struct error *error)
{
	*found = find_visible(table, conn, name);
	if (*found == NULL) {
		log_denial(table, conn, name);
		return refuse_lookup(table, conn, name, error);
	}
	describe(conn, *found);
	return 0;
}
