/*
 * A loop inside somebody else's program. It uses epoll, so that any thread may take a turn while
 * no other does, and so that it has a descriptor for another event loop to watch.
 */
#pragma once

#include "common/loop/loop.h"

int loop_create_embedded(struct loop **loop, struct error *error);
/* Readable when a watch is ready or a task is posted. It does not tell of other tasks or timers. */
int loop_fd(struct loop *loop);
/* Whether the next turn has tasks to run, whatever the descriptor says. */
bool loop_has_tasks(struct loop *loop);

/* One turn, which sleeps until `deadline` at most. 0 means not at all. */
void loop_turn_until(struct loop *loop, uint64_t deadline);
/* A turn that makes no system call to look at the watches. The caller's work goes in between. */
void loop_begin_turn(struct loop *loop);
void loop_end_turn(struct loop *loop);

/* Turns until every job is done, and ends the blocking pool's threads. */
void loop_drain(struct loop *loop);
