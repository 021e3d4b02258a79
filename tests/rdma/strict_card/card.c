/* Settings, faults, and the record of live objects. */
#include "tests/rdma/strict_card/card.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static const char *const profile_names[PROFILE_COUNT] = {
	[PROFILE_SMALL_BUDGET] = "small-budget",
	[PROFILE_NO_TINY_QUEUES] = "no-tiny-queues",
	[PROFILE_NO_INLINE] = "no-inline",
	[PROFILE_ONE_SGE] = "one-sge",
	[PROFILE_ONE_READ] = "one-read",
	[PROFILE_LOWERED_DEPTH] = "lowered-depth",
	[PROFILE_NO_SENDS_AFTER_ERROR] = "no-sends-after-error",
	[PROFILE_IWARP] = "iwarp",
	[PROFILE_REFUSES_RC] = "refuses-rc",
	[PROFILE_SLOW_FIRMWARE] = "slow-firmware",
	[PROFILE_INTEL] = "intel",
	[PROFILE_MLX4] = "mlx4",
	[PROFILE_MLX4_LARGE_PAGES] = "mlx4-large-pages",
	[PROFILE_IGNORED_IOVA] = "ignored-iova",
	[PROFILE_IGNORED_INLINE] = "ignored-inline",
	[PROFILE_ZERO_GUID] = "zero-guid",
	[PROFILE_REPORTED_MR_LIMIT] = "reported-region-limit",
	[PROFILE_HIDDEN_MR_LIMIT] = "hidden-region-limit",
	[PROFILE_ROUNDS_READS_UP] = "rounds-reads-up",
	[PROFILE_ODD_READ_LIMIT] = "odd-read-limit",
	[PROFILE_PINNED_QUEUES] = "pinned-queues",
	[PROFILE_UNOPENABLE] = "unopenable",
	[PROFILE_MELLANOX] = "mellanox",
	[PROFILE_THREAD_DOMAINS] = "thread-domains",
	[PROFILE_HNS] = "hns",
	[PROFILE_PORT_MAPPER] = "port-mapper",
	[PROFILE_LOST_ACKS] = "lost-acks",
};

static const char *const kind_names[] = {
	[OBJECT_ID] = "CM id",
	[OBJECT_PD] = "PD",
	[OBJECT_MR] = "MR",
	[OBJECT_CHANNEL] = "completion channel",
	[OBJECT_CQ] = "CQ",
	[OBJECT_QP] = "QP",
	[OBJECT_TD] = "thread domain",
	[OBJECT_PARENT_DOMAIN] = "parent domain",
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local unsigned depth;
static unsigned profiles;
static struct panel private_panel;

struct panel *panel = &private_panel;
struct list objects = {&objects, &objects};
bool is_device_removed, has_address_moved;

void require(bool condition, const char *format, ...)
{
	va_list arguments;

	if (condition)
		return;
	fputs("strict card: violation: ", stderr);
	va_start(arguments, format);
	vfprintf(stderr, format, arguments);
	va_end(arguments);
	fputc('\n', stderr);
	abort();
}

static void choose_profiles(const char *names)
{
	while (*names != '\0') {
		size_t length = strcspn(names, ",");
		unsigned i = 0;

		while (i < PROFILE_COUNT && (strlen(profile_names[i]) != length ||
					     strncmp(names, profile_names[i], length) != 0))
			i++;
		require(i < PROFILE_COUNT, "there is no profile '%.*s'", (int)length, names);
		profiles |= BIT(i);
		names += length + (names[length] == ',');
	}
}

__attribute__((constructor)) static void set_up(void)
{
	const char *names = getenv("STRICT_CARD");
	const char *path = getenv("STRICT_CARD_PANEL");

	choose_profiles(names != NULL ? names : "");
	if (path == NULL)
		return;

	int fd = open(path, O_RDWR | O_CLOEXEC);

	panel = mmap(NULL, sizeof(*panel), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	require(panel != MAP_FAILED, "cannot map %s", path);
	close(fd);
}

__attribute__((destructor)) static void check_for_leaks(void)
{
	LOCKED();
	/* An iWARP connect cannot be cancelled, so a program need not wait to clear it away. */
	list_for_each(object, &objects, struct object, node)
		if (has_profile(PROFILE_IWARP) && object->kind == OBJECT_ID &&
		    object->id.awaits_answer)
			return;
	list_for_each(object, &objects, struct object, node)
		require(false, "a %s was never destroyed", kind_names[object->kind]);
}

bool has_profile(enum profile profile)
{
	return profiles & BIT(profile);
}

int card_lock(void)
{
	if (depth++ == 0)
		pthread_mutex_lock(&lock);
	return 0;
}

void card_unlock(const int *locked)
{
	if (--depth == 0)
		pthread_mutex_unlock(&lock);
}

bool is_nested(void)
{
	return depth > 1;
}

bool is_in_library(void)
{
	return depth > 0;
}

/* Until the program has an id, there is nobody whom its main loop could keep waiting. */
void check_thread(const char *call)
{
	if (!has_profile(PROFILE_SLOW_FIRMWARE) || is_nested() || gettid() != getpid())
		return;
	list_for_each(object, &objects, struct object, node)
		require(object->kind != OBJECT_ID, "%s can wait, and is called on the main loop",
			call);
}

/* RTLD_NEXT can give the oldest version of a symbol. This handle reaches libibverbs too. */
void *real_function(const char *name)
{
	static void *library;

	if (library == NULL)
		library = dlopen("librdmacm.so.1", RTLD_NOW);

	void *function = dlsym(library, name);

	require(function != NULL, "the real libraries have no %s", name);
	return function;
}

bool should_fail(const char *name)
{
	size_t i = 0;

	if (is_nested())
		return false;
	while (panel->tallies[i].name[0] != '\0' && strcmp(panel->tallies[i].name, name) != 0)
		i++;
	if (panel->tallies[i].count++ == 0)
		snprintf(panel->tallies[i].name, sizeof(panel->tallies[i].name), "%s", name);
	if (panel->fail_countdown == 0 || strcmp(panel->fail_name, name) != 0 ||
	    --panel->fail_countdown > 0)
		return false;
	errno = ENOMEM;
	return true;
}

void tally_wish(const char *name)
{
	if (has_profile(PROFILE_MELLANOX))
		should_fail(name);
}

struct object *object_add(enum object_kind kind, void *real, const void *parent, const void *other)
{
	if (real == NULL || is_nested())
		return NULL;

	struct object *object = malloc(sizeof(*object));

	assert(object != NULL);
	memset(object, 0, sizeof(*object));
	object->kind = kind;
	object->real = real;
	object->parents[0] = parent;
	object->parents[1] = other;
	list_append(&objects, &object->node);
	return object;
}

struct object *object_of(const void *real)
{
	list_for_each(object, &objects, struct object, node)
		if (object->real == real)
			return object;
	require(false, "an object is used that does not exist");
	abort();
}

int object_remove(const void *real, const char *call)
{
	if (is_nested())
		return 0;

	struct object *removed = object_of(real);
	int result = removed->is_dead ? EIO : 0;

	list_for_each(object, &objects, struct object, node)
		require(object->parents[0] != real && object->parents[1] != real,
			"%s while a %s still uses it", call, kind_names[object->kind]);
	list_remove(&removed->node);
	if (removed->kind == OBJECT_QP)
		free(removed->qp.sends);
	free(removed);
	return should_fail(call) ? errno : result;
}
