#include "server/backend/watch.h"

#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* One for the process, since a user may have only 128, and systemd needs some of root's. */
static struct {
	int fd; /* or the negative errno of why there is none */
	struct watch readable;
	struct list sources;
	atomic_bool is_reading; /* an event may have left the queue, and not yet set its flag */
} inotify;

/* Two read-only exports of one file have the same descriptor. */
static void deliver(const struct inotify_event *event)
{
	list_for_each(source, &inotify.sources, struct source, watch.node) {
		struct source_watch *watch = &source->watch;

		if (watch->descriptor != event->wd && !(event->mask & IN_Q_OVERFLOW))
			continue;
		if (event->mask & IN_OPEN)
			watch->open_count++;
		if ((event->mask & IN_CLOSE) && watch->open_count > 0)
			watch->open_count--;
		if (watch->opened != NULL) {
			atomic_store(&source->backend.was_opened, true);
			loop_defer(inotify.readable.loop, watch->opened);
		}
	}
}

static void on_readable(struct watch *watch, unsigned events)
{
	/* The events of a file have no name, so they are all of one size. */
	struct inotify_event batch[64];

	atomic_store(&inotify.is_reading, true);
	for (ssize_t size; (size = read(inotify.fd, batch, sizeof(batch))) > 0;)
		for (size_t i = 0; i < (size_t)size / sizeof(*batch); i++)
			deliver(&batch[i]);
	atomic_store(&inotify.is_reading, false);
}

bool source_may_have_been_opened(struct backend *backend)
{
	int queued_bytes = 0;

	if (source_of(backend)->kind == SOURCE_MEMORY)
		return false;
	return ioctl(inotify.fd, FIONREAD, &queued_bytes) != 0 || queued_bytes > 0 ||
	       atomic_load(&inotify.is_reading) || atomic_load(&backend->was_opened);
}

static uint32_t events_of(const struct source *source)
{
	/* truncate(2) opens nothing. Its event is of use only where our own writes raise none. */
	bool writes_silently = source->backend.is_read_only || source->kind == SOURCE_HUGETLBFS;

	return IN_OPEN | (writes_silently ? IN_MODIFY : 0) |
	       (source->kind == SOURCE_DEVICE ? IN_CLOSE : 0);
}

static void open_inotify(void)
{
	int fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);

	inotify.fd = fd >= 0 ? fd : -errno;
	inotify.readable.ready = on_readable;
	list_init(&inotify.sources);
}

static int explain_failure(int err, struct error *error)
{
	return error_set(error, err,
			 "it cannot be watched for other programs (%s); raise 'ulimit -n' and the "
			 "limits in /proc/sys/fs/inotify",
			 strerror(-err));
}

int watch_prepare(const struct source *source, struct error *error)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (source->kind == SOURCE_MEMORY)
		return 0;
	pthread_once(&once, open_inotify);
	return inotify.fd < 0 ? explain_failure(inotify.fd, error) : 0;
}

static int add_watch(struct source *source, struct error *error)
{
	char path[32];

	text_format(path, sizeof(path), "/proc/self/fd/%d", source->fd);
	source->watch.descriptor = inotify_add_watch(inotify.fd, path, events_of(source));
	if (source->watch.descriptor < 0)
		return explain_failure(-errno, error);
	list_append(&inotify.sources, &source->watch.node);
	return 0;
}

int watch_source(struct backend *backend, struct loop *loop, struct task *opened,
		 struct error *error)
{
	struct source *source = source_of(backend);

	if (source->kind == SOURCE_MEMORY)
		return 0;

	int err = list_is_linked(&source->watch.node) ? 0 : add_watch(source, error);

	if (err < 0)
		return err;
	if (inotify.readable.loop == NULL)
		watch_start(&inotify.readable, loop, inotify.fd, POLLIN);
	source->watch.opened = opened;
	return 0;
}

/* A device stays watched, since only its events tell whether another program has it open. */
void unwatch_source(struct backend *backend, bool is_last)
{
	struct source_watch *watch = &source_of(backend)->watch;
	bool is_shared = false;

	watch->opened = NULL;
	atomic_store(&backend->was_opened, false);
	if (!list_is_linked(&watch->node) ||
	    (source_of(backend)->kind == SOURCE_DEVICE && !is_last))
		return;
	list_remove(&watch->node);
	list_for_each(other, &inotify.sources, struct source, watch.node)
		is_shared |= other->watch.descriptor == watch->descriptor;
	if (!is_shared)
		inotify_rm_watch(inotify.fd, watch->descriptor);
	on_readable(&inotify.readable, POLLIN); /* the removal is an event too */
	if (list_is_empty(&inotify.sources))
		watch_stop(&inotify.readable);
}
