#include "server/backend/format.h"

#include <string.h>

#include "common/base/log.h"
#include "server/backend/transfer.h"

static const struct {
	const char *magic, *name;
} formats[] = {
	{"QFI\xfb", "qcow2"}, {"KDMV", "VMDK"},     {"# Disk DescriptorFile", "VMDK"},
	{"COWD", "VMDK"},     {"vhdxfile", "VHDX"},
};

void format_warn(const struct source *source, uint8_t *bounce)
{
	uint8_t start[32] = {0};
	size_t length = min_u64(sizeof(start), atomic_load(&source->backend.size));

	/* A failed read is not reported here: a client that reads there gets the error. */
	if (source->kind == SOURCE_MEMORY || transfer_read(source, start, 0, length, bounce) < 0)
		return;
	for (size_t i = 0; i < ARRAY_LENGTH(formats); i++)
		if (memcmp(start, formats[i].magic, strlen(formats[i].magic)) == 0)
			log_warning(
				"%s begins like a %s image, so clients get that container and not "
				"the disk in it; convert it with 'qemu-img convert -O raw', or "
				"see \"Other image formats\" in exports.md",
				source->name, formats[i].name);
}
