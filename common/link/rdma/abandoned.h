/*
 * iWARP connects that we have given up. The kernel cannot cancel one, so it keeps its thread and
 * its pinned memory until TCP gives up, minutes later. The list is for the whole process.
 */
#pragma once

#include <sys/socket.h>

#include "common/base/list.h"

struct abandoned {
	struct list node;
	const struct sockaddr_storage *peer; /* NULL unless it has been added */
	uint64_t since;
};

void abandoned_add(struct abandoned *connect, const struct sockaddr_storage *peer, uint64_t now);
void abandoned_remove(struct abandoned *connect);

/* On a card, exit() and execve() wait for these too. */
bool abandoned_connects_exist(void);

/* How long a new connect to that host must wait, so that only a few such ever pile up. */
uint64_t abandoned_backoff(const struct sockaddr_storage *peer, uint64_t now);
