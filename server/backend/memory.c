/* memory:SIZE as a source. It is a tmpfs file with no name. */
#include "server/backend/source.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>

#include "common/base/quantity.h"
#include "server/backend/file.h"
#include "server/backend/ram.h"

static int parse_size(const struct backend_settings *settings, uint64_t *size, struct error *error)
{
	int err = size_parse(source_memory_size(settings->source), size, error);

	if (err == 0 && *size == 0)
		return error_set(error, -EINVAL, "it would be empty; give a size such as 1G");
	return err;
}

static int memory_check(const struct backend_settings *settings, struct error *error)
{
	uint64_t size;

	return parse_size(settings, &size, error);
}

static int memory_open(struct source *source, const struct backend_settings *settings,
		       struct error *error)
{
	uint64_t size;
	int err = parse_size(settings, &size, error);

	if (err < 0)
		return err;
	source->kind = SOURCE_MEMORY;
	source->backend.size = size;
	source->fd = memfd_create("rdma-nbd", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	/* With the seal, its mapping can never raise SIGBUS. */
	if (source->fd < 0 || fcntl(source->fd, F_ADD_SEALS, F_SEAL_SHRINK) != 0)
		return error_set(error, -errno, "%s; check 'ulimit -n' and the seccomp profile",
				 strerror(errno));
	return ram_allocate(source, size, error);
}

/* Its contents are new each time, so its identity is too, even with --id. */
static int memory_identify(struct source *source, const char *chosen_id, struct error *error)
{
	source->backend.id = id_random();
	source->backend.is_volatile = true;
	return 0;
}

const struct source_type memory_source_type = {
	.matches = source_is_memory,
	.check = memory_check,
	.open = memory_open,
	.identify = memory_identify,
	.measure = file_measure,
};
