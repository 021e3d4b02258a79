/* Knows other programs' image formats by their first bytes. We serve those bytes as they are. */
#include <string.h>

#include "common/base/log.h"
#include "server/backend/file_backend.h"

static const struct {
	const char *magic, *name;
} formats[] = {
	{"QFI\xfb", "qcow2"}, {"KDMV", "VMDK"},     {"# Disk DescriptorFile", "VMDK"},
	{"COWD", "VMDK"},     {"vhdxfile", "VHDX"},
};

void format_warn(const struct file_backend *file)
{
	uint8_t start[32] = {0};
	size_t length = min_u64(sizeof(start), atomic_load(&file->backend.size));

	/* A read that fails is for the client who makes it to hear of. */
	if (file->kind == FILE_KIND_MEMORY ||
	    transfer_read(file, start, 0, length, file->bounce_buffers) < 0)
		return;
	for (size_t i = 0; i < ARRAY_LENGTH(formats); i++)
		if (memcmp(start, formats[i].magic, strlen(formats[i].magic)) == 0)
			log_warning(
				"%s begins like a %s image, so clients get that container and not "
				"the disk in it; convert it with 'qemu-img convert -O raw', or "
				"see \"Other image formats\" in exports.md",
				file->name, formats[i].name);
}
