#include "client/daemon/targets.h"

#include <fnmatch.h>
#include <string.h>

/* No host name ends like these, since none is a top-level domain. */
#define IMAGE_NAME "*.@(img|raw|iso|qcow2|vmdk|vhd|vhdx|vdi)"

static bool matches(const char *pattern, const char *text)
{
	return fnmatch(pattern, text, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

/* An export is named after its file, unless the server gives it another name. */
static int suggest_target(const char *text, const char *fault, const char *server, const char *file,
			  struct error *error)
{
	char target[sizeof(struct address_text) + EXPORT_NAME_BYTES];

	text_format(target, sizeof(target), "%s/%s", server, basename(file));
	return error_set(error, -EINVAL,
			 "'%.200s' %s; write the server and the export's name as one word, like %s "
			 "('list' shows the names)",
			 text, fault, shell_word(target).text);
}

static int explain_path(const char *text, const char *server, struct error *error)
{
	if (matches("/dev/@(nbd|ublkb)+([0-9])", text))
		return error_set(error, -EINVAL,
				 "'%.200s' is a device, not a target; to choose it, give 'attach' "
				 "--device %.200s",
				 text, text);
	if (matches("*.sock?(et)", text))
		return error_set(error, -EINVAL,
				 "'%.200s' is a socket, not a target; give 'serve' --socket %s",
				 text, shell_word(text).text);
	return suggest_target(text, "is a path, not a target", server, text, error);
}

/* Detects HOST:FILE, as scp and NFS take it, but not a bad port or a bare IPv6 address. */
static int explain_colon(const char *text, int err, struct error *error)
{
	const char *colon = strrchr(text, ':');
	char server[sizeof(struct address_text)];
	struct address address;
	struct error ignored;

	if (colon == NULL || matches("@(|[-+0-9]*([0-9])|+([0-9])/*|//*)", colon + 1))
		return err;
	text_format(server, sizeof(server), "%.*s", (int)(colon - text), text);
	if (address_parse(server, &address, &ignored) < 0)
		return err;
	return suggest_target(text, "has a colon that no port follows", server, colon + 1, error);
}

int target_parse_with_hints(const char *text, const struct address *server, struct target *target,
			    struct error *error)
{
	struct address_text host = {"HOST"};

	if (server != NULL)
		host = address_text(server);
	if (matches("@(/|./|../)*", text))
		return explain_path(text, host.text, error);
	/* A host that really has such a name can be given with its scheme or port. */
	if (strpbrk(text, ":/") == NULL && matches(IMAGE_NAME, text))
		return suggest_target(text, "is a file's name, not a server's", host.text, text,
				      error);

	int err = target_parse(text, target, error);

	return err < 0 ? explain_colon(text, err, error) : 0;
}

int address_parse_with_hints(const char *command, const char *text, struct address *address,
			     struct error *error)
{
	struct target target;
	struct error ignored;
	int err = address_parse(text, address, error);

	if (err == 0 || target_parse(text, &target, &ignored) < 0)
		return err;
	return error_set(error, err,
			 "'%s' takes a server, not one of its exports; run 'rdma-nbd-client %s %s'",
			 command, command, shell_word(address_text(&target.address).text).text);
}

static bool may_be_export_name(const struct client_settings *settings, unsigned index)
{
	const char *word = settings->target_words.values[index];

	for (unsigned i = 0; i < settings->target_count; i++)
		if (settings->targets[i].export_name[0] != '\0')
			return false;
	return settings->target_count > 1 && strchr(word, ':') == NULL &&
	       !matches("+([0-9]).+([0-9]).+([0-9]).+([0-9])", word);
}

static int refuse_word(const struct client_settings *settings, unsigned index, const char *fault,
		       struct error *error)
{
	const char *word = settings->target_words.values[index];
	struct address_text server = address_text(&settings->targets[index == 0].address);

	return suggest_target(word, fault, server.text, word, error);
}

int targets_check_answers(const struct client_settings *settings, struct client_session *session,
			  struct error *error)
{
	struct client_session_status status = client_session_status(session);

	/* A path learns the export's name from its server's answer. */
	for (unsigned i = 0; i < min_u64(status.path_count, settings->target_count); i++)
		if (may_be_export_name(settings, i) && status.paths[i].export_name[0] == '\0')
			return refuse_word(
				settings, i,
				"does not answer as a server, and no target names an export",
				error);
	return 0;
}

int targets_check_takeover(const struct client_settings *settings, struct error *error)
{
	for (unsigned i = settings->target_count; settings->is_takeover && i-- > 0;)
		if (may_be_export_name(settings, i))
			return refuse_word(
				settings, i,
				"may be a server or an export, and a takeover must be sure", error);
	return 0;
}

struct look_up {
	const char *name; /* empty for the only export */
	struct listed_export *found;
	unsigned match_count;
};

static void on_listed(void *context, const struct wire_export *export)
{
	struct look_up *look_up = context;

	if (look_up->name[0] != '\0' && strcmp(look_up->name, export->name) != 0)
		return;
	look_up->match_count++;
	text_copy(look_up->found->name, EXPORT_NAME_BYTES, export->name);
	look_up->found->id = export->id;
	look_up->found->is_read_only = wire_has_flag(&export->header, WIRE_EXPORT_READ_ONLY);
}

int target_look_up(const struct client_settings *settings, unsigned index,
		   struct listed_export *found, struct error *error)
{
	const struct target *target = &settings->targets[index];
	struct look_up look_up = {.name = target->export_name, .found = found};
	int err = route_list(&settings->route, &target->address, 0, on_listed, &look_up, error);

	if (err < 0 || look_up.match_count == 1)
		return err;
	return error_set(error, -ENOENT,
			 "%s does not lead to an export that this client may open; see 'list', and "
			 "the server's --allow",
			 settings->target_words.values[index]);
}
