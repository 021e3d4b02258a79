#include "client/daemon/sectors.h"

#include <semaphore.h>
#include <string.h>

#include "common/base/log.h"
#include "common/json/json.h"

enum {
	TABLE_BYTES = 2 * SECTOR_SIZE_MAX, /* reaches the header of any GPT */
	PROBE_BYTES = 68 * 1024,           /* reaches every signature */
	MBR_ENTRIES_OFFSET = 446,
	MBR_ENTRY_BYTES = 16,
	MBR_ENTRY_COUNT = 4,
	MBR_TYPE_GPT = 0xee,
};

enum content {
	CONTENT_EXT,
	CONTENT_XFS,
	CONTENT_BTRFS,
	CONTENT_SWAP,
	CONTENT_LUKS,
	CONTENT_LVM,
	CONTENT_MD,
	CONTENT_BOOT_SECTOR, /* of FAT, NTFS or a partition table */
	CONTENT_UNKNOWN,
};

static const struct {
	unsigned offset;
	const char *magic;
} signatures[] = {
	[CONTENT_EXT] = {1080, "\x53\xef"},        [CONTENT_XFS] = {0, "XFSB"},
	[CONTENT_BTRFS] = {65600, "_BHRfS_M"},     [CONTENT_SWAP] = {4086, "SWAPSPACE2"},
	[CONTENT_LUKS] = {0, "LUKS\xba\xbe"},      [CONTENT_LVM] = {512, "LABELONE"},
	[CONTENT_MD] = {4096, "\xfc\x4e\x2b\xa9"}, [CONTENT_BOOT_SECTOR] = {510, "\x55\xaa"},
};

struct mbr {
	bool is_protective;
	unsigned count;
	uint64_t starts[MBR_ENTRY_COUNT], end; /* in sectors */
};

/* Reading. */

struct probe {
	struct volume *volume;
	const uint8_t *data; /* PROBE_BYTES, of which those that were not read are zero */
	struct task submit;
	struct disk_op op;
	sem_t done;
	int result; /* the first failure */
};

static void on_read(struct disk_op *op, int result)
{
	struct probe *probe = container_of(op, struct probe, op);

	probe->result = result;
	sem_post(&probe->done);
}

static void submit(struct task *task)
{
	struct probe *probe = container_of(task, struct probe, submit);

	disk_submit(probe->volume->queues[0].disk, &probe->op);
}

static void probe_read(struct probe *probe, uint64_t offset, uint32_t length)
{
	const struct volume_queue *queue = &probe->volume->queues[0];
	uint64_t size = probe->volume->size;

	probe->data = memset(queue->pool, 0, PROBE_BYTES);
	if (probe->result < 0 || offset >= size)
		return;
	probe->op = (struct disk_op){.command = DISK_READ,
				     .offset = offset,
				     .length = (uint32_t)min_u64(length, size - offset),
				     .data = queue->pool,
				     .done = on_read};
	loop_post(queue->loop, &probe->submit);
	while (sem_wait(&probe->done) != 0)
		continue;
}

static bool has_magic(const uint8_t *data, unsigned offset, const char *magic)
{
	return memcmp(data + offset, magic, strlen(magic)) == 0;
}

static bool has_signature(const uint8_t *data, enum content content)
{
	return has_magic(data, signatures[content].offset, signatures[content].magic);
}

static enum content identify(const uint8_t *data)
{
	enum content content = 0;

	while (content < CONTENT_UNKNOWN && !has_signature(data, content))
		content++;
	return content;
}

static uint32_t number_at(const uint8_t *data)
{
	return data[0] | data[1] << 8 | data[2] << 16 | (uint32_t)data[3] << 24;
}

/* Partition tables. Each size_of_*() gives 0 if it cannot tell. */

static struct mbr read_mbr(const uint8_t *data)
{
	struct mbr mbr = {0};

	for (size_t i = 0; i < MBR_ENTRY_COUNT && has_signature(data, CONTENT_BOOT_SECTOR); i++) {
		const uint8_t *entry = data + MBR_ENTRIES_OFFSET + i * MBR_ENTRY_BYTES;
		uint64_t start = number_at(entry + 8), length = number_at(entry + 12);

		/* As for the kernel, a bad boot flag means that this is no table. */
		if ((entry[0] & 0x7f) != 0)
			return (struct mbr){0};
		if (length == 0)
			continue;
		mbr.is_protective |= entry[4] == MBR_TYPE_GPT;
		mbr.starts[mbr.count++] = start;
		mbr.end = max_u64(mbr.end, start + length);
	}
	return mbr;
}

/* The header is the second sector. */
static uint32_t size_of_gpt(const uint8_t *data)
{
	uint32_t sizes = 0;

	for (uint32_t bytes = SECTOR_SIZE_DEFAULT; bytes <= SECTOR_SIZE_MAX; bytes *= 2)
		sizes |= has_magic(data, bytes, "EFI PART") ? bytes : 0;
	return __builtin_popcount(sizes) == 1 ? sizes : 0;
}

static bool finds_contents(struct probe *probe, const struct mbr *mbr, uint32_t bytes)
{
	for (unsigned i = 0; i < mbr->count; i++) {
		probe_read(probe, mbr->starts[i] * bytes, PROBE_BYTES);
		if (identify(probe->data) != CONTENT_UNKNOWN)
			return true;
	}
	return false;
}

/* An MBR does not say, but only one size may fit the disk, or lead to the partitions' contents. */
static uint32_t size_of_mbr(struct probe *probe, const struct mbr *mbr, uint32_t large)
{
	if (mbr->end * large > probe->volume->size)
		return SECTOR_SIZE_DEFAULT;

	bool suits_large = finds_contents(probe, mbr, large);

	if (suits_large == finds_contents(probe, mbr, SECTOR_SIZE_DEFAULT))
		return 0;
	return suits_large ? large : SECTOR_SIZE_DEFAULT;
}

/* For a disk without partitions: the server's size, unless the blocks on it are smaller. */
static uint32_t size_of_contents(const uint8_t *data, uint32_t large)
{
	enum content content = identify(data);
	bool is_blank = data[0] == 0 && memcmp(data, data + 1, PROBE_BYTES - 1) == 0;
	uint32_t block_bytes = 0;

	if (is_blank || content == CONTENT_BTRFS || content == CONTENT_SWAP)
		block_bytes = large;
	else if (content == CONTENT_EXT && number_at(data + 1048) <= 6)
		block_bytes = 1024U << number_at(data + 1048);
	else if (content == CONTENT_XFS)
		block_bytes = data[102] << 8 | data[103];
	else if (content == CONTENT_BOOT_SECTOR)
		block_bytes = data[11] | data[12] << 8;
	if (__builtin_popcount(block_bytes) != 1)
		return 0;
	return block_bytes >= large ? large : SECTOR_SIZE_DEFAULT;
}

/* What this host remembers. */

static int open_state(const struct volume *volume, const struct state_store *store, unsigned flags,
		      struct state_file **file, struct error *error)
{
	char name[64];

	text_format(name, sizeof(name), "sectors-%s", id_text(&volume->id).text);
	return store->open(store, name, flags, file, error);
}

static uint32_t remembered_size(const struct volume *volume, const struct state_store *store)
{
	json_object *fields = NULL;
	struct state_file *file;
	struct error ignored;
	uint64_t bytes = 0;

	if (open_state(volume, store, 0, &file, &ignored) < 0)
		return 0;
	if (state_json_load(file, &fields, &ignored) == 0 && fields != NULL)
		state_json_get_number(fields, "sector_bytes", &bytes);
	json_object_put(fields);
	file->close(file, false);
	return sector_size_is_valid(bytes) ? (uint32_t)bytes : 0;
}

void sectors_remember(const struct volume *volume, const struct state_store *store, uint32_t bytes)
{
	struct state_file *file;
	struct error error;

	if (!sectors_are_large(volume) || remembered_size(volume, store) == bytes)
		return;

	int err = open_state(volume, store, STATE_FILE_CREATE, &file, &error);

	if (err == 0) {
		json_object *fields = state_json_create();

		state_json_put_number(fields, "sector_bytes", bytes);
		err = state_json_save(file, fields, &error);
		file->close(file, err < 0);
	}
	if (err < 0)
		log_warning("the next attach may need --sector-size %u: %s", bytes, error.text);
}

/* Choosing. */

bool sectors_are_large(const struct volume *volume)
{
	return volume->limits.logical_block_size > SECTOR_SIZE_DEFAULT;
}

int sectors_choose(struct volume *volume, const struct state_store *store,
		   struct sector_choice *choice, struct error *error)
{
	bool is_large = sectors_are_large(volume);
	uint32_t server_bytes = volume->limits.logical_block_size;
	uint32_t large =
		is_large && server_bytes < SECTOR_SIZE_MAX ? server_bytes : SECTOR_SIZE_MAX;
	struct probe probe = {.volume = volume, .submit.run = submit};
	uint32_t bytes = 0;

	sem_init(&probe.done, 0, 0);
	probe_read(&probe, 0, is_large ? PROBE_BYTES : TABLE_BYTES);

	struct mbr mbr = read_mbr(probe.data);

	/* Another host may have made a table since, and a wrong guess at one destroys data. */
	if (mbr.count > 0)
		bytes = mbr.is_protective ? size_of_gpt(probe.data)
					  : size_of_mbr(&probe, &mbr, large);
	else if (is_large)
		bytes = size_of_contents(probe.data, large) ?: remembered_size(volume, store);
	sem_destroy(&probe.done);
	*choice = (struct sector_choice){bytes ?: (is_large ? large : SECTOR_SIZE_DEFAULT),
					 mbr.count > 0};
	if (probe.result < 0)
		return error_set(error, probe.result, "cannot read %s: %s; see the server's log",
				 volume->name, strerror(-probe.result));
	if (bytes == 0 && is_large)
		return error_set(
			error, -EMEDIUMTYPE,
			"%s has %u-byte sectors on the server, and its contents do not show "
			"which size they were made with; give --sector-size %u, or "
			"--sector-size 512 if they were made through release 0.2.0 without "
			"that flag",
			volume->name, server_bytes, large);
	return 0;
}
