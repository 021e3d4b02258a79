/* RDMA's numbers as sentences. Each function fills `error` and returns the code to go with it. */
#pragma once

#include "common/link/link.h"
#include "common/link/rdma/cm.h"

#define SOFT_ROCE_ADVICE "'modprobe rdma_rxe' and 'rdma link add rxe0 type rxe netdev %s'"

/* The code of the call that has just failed. Some providers fail without setting errno. */
static inline int verbs_errno(void)
{
	return errno > 0 ? -errno : -EIO;
}

/* Before each use of RDMA, so that a later refusal can be traced to a change of user. */
void strerror_note_credentials(void);
/* `action` follows "cannot". */
int strerror_call(int err, const char *action, struct error *error);

/* The libraries did not start: finds the device, module, device node or provider that is missing.
 */
int strerror_unusable_host(int err, struct error *error);

/* librdmacm has bound an id, but given it no device. */
int strerror_zero_guid(struct error *error);

/* Whether any device speaks iWARP, whose ports are TCP's own. */
bool host_has_iwarp(void);

int strerror_bind(int err, const struct sockaddr_storage *address, struct error *error);
int strerror_resolution(int err, const struct link_route *route, struct error *error);
int strerror_address_error(int status, const struct link_route *route, struct error *error);
/* For rdma_connect() itself. */
int strerror_connect(int err, const struct link_info *info, struct error *error);
int strerror_cm_event(const struct cm_event *event, const struct link_info *info,
		      struct error *error);
int strerror_async_event(enum ibv_event_type type, const struct link_info *info,
			 struct error *error);
/* Uses only the fields that are valid on error. `request` says what had been posted. */
int strerror_completion(const struct ibv_wc *completion, const char *request,
			const struct link_info *info, struct error *error);

/* Logs the failure, if any, of a verb that destroys something. */
void report_release(int result, const char *object);
