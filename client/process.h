/* The client's process: going into the background, and running a new binary. */
#pragma once

#include <limits.h>

#include "common/cli/options.h"

struct process {
	char binary[PATH_MAX]; /* the path that we were started from; the successor's too */
	char **arguments;      /* [1] is the command's name */
	int parent_fd;         /* while a parent waits to hear that we are ready */
};

enum {
	HANDOVER_SOCKETS_MAX = 80
};

/* What a program passes to its successor. The descriptors stay open across the exec. */
struct handover {
	char subject[96]; /* for `attach`, the device's path */
	int lockfile_fd;  /* may be -1 */
	unsigned socket_count;
	int socket_fds[HANDOVER_SOCKETS_MAX];
	unsigned socket_flags[HANDOVER_SOCKETS_MAX]; /* the first socket has none */
};

/* Before the arguments are parsed, which reorders them. argv[0] is the command's name. */
void process_init(struct process *process, int argc, char **argv);

/* Gives the successor --NAME=VALUE, in place of what this program was given. */
void process_set_option(struct process *process, const char *name, const char *value);

/* Gives the successor `words` as its operands, in place of `given`, which the parser found. */
void process_set_operands(struct process *process, struct operands given, struct operands words);

/*
 * Call it before any thread or RDMA resource exists. It returns in a child. The parent exits with 0
 * when the child enters the background, or with the child's status if that ends first.
 */
int process_fork(struct process *process, struct error *error);
/* Leaves the terminal, closes stdio, logs to syslog from now on, and lets the parent exit. */
void process_enter_background(struct process *process);

/* Call it before any thread starts. Returns whether this program is a successor. */
bool process_inherit(struct handover *handover);
/* Blocks. Checks that the binary runs at all. */
int process_check_successor(const struct process *process, struct error *error);
/* Keeps the process id. */
_Noreturn void process_replace(const struct process *process, const struct handover *handover);
