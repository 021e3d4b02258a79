/* Attached devices whose client has died. Blocks, and finds none unless root asks. */
#pragma once

#include "client/device/device.h"

struct orphan {
	struct device device;
	struct device_name name;
	struct id export;
	uint64_t size;
	struct error advice;
};

/* Returns how many there are, in a list to be freed. Not for a device's own client. */
size_t orphans_find(struct orphan **orphans);
