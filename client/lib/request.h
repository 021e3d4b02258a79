/* Checks a caller's request, and turns it into a disk operation. */
#pragma once

#include "client/lib/call.h"
#include "client/session/volume.h"

/* All but the limit on its length, which the calls that wait do not have. */
int request_check(const struct rdma_nbd_request *request, const struct volume *volume,
		  struct error *error);
/* For one that has been checked, and is no longer than RDMA_NBD_LENGTH_MAX. Leaves op->done. */
void request_to_op(const struct rdma_nbd_request *request, struct disk_op *op);
/* Puts the sentence for its result into `error`. `cause` is the session's failure, or NULL. */
int request_explain(const struct rdma_nbd_request *request, const char *cause, struct error *error);
