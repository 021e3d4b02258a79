#include "common/link/rdma/libraries.h"

#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/util.h"

struct loaded {
	char verbs[PATH_MAX];
	char cm[PATH_MAX];
};

static int note_library(struct dl_phdr_info *library, size_t size, void *context)
{
	struct loaded *loaded = context;
	char *path = NULL;

	if (strstr(library->dlpi_name, "/libibverbs.so") != NULL)
		path = loaded->verbs;
	else if (strstr(library->dlpi_name, "/librdmacm.so") != NULL)
		path = loaded->cm;
	if (path != NULL && realpath(library->dlpi_name, path) == NULL)
		text_copy(path, PATH_MAX, library->dlpi_name);
	return 0;
}

/* rdma-core numbers its libraries 1.ABI.RELEASE.PATCH. Gives 0 for any other scheme. */
static unsigned long release_of_version(const char *version)
{
	for (int i = 0; i < 2 && version != NULL; i++) {
		version = strchr(version, '.');
		version = version != NULL ? version + 1 : NULL;
	}
	return version != NULL ? strtoul(version, NULL, 10) : 0;
}

static unsigned long release_of_path(const char *path)
{
	const char *suffix = strstr(path, ".so.");

	return suffix != NULL ? release_of_version(suffix + strlen(".so.")) : 0;
}

static bool share_directory(const char *a, const char *b)
{
	const char *slash = strrchr(a, '/');
	size_t length = slash != NULL ? (size_t)(slash - a) + 1 : 0;

	return strncmp(a, b, length) == 0 && strchr(b + length, '/') == NULL;
}

struct verbs_libraries verbs_libraries_judge(const char *built_version, const char *verbs_path,
					     const char *cm_path)
{
	unsigned long release = release_of_path(verbs_path);
	/* A newer rdma-core runs older programs; the reverse is not promised. */
	struct verbs_libraries libraries = {
		.is_mixed = release != release_of_path(cm_path) ||
			    release < release_of_version(built_version) ||
			    !share_directory(verbs_path, cm_path),
	};

	text_format(libraries.text, sizeof(libraries.text),
		    "built with libibverbs %s, running on %s and %s", built_version, verbs_path,
		    cm_path);
	return libraries;
}

struct verbs_libraries verbs_libraries(void)
{
	struct loaded loaded = {0};

	dl_iterate_phdr(note_library, &loaded);
	if (loaded.verbs[0] == '\0' || loaded.cm[0] == '\0')
		return (struct verbs_libraries){.text = "linked with libibverbs " VERBS_VERSION};
	return verbs_libraries_judge(VERBS_VERSION, loaded.verbs, loaded.cm);
}
