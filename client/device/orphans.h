/* Attached devices whose client has died. Only root can find them. */
#pragma once

#include "client/device/names.h"

struct orphan {
	struct device device;
	struct device_name name;
	struct id export;
	bool is_writer;
	uint64_t size;
	struct error advice;
};

/* Blocks until each client that has been killed is gone, for a few seconds at most. */
void orphans_await_killed_clients(void);
/* Blocks. Returns their number, and an array to be freed. A device's client must not call it. */
size_t orphans_find(struct orphan **orphans);
