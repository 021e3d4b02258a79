#include "server/session/client_names.h"

#include <string.h>

void client_names_take_host(struct client_names *names, const char *name)
{
	const char *pid = strstr(name, " (pid ");

	text_format(names->host, sizeof(names->host), "%.*s",
		    (int)(pid != NULL ? (size_t)(pid - name) : strlen(name)), name);
}

void client_names_put(json_object *fields, const struct client_names *names)
{
	state_json_put_text(fields, "host", names->host);
	state_json_put_text(fields, "address", names->address);
	state_json_put_text(fields, "identity", names->identity);
}

/* "HOST (pid N) at ADDRESS as IDENTITY", where the identity is the whole rest, or is left out. */
static struct client_names split_description(const char *description)
{
	struct client_names names = {0};
	const char *address = strstr(description, ") at ");

	client_names_take_host(&names, description);
	if (address == NULL)
		return names;
	address += strlen(") at ");

	const char *end = strchrnul(address, ' ');

	text_format(names.address, sizeof(names.address), "%.*s", (int)(end - address), address);
	if (strncmp(end, " as ", strlen(" as ")) == 0)
		text_copy(names.identity, sizeof(names.identity), end + strlen(" as "));
	return names;
}

struct client_names client_names_get(json_object *fields, const char *description)
{
	struct client_names names = {0};

	if (!state_json_get_text(fields, "address", names.address, sizeof(names.address)))
		return split_description(description);
	state_json_get_text(fields, "host", names.host, sizeof(names.host));
	state_json_get_text(fields, "identity", names.identity, sizeof(names.identity));
	return names;
}
