#include "server/backend/format.h"

#include <string.h>

#include "server/backend/transfer.h"

static const struct {
	const char *name, *magic;
	int offset; /* from the end, if negative */
} formats[] = {
	{"qcow2", "QFI\xfb", 0},
	{"VMDK", "KDMV", 0},
	{"VMDK", "COWD", 0},
	{"VMDK", "# Disk DescriptorFile", 0},
	{"VHDX", "vhdxfile", 0},
	{"VDI", "\x7f\x10\xda\xbe", 64},
	{"VHD", "conectix", 0},
	{"VHD", "conectix", -512}, /* one of fixed size has only a footer */
	{"Parallels", "WithoutFreeSpace", 0},
	{"Parallels", "WithouFreSpacExt", 0},
};

const char *format_find(const struct source *source, uint8_t *bounce)
{
	uint64_t size = atomic_load(&source->backend.size);

	for (size_t i = 0; i < ARRAY_LENGTH(formats) && source->kind != SOURCE_MEMORY; i++) {
		uint64_t offset = (formats[i].offset < 0 ? size : 0) + (uint64_t)formats[i].offset;
		size_t length = strlen(formats[i].magic);
		uint8_t found[32];

		/* A failed read is not reported here: a client that reads there gets the error. */
		if (offset < size && length <= size - offset &&
		    transfer_read(source, found, offset, length, bounce) == 0 &&
		    memcmp(found, formats[i].magic, length) == 0)
			return formats[i].name;
	}
	return NULL;
}
