/* Targets as people type them: hints for common mistakes, and checks that they lead where meant. */
#pragma once

#include "client/daemon/settings.h"

/* Like target_parse(). `server` is the first target's address, or NULL if this is the first. */
int target_parse_with_hints(const char *text, const struct address *server, struct target *target,
			    struct error *error);
/* Like address_parse(), for a command that is about a whole server. */
int address_parse_with_hints(const char *command, const char *text, struct address *address,
			     struct error *error);

/*
 * `HOST EXPORT` is two targets, of which the first leads to the server's only export, whatever its
 * name. So if no target names an export, one that could be such a name must answer as a server.
 */
int targets_check_answers(const struct client_settings *settings, struct client_session *session,
			  struct error *error);
/* A takeover cannot be undone, so it refuses such a target outright, before connecting. */
int targets_check_takeover(const struct client_settings *settings, struct error *error);

struct listed_export {
	char name[EXPORT_NAME_BYTES];
	struct id id;
	bool is_read_only; /* for this client */
};

/* Blocks. Connects with the settings' key, and finds a target's export without opening it. */
int target_look_up(const struct client_settings *settings, unsigned index,
		   struct listed_export *found, struct error *error);
