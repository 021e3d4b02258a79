/* The process behind an attached device: going into the background, and becoming a new binary. */
#pragma once

#include <limits.h>

#include "common/base/error.h"

struct process {
	char binary[PATH_MAX]; /* where this one was at the start, and where its successor will be
				*/
	char **arguments;
	int parent_fd; /* while a parent waits to hear that we are ready */
};

/* What a program passes to its successor. */
struct handover {
	char device[64];
	int lockfile_fd;
	int handover_fd; /* may be -1 */
};

/* Before the arguments are parsed, which reorders them. argv[0] is the command's name. */
void process_init(struct process *process, int argc, char **argv);

/* Gives the successor --NAME=VALUE, in place of what this program was given. */
void process_set_option(struct process *process, const char *name, const char *value);

/* Before threads and RDMA. Returns in a child; the parent exits once that is ready, or as it does.
 */
int process_fork(struct process *process, struct error *error);
/* Lets go of the terminal and stdio, logs to syslog from now on, and dismisses the parent. */
void process_enter_background(struct process *process);

/* Before threads. Whether this program is the successor of another. */
bool process_inherit(struct handover *handover);
/* Blocks, to see whether the binary runs at all. */
int process_check_successor(const struct process *process, struct error *error);
/* Keeps the process id. */
_Noreturn void process_replace(const struct process *process, const struct handover *handover);
