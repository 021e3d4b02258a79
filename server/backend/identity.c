#include "server/backend/identity.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include "common/base/log.h"

void identity_describe_file(int fd, struct identity_facts *facts)
{
	struct statfs file_system = {0};
	struct statx status = {0};
	long generation = 0;

	fstatfs(fd, &file_system);
	statx(fd, "", AT_EMPTY_PATH, STATX_INO | STATX_BTIME, &status);

	/* Inode numbers are reused at once; the generation and the time of birth are not. */
	bool has_generation = ioctl(fd, FS_IOC_GETVERSION, &generation) == 0;
	bool has_birth = status.stx_mask & STATX_BTIME;
	uint32_t type = (uint32_t)file_system.f_type;
	bool is_volatile = type == TMPFS_MAGIC || type == HUGETLBFS_MAGIC || type == RAMFS_MAGIC;

	text_append(facts->text, sizeof(facts->text), "inode %llu generation %ld ",
		    (unsigned long long)status.stx_ino, generation);
	if (has_birth)
		text_append(facts->text, sizeof(facts->text), "born %lld.%09u ",
			    (long long)status.stx_btime.tv_sec, status.stx_btime.tv_nsec);
	facts->is_stable = has_generation || has_birth || is_volatile;
	facts->is_volatile |= is_volatile;
}

/* `name` is --id, or the path of a source with no stable facts; or NULL. */
static struct id hash_facts(const char *facts, const char *name, const struct id *boot_id)
{
	struct identity_facts all;

	text_copy(all.text, sizeof(all.text), facts);
	if (name != NULL) {
		/* Hashed first, so that no length cuts it short. */
		struct id hash = id_of_text(name);

		text_append(all.text, sizeof(all.text), "name %s ", id_text(&hash).text);
	}
	text_append(all.text, sizeof(all.text), "boot %s", id_text(boot_id).text);
	return id_of_text(all.text);
}

struct id backend_hash_id(const char *text)
{
	return hash_facts("", text, &(struct id){0});
}

int identity_from_facts(struct source *source, const struct identity_facts *facts,
			const char *chosen_id, struct error *error)
{
	struct backend *backend = &source->backend;
	struct id boot_id = {0};
	int err = facts->is_volatile ? host_boot_id(&boot_id, error) : 0;

	backend->is_volatile = facts->is_volatile;
	backend->is_known_by_path = !facts->is_stable;
	backend->source_id =
		hash_facts(facts->text, facts->is_stable ? NULL : source->name, &boot_id);
	backend->id = chosen_id != NULL ? hash_facts(facts->is_volatile ? facts->text : "",
						     chosen_id, &boot_id)
					: backend->source_id;
	if (chosen_id == NULL && !facts->is_stable)
		log_info(
			"%s has no uuid, serial number or the like, so clients know it by its path "
			"and its contents; with an --id, the path may change",
			source->name);
	return err;
}
