/* What a peer may do before it opens an export: agree on a version, authenticate, and look around.
 */
#include <inttypes.h>
#include <string.h>

#include "common/base/log.h"
#include "server/session/peer.h"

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

int visit_hello(struct peer *peer, const void *message, size_t size, struct error *error)
{
	const struct keyring *keyring = peer->server->settings.keyring;
	struct wire_hello answer = {
		.header = wire_header(WIRE_HELLO,
				      WIRE_HELLO_SELF_TEST |
					      (keyring != NULL ? WIRE_HELLO_AUTHENTICATE : 0)),
		.lowest_version = to_le32(WIRE_VERSION),
		.highest_version = to_le32(WIRE_VERSION),
	};
	int err = check_hello(message, keyring != NULL, error);

	if (err == 0 && keyring != NULL)
		err = handshake_create(keyring, HANDSHAKE_SERVER, &peer->msgs.handshake, error);
	if (err < 0)
		return err;
	ctrl_msg_send(&peer->msgs, &answer, sizeof(answer));
	peer_enter(peer, keyring != NULL ? PEER_AUTHENTICATING : PEER_VISITING);
	return 0;
}

int visit_tls(struct peer *peer, const void *message, size_t size, struct error *error)
{
	const struct handshake *handshake = peer->msgs.handshake;
	int err = ctrl_msg_authenticate(&peer->msgs, message, size, error);

	if (err == 0 && handshake_is_done(handshake)) {
		text_copy(peer->identity, sizeof(peer->identity), handshake_identity(handshake));
		text_append(peer->claim.holder, sizeof(peer->claim.holder), " as %s",
			    peer->identity);
		peer_enter(peer, PEER_VISITING);
	}
	return err;
}

static void on_test_failed(void *peer, int code, const struct error *error)
{
	peer_dismiss(peer, code, error);
}

int visit_test(struct peer *peer, const void *message, size_t size, struct error *error)
{
	const struct wire_test *request = message;
	int err = peer->self_test == NULL ? self_test_check_request(request, error)
					  : wire_violation(error, "a second self-test");

	if (err == 0)
		err = budget_take_scratch(&peer->account, from_le32(request->bytes), error);
	if (err == 0)
		peer->self_test = self_test_answer(
			&(struct self_test_setup){&peer->msgs, on_test_failed, peer}, request);
	return err;
}

int visit_test_written(struct peer *peer, const void *message, size_t size, struct error *error)
{
	if (peer->self_test == NULL)
		return wire_violation(error, "a message out of turn");
	return self_test_receive(peer->self_test, WIRE_TEST_WRITTEN, message, error);
}

enum access_grade visit_grade(const struct peer *peer, const struct export *export)
{
	enum access_grade grade = access_grade(&export->access, peer->identity, &peer->info.peer);

	return grade == ACCESS_WRITE && export->is_read_only ? ACCESS_READ : grade;
}

/* The first export after `name`, in byte order, that this peer may open. */
static struct export *next_visible(const struct peer *peer, const char *name)
{
	struct export *next = NULL;

	list_for_each(export, &peer->server->exports, struct export, node)
		if (export->state == EXPORT_SERVING && strcmp(export->name, name) > 0 &&
		    (next == NULL || strcmp(export->name, next->name) < 0) &&
		    visit_grade(peer, export) != ACCESS_NONE)
			next = export;
	return next;
}

static uint32_t export_flags(const struct peer *peer, const struct export *export)
{
	const struct store *store = export->store;
	bool may_write = visit_grade(peer, export) == ACCESS_WRITE;
	bool has_window = store->window.base != NULL;

	return WIRE_EXPORT_INSTANCE | (may_write ? 0 : WIRE_EXPORT_READ_ONLY) |
	       (store->is_rotational ? WIRE_EXPORT_ROTATIONAL : 0) |
	       (store->is_volatile ? WIRE_EXPORT_VOLATILE : 0) |
	       (has_window ? WIRE_EXPORT_ONE_SIDED_READS : 0) |
	       (has_window && may_write && store->window.is_writable ? WIRE_EXPORT_ONE_SIDED_WRITES
								     : 0);
}

/* NULL ends a list. */
static void describe(struct peer *peer, const struct export *export)
{
	struct wire_export answer = {.header = wire_header(WIRE_EXPORT, 0)};

	if (export != NULL) {
		answer.header.flags = to_le32(export_flags(peer, export) | WIRE_EXPORT_LIMITS);
		answer.id = export->store->id;
		answer.size = to_le64(atomic_load(&export->store->size));
		answer.block_bytes = to_le32(export->store->block_bytes);
		text_copy(answer.name, sizeof(answer.name), export->name);
	}

	struct wire_export_with_limits message = {.export = answer};

	if (export != NULL) {
		message.instance = export->instance;
		message.limits = wire_limits_of(&export->store->limits);
	}
	ctrl_msg_send(&peer->msgs, &message, sizeof(message));
}

int visit_list(struct peer *peer, const void *message, size_t size, struct error *error)
{
	const struct wire_name *after = message;

	describe(peer, next_visible(peer, after->name));
	return 0;
}

static bool may_open_absent(const struct peer *peer, const struct absent_export *absent)
{
	return access_grade(&absent->settings.access, peer->identity, &peer->info.peer) !=
	       ACCESS_NONE;
}

/* The exports that a peer may name, whether or not they are served yet. */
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

static struct choices list_choices(const struct peer *peer)
{
	struct choices choices = {0};

	list_for_each(export, &peer->server->exports, struct export, node)
		if (export->state == EXPORT_SERVING && visit_grade(peer, export) != ACCESS_NONE)
			add_choice(&choices, export->name);
	list_for_each(absent, &peer->server->absent_exports, struct absent_export, node)
		if (may_open_absent(peer, absent))
			add_choice(&choices, absent->settings.name);
	return choices;
}

/* Says the same of an export that is denied as of one that is missing. */
static int refuse_lookup(const struct peer *peer, const char *name, struct error *error)
{
	const struct absent_export *absent = server_find_absent(peer->server, name);
	struct choices choices = list_choices(peer);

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
	if (name[0] == '\0' || (absent != NULL && may_open_absent(peer, absent)))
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
static void log_denial(const struct peer *peer, const char *name)
{
	const struct export *export = server_find_export(peer->server, name);

	if (export != NULL && visit_grade(peer, export) == ACCESS_NONE)
		log_limited(LOG_LEVEL_WARNING,
			    "%s: the --allow rules deny %s; add a rule if it should have access",
			    name, peer_name(peer));
}

static struct export *find_visible(const struct peer *peer, const char *name)
{
	struct export *export =
		name[0] != '\0' ? server_find_export(peer->server, name) : next_visible(peer, "");

	if (export == NULL || export->state != EXPORT_SERVING ||
	    visit_grade(peer, export) == ACCESS_NONE)
		return NULL;
	/* With no name, the one that is absent may be the one that is meant. */
	return name[0] != '\0' || list_choices(peer).count == 1 ? export : NULL;
}

int visit_lookup(struct peer *peer, const void *message, size_t size, struct error *error)
{
	const struct wire_name *lookup = message;
	const struct export *export = find_visible(peer, lookup->name);

	if (export == NULL) {
		log_denial(peer, lookup->name);
		return refuse_lookup(peer, lookup->name, error);
	}
	text_copy(peer->chosen_name, sizeof(peer->chosen_name), export->name);
	peer->chosen_instance = export->instance;
	describe(peer, export);
	return 0;
}
