#include "tools/fio/sessions.h"

#include <sys/stat.h>

enum {
	EXIT_TIMEOUT_MS = 5000
};

/* One for each target that a job names. */
struct session {
	struct flist_head node;
	char *target;
	/* What its jobs need. Those between two stonewalls run at the same time. */
	unsigned queues, queue_depth;
	bool writes;
	unsigned last_stage, stage_job_count;

	struct rdma_nbd *handle; /* NULL while no job has it */
	unsigned job_count;
	uint64_t taken_queues; /* a bit for each */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static FLIST_HEAD(sessions);

static void on_log(void *context, enum rdma_nbd_log_level level, const char *line)
{
	/* Not log_info(), which would end up within fio's JSON. */
	log_err("rdma-nbd: %s\n", line);
}

/* By its target, or if that is NULL by its handle. */
static struct session *find(const char *target, const struct rdma_nbd *handle)
{
	for (struct flist_head *node = sessions.next; node != &sessions; node = node->next) {
		struct session *session = flist_entry(node, struct session, node);

		if (target != NULL ? strcmp(session->target, target) == 0
				   : session->handle == handle)
			return session;
	}
	return NULL;
}

/* fio itself reads the log only after the engine's set-up. Any but a plain text file may write. */
static bool log_may_write(const char *path)
{
	struct stat status;
	FILE *file = stat(path, &status) == 0 && S_ISREG(status.st_mode) ? fopen(path, "re") : NULL;
	char line[PATH_MAX + 128];
	bool may_write = file == NULL || fgets(line, sizeof(line), file) == NULL ||
			 strncmp(line, "fio version ", strlen("fio version ")) != 0;

	while (!may_write && fgets(line, sizeof(line), file) != NULL)
		may_write = strstr(line, "write") != NULL || strstr(line, "trim") != NULL;
	if (file != NULL)
		fclose(file);
	return may_write;
}

static bool will_write(const struct thread_data *td)
{
	if (read_only || td->o.verify_only)
		return false;
	if (td->o.read_iolog_file != NULL)
		return log_may_write(td->o.read_iolog_file);
	return td_trim(td) || (td_write(td) && (!td_rw(td) || td->o.rwmix[DDIR_WRITE] > 0));
}

static bool count_job(const struct thread_data *td, unsigned stage)
{
	const char *target = ((const struct engine_options *)td->eo)->target;
	struct session *session = target != NULL ? find(target, NULL) : NULL;

	if (target == NULL)
		return true;
	if (session == NULL) {
		session = calloc(1, sizeof(*session));
		if (session == NULL || (session->target = strdup(target)) == NULL) {
			free(session);
			return false;
		}
		flist_add(&session->node, &sessions);
	}
	session->stage_job_count = session->last_stage == stage ? session->stage_job_count + 1 : 1;
	session->last_stage = stage;
	session->queues = max(session->queues, session->stage_job_count);
	session->queue_depth = max(session->queue_depth, td->o.iodepth);
	session->writes |= will_write(td);
	return true;
}

/* Once, before any job of this engine has run, since fio frees the options of one that has. */
static bool count_jobs(const struct ioengine_ops *engine)
{
	unsigned stage = 0;

	for (unsigned i = 0; i < thread_number; i++) {
		const struct thread_data *td = tnumber_to_td(i);

		stage += td->o.stonewall != 0;
		if (td->io_ops == engine && td->eo != NULL && !count_job(td, stage))
			return false;
	}
	return true;
}

static int open_handle(struct session *session, const struct engine_options *given)
{
	const char *more_targets[RDMA_NBD_TARGETS_MAX + 1] = {0};
	char *words = strdupa(given->more_targets ?: "");
	struct rdma_nbd_options options = {
		.struct_size = sizeof(options),
		.flags = given->encrypt | (given->no_auth ? RDMA_NBD_NO_AUTH : 0) |
			 (session->writes ? 0 : RDMA_NBD_READ_ONLY) | RDMA_NBD_SHARED,
		.more_targets = more_targets,
		.key_file = given->key_file,
		.state_dir = given->state_dir,
		.queues = session->queues,
		.queue_depth = session->queue_depth,
		.log = on_log,
	};

	/* One too many gets the library's refusal. */
	for (unsigned i = 0; i < RDMA_NBD_TARGETS_MAX; i++)
		more_targets[i] = strtok_r(words, " \t", &words);
	return rdma_nbd_open(given->target, &options, &session->handle);
}

static int close_handle(struct session *session)
{
	int err = rdma_nbd_close(session->handle);

	session->handle = NULL;
	return err;
}

static struct rdma_nbd *join(struct thread_data *td)
{
	const struct engine_options *given = td->eo;
	bool is_counted = !flist_empty(&sessions) || count_jobs(td->io_ops);
	struct session *session = is_counted ? find(given->target, NULL) : NULL;

	if (session == NULL) {
		td_verror(td, ENOMEM, "calloc");
		return NULL;
	}

	int err = session->handle != NULL ? 0 : open_handle(session, given);

	if (err < 0) {
		log_err("rdma-nbd: %s\n", rdma_nbd_last_error());
		td_verror(td, -err, "rdma_nbd_open");
		return NULL;
	}
	session->job_count++;
	return session->handle;
}

static const char *misuse_of(const struct thread_data *td)
{
	const struct engine_options *given = td->eo;

	if (given->target == NULL)
		return "the job has no export; give target=HOST/EXPORT";
	if (!td->o.use_thread)
		return "jobs share a handle, which processes cannot; give thread=1";
	if (td->o.nr_files > 1)
		return "a job has one export; drop nrfiles, and give each target a job";
	if (td->o.io_submit_mode == IO_MODE_OFFLOAD)
		return "a queue belongs to one thread; drop io_submit_mode";
	return NULL;
}

struct rdma_nbd *session_join(struct thread_data *td)
{
	const char *misuse = misuse_of(td);

	if (misuse != NULL) {
		log_err("rdma-nbd: %s\n", misuse);
		td_verror(td, EINVAL, "rdma-nbd");
		return NULL;
	}
	pthread_mutex_lock(&lock);

	struct rdma_nbd *handle = join(td);

	pthread_mutex_unlock(&lock);
	return handle;
}

bool session_needs_last_flush(struct rdma_nbd *handle)
{
	pthread_mutex_lock(&lock);

	const struct session *session = find(NULL, handle);
	bool is_needed = session->writes && session->job_count == 1;

	pthread_mutex_unlock(&lock);
	return is_needed;
}

int session_leave(struct rdma_nbd *handle)
{
	pthread_mutex_lock(&lock);

	struct session *session = find(NULL, handle);
	int err = --session->job_count == 0 ? close_handle(session) : 0;

	pthread_mutex_unlock(&lock);
	return err;
}

int session_take_queue(struct rdma_nbd *handle, unsigned *index, struct rdma_nbd_queue **queue)
{
	pthread_mutex_lock(&lock);

	struct session *session = find(NULL, handle);

	*index = 0;
	while (*index < RDMA_NBD_QUEUES_MAX && (session->taken_queues >> *index & 1))
		++*index;

	int err = rdma_nbd_get_queue(handle, *index, queue);

	if (err == 0)
		session->taken_queues |= UINT64_C(1) << *index;
	pthread_mutex_unlock(&lock);
	return err;
}

void session_return_queue(struct rdma_nbd *handle, unsigned index)
{
	pthread_mutex_lock(&lock);
	find(NULL, handle)->taken_queues &= ~(UINT64_C(1) << index);
	pthread_mutex_unlock(&lock);
}

/* fio does not clean up after a job that it has set up but never run. That would keep the lease. */
__attribute__((destructor)) static void close_idle_sessions(void)
{
	pthread_mutex_lock(&lock);
	for (struct flist_head *node = sessions.next, *next; node != &sessions; node = next) {
		struct session *session = flist_entry(node, struct session, node);

		next = node->next;
		if (session->taken_queues != 0)
			continue;
		if (session->handle != NULL)
			rdma_nbd_set_timeout(session->handle, EXIT_TIMEOUT_MS);
		close_handle(session);
		flist_del(node);
		free(session->target);
		free(session);
	}
	pthread_mutex_unlock(&lock);
}
