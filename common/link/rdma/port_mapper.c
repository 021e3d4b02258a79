#include "common/link/rdma/port_mapper.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	PORT_MAPPER_PORT = 3935,
	SOCKET_LINE_BYTES = 128, /* the kernel pads each to this */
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
	int sockets = open("/proc/net/udp", O_RDONLY | O_CLOEXEC);
	char line[SOCKET_LINE_BYTES + 1] = "";
	bool is_found = false;

	if (sockets < 0)
		return false;
	while (!is_found && read(sockets, line, SOCKET_LINE_BYTES) == SOCKET_LINE_BYTES)
		is_found = is_mappers_socket(line);
	close(sockets);
	return is_found;
}
