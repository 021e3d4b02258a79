/*
 * Tells one source from another by facts that outlast a reboot, which device numbers do not. Their
 * text is a format: if it changed, clients that wait through an upgrade would fail.
 */
#pragma once

#include "server/backend/source.h"

struct identity_facts {
	char text[1024];
	bool is_stable;   /* the text tells this source from any other at the same path */
	bool is_volatile; /* a reboot empties it */
};

/* Adds the facts of an inode. */
void identity_describe_file(int fd, struct identity_facts *facts);
/* Sets the backend's id, source_id and is_volatile. `chosen_id` is --id, or NULL. */
int identity_from_facts(struct source *source, const struct identity_facts *facts,
			const char *chosen_id, struct error *error);
