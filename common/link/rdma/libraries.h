/* Which RDMA libraries we were built with, and which are loaded. */
#pragma once

#include <stdbool.h>

#define MIXED_LIBRARIES_ADVICE                                                                     \
	"two RDMA stacks are mixed here, so keep either the vendor's OFED or the distribution's "  \
	"rdma-core, and rebuild against it"

struct verbs_libraries {
	char text[320];
	bool is_mixed;
};

struct verbs_libraries verbs_libraries(void);

/* Judges by the real paths of the two libraries, such as /usr/lib/libibverbs.so.1.14.44.0. */
struct verbs_libraries verbs_libraries_judge(const char *built_version, const char *verbs_path,
					     const char *cm_path);
