#include "client/slips.h"

#include <fnmatch.h>
#include <string.h>

#include "common/cli/service.h"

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

int slips_parse_target(const char *text, const struct address *server, struct target *target,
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

int slips_parse_address(const char *command, const char *text, struct address *address,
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
