/*
 * A restart replaces the client's program with a new binary, in the same process. To the server,
 * the successor is a client that was killed and has come back.
 */
#pragma once

#include "client/client.h"
#include "client/process.h"

/* The requests that wait for the decision to restart. Starts zeroed. */
struct restart_requests {
	bool is_pending;
	unsigned call_count;
	struct control_call *calls[CONTROL_WORKING_CALLS_MAX];
};

/* `call` is NULL for a signal. */
void restart_requests_add(struct restart_requests *requests, struct control_call *call);
/* Answers them all. A NULL refusal means that the restart begins. */
void restart_requests_answer(struct restart_requests *requests, const struct error *refusal);

/* Blocks. Checks what the successor will need, as far as possible while this client serves. */
int restart_check_successor(const struct client *client, const struct process *process,
			    struct error *error);
/* On the main loop. Checks that the session allows a restart now. */
int restart_check_session(const struct client *client, struct error *error);

/* Once the front end has stopped serving: ends the workers, and runs the successor. */
_Noreturn void restart_exec(struct client *client, struct process *process,
			    const struct handover *handover);
