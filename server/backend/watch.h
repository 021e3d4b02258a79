/*
 * Notices that another program opens a source. The kernel queues the event before that open()
 * returns, and so before the program can drop a page.
 */
#pragma once

#include "server/backend/source.h"

/* From any thread, when the source is opened. The rest are the operations of backend.h. */
int watch_prepare(const struct source *source, struct error *error);

int watch_source(struct backend *backend, struct loop *loop, struct task *opened,
		 struct error *error);
void unwatch_source(struct backend *backend, bool is_last);
bool source_may_have_been_opened(struct backend *backend);
