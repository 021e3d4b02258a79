/* What a conn may do before it opens an export: agree on a version, authenticate, and look around.
 */
#include <inttypes.h>
#include <string.h>

#include "common/base/log.h"
#include "server/session/conn.h"

static int check_hello(const struct wire_hello *hello, bool has_keys, struct error *error)
{
	uint32_t lowest = from_le32(hello->lowest_version);
	uint32_t highest = from_le32(hello->highest_version);
	bool offers_key = wire_has_flag(&hello->header, WIRE_HELLO_AUTHENTICATE);

	if (lowest > WIRE_VERSION || highest < WIRE_VERSION)
		return error_set_reason(error, REASON_VERSION_MISMATCH,
					"the client speaks protocol version %" PRIu32
					" and the server "
					"version %d; upgrade the older one",
					lowest > WIRE_VERSION ? lowest : highest, WIRE_VERSION);
	if (has_keys && !offers_key)
		return error_set_reason(
			error, REASON_AUTH_MISMATCH,
			"the server requires a key and the client runs with --no-auth; copy "
			"the server's key file to the client, and drop --no-auth");
	if (!has_keys && offers_key)
		return error_set_reason(
			error, REASON_AUTH_MISMATCH,
			"the server runs with --no-auth and the client requires a key; give "
			"both a key, or both --no-auth");
	return 0;
}

int negotiate_hello(struct conn *conn, const void *message, size_t size, struct error *error)
{
	const struct keyring *keyring = conn->server->settings.keyring;
	struct wire_hello answer = {
		.header = wire_header(WIRE_HELLO,
				      WIRE_HELLO_SELF_TEST |
					      (keyring != NULL ? WIRE_HELLO_AUTHENTICATE : 0)),
		.lowest_version = to_le32(WIRE_VERSION),
		.highest_version = to_le32(WIRE_VERSION),
	};
	int err = check_hello(message, keyring != NULL, error);

	if (err == 0 && keyring != NULL)
		err = handshake_create(keyring, HANDSHAKE_SERVER, &conn->msgs.handshake, error);
	if (err < 0)
		return err;
	ctrl_msg_send(&conn->msgs, &answer, sizeof(answer));
	conn_enter(conn, keyring != NULL ? CONN_AUTHENTICATING : CONN_NEGOTIATING);
	return 0;
}

int negotiate_tls(struct conn *conn, const void *message, size_t size, struct error *error)
{
	const struct handshake *handshake = conn->msgs.handshake;
	int err = ctrl_msg_authenticate(&conn->msgs, message, size, error);

	if (err == 0 && handshake_is_done(handshake)) {
		text_copy(conn->identity, sizeof(conn->identity), handshake_identity(handshake));
		text_append(conn->claim.holder, sizeof(conn->claim.holder), " as %s",
			    conn->identity);
		conn_enter(conn, CONN_NEGOTIATING);
	}
	return err;
}

static void on_test_failed(void *conn, int code, const struct error *error)
{
	conn_dismiss(conn, code, error);
}

int negotiate_test(struct conn *conn, const void *message, size_t size, struct error *error)
{
	const struct wire_test *request = message;
	int err = conn->self_test == NULL ? self_test_check_request(request, error)
					  : wire_violation(error, "a second self-test");

	if (err == 0)
		err = mem_quota_take_scratch(&conn->account, from_le32(request->bytes), error);
	if (err == 0)
		conn->self_test = self_test_answer(
			&(struct self_test_setup){&conn->msgs, on_test_failed, conn}, request);
	return err;
}

int negotiate_test_written(struct conn *conn, const void *message, size_t size, struct error *error)
{
	if (conn->self_test == NULL)
		return wire_violation(error, "a message out of turn");
	return self_test_receive(conn->self_test, WIRE_TEST_WRITTEN, message, error);
}

enum access_grade conn_access_grade(const struct conn *conn, const struct export *export)
{
	enum access_grade grade = access_grade(&export->access, conn->identity, &conn->info.peer);

	return grade == ACCESS_WRITE && export->is_read_only ? ACCESS_READ : grade;
}

/* The first export after `name`, in byte order, that this conn may open. */
static struct export *next_visible(const struct conn *conn, const char *name)
{
	struct export *next = NULL;

	list_for_each(export, &conn->server->exports, struct export, node)
		if (export->state == EXPORT_SERVING && strcmp(export->name, name) > 0 &&
		    (next == NULL || strcmp(export->name, next->name) < 0) &&
		    conn_access_grade(conn, export) != ACCESS_NONE)
			next = export;
	return next;
}

static uint32_t export_flags(const struct conn *conn, const struct export *export)
{
	const struct backend *backend = export->backend;
	bool may_write = conn_access_grade(conn, export) == ACCESS_WRITE;
	bool has_window = backend->window.base != NULL;

	return WIRE_EXPORT_INSTANCE | (may_write ? 0 : WIRE_EXPORT_READ_ONLY) |
	       (backend->is_rotational ? WIRE_EXPORT_ROTATIONAL : 0) |
	       (backend->is_volatile ? WIRE_EXPORT_VOLATILE : 0) |
	       (has_window ? WIRE_EXPORT_ONE_SIDED_READS : 0) |
	       (has_window && may_write && backend->window.is_writable
			? WIRE_EXPORT_ONE_SIDED_WRITES
			: 0);
}

/* NULL ends a list. */
static void describe(struct conn *conn, const struct export *export)
{
	struct wire_export answer = {.header = wire_header(WIRE_EXPORT, 0)};

	if (export != NULL) {
		answer.header.flags = to_le32(export_flags(conn, export) | WIRE_EXPORT_LIMITS);
		answer.id = export->backend->id;
		answer.size = to_le64(atomic_load(&export->backend->size));
		answer.block_bytes = to_le32(export->backend->block_bytes);
		text_copy(answer.name, sizeof(answer.name), export->name);
	}

	struct wire_export_with_limits message = {.export = answer};

	if (export != NULL) {
		message.instance = export->instance;
		message.limits = wire_limits_of(&export->backend->limits);
	}
	ctrl_msg_send(&conn->msgs, &message, sizeof(message));
}

int negotiate_list(struct conn *conn, const void *message, size_t size, struct error *error)
{
	const struct wire_name *after = message;

	describe(conn, next_visible(conn, after->name));
	return 0;
}

static bool may_open_absent(const struct conn *conn, const struct absent_export *absent)
{
	return access_grade(&absent->settings.access, conn->identity, &conn->info.peer) !=
	       ACCESS_NONE;
}

/* The exports that a conn may name, whether or not they are served yet. */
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

static struct choices list_choices(const struct conn *conn)
{
	struct choices choices = {0};

	list_for_each(export, &conn->server->exports, struct export, node)
		if (export->state == EXPORT_SERVING &&
		    conn_access_grade(conn, export) != ACCESS_NONE)
			add_choice(&choices, export->name);
	list_for_each(absent, &conn->server->absent_exports, struct absent_export, node)
		if (may_open_absent(conn, absent))
			add_choice(&choices, absent->settings.name);
	return choices;
}

/* Says the same of an export that is denied as of one that is missing. */
static int refuse_lookup(const struct conn *conn, const char *name, struct error *error)
{
	const struct absent_export *absent = server_find_absent(conn->server, name);
	struct choices choices = list_choices(conn);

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
	if (name[0] == '\0' || (absent != NULL && may_open_absent(conn, absent)))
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

/* The operator is told what the client is not. */
static void log_denial(const struct conn *conn, const char *name)
{
	const struct export *export = server_find_export(conn->server, name);

	if (export != NULL && conn_access_grade(conn, export) == ACCESS_NONE)
		log_limited(LOG_LEVEL_WARNING,
			    "%s: the --allow rules deny %s; add a rule if it should have access",
			    name, conn_name(conn));
}

static struct export *find_visible(const struct conn *conn, const char *name)
{
	struct export *export =
		name[0] != '\0' ? server_find_export(conn->server, name) : next_visible(conn, "");

	if (export == NULL || export->state != EXPORT_SERVING ||
	    conn_access_grade(conn, export) == ACCESS_NONE)
		return NULL;
	/* With no name, the one that is absent may be the one that is meant. */
	return name[0] != '\0' || list_choices(conn).count == 1 ? export : NULL;
}

int negotiate_lookup(struct conn *conn, const void *message, size_t size, struct error *error)
{
	const struct wire_name *lookup = message;
	const struct export *export = find_visible(conn, lookup->name);

	if (export == NULL) {
		log_denial(conn, lookup->name);
		return refuse_lookup(conn, lookup->name, error);
	}
	text_copy(conn->chosen_name, sizeof(conn->chosen_name), export->name);
	conn->chosen_instance = export->instance;
	describe(conn, export);
	return 0;
}
