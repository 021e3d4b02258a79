#include "common/link/rdma/port_mapper.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
	PORT_MAPPER_PORT = 3935
};

/* A line begins "SLOT: ADDRESS:PORT", in hex. */
static bool is_mappers_socket(const char *line)
{
	const char *slot_end = strchr(line, ':');
	const char *port = slot_end != NULL ? strchr(slot_end + 1, ':') : NULL;

	return port != NULL && strtoul(port + 1, NULL, 16) == PORT_MAPPER_PORT;
}

/* Its socket shows even where its process does not, as in a container. */
bool port_mapper_runs(void)
{
	FILE *sockets = fopen("/proc/net/udp", "re");
	char line[256];
	bool is_found = false;

	if (sockets == NULL)
		return false;
	while (!is_found && fgets(line, sizeof(line), sockets) != NULL)
		is_found = is_mappers_socket(line);
	fclose(sockets);
	return is_found;
}
