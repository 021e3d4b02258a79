#include "tools/fio/sessions.h"

struct session {
	struct flist_head node;
	char *target;
	struct rdma_nbd *handle;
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

/* The handle is opened once, so it is sized for all jobs: a queue for each that runs at a time. */
static void fit_all_jobs(struct rdma_nbd_options *options)
{
	unsigned running = 0;

	options->flags |= RDMA_NBD_READ_ONLY;
	for (unsigned i = 0; i < thread_number; i++) {
		const struct thread_data *td = tnumber_to_td(i);

		running = td->o.stonewall ? 1 : running + 1;
		if (running > options->queues)
			options->queues = running;
		if (td->o.iodepth > options->queue_depth)
			options->queue_depth = td->o.iodepth;
		if (td_write(td) || td_trim(td))
			options->flags &= ~RDMA_NBD_READ_ONLY;
	}
}

static int open_handle(const struct engine_options *given, struct rdma_nbd **handle)
{
	const char *more_targets[RDMA_NBD_TARGETS_MAX + 1] = {0};
	char *words = strdupa(given->more_targets ?: "");
	struct rdma_nbd_options options = {
		.struct_size = sizeof(options),
		.flags = given->encrypt | (given->no_auth ? RDMA_NBD_NO_AUTH : 0),
		.more_targets = more_targets,
		.key_file = given->key_file,
		.state_dir = given->state_dir,
		.log = on_log,
	};

	/* One too many gets the library's refusal. */
	for (unsigned i = 0; i < RDMA_NBD_TARGETS_MAX; i++)
		more_targets[i] = strtok_r(words, " \t", &words);
	fit_all_jobs(&options);
	return rdma_nbd_open(given->target, &options, handle);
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

static int destroy(struct session *session)
{
	int err = rdma_nbd_close(session->handle);

	flist_del(&session->node);
	free(session->target);
	free(session);
	return err;
}

static struct session *create(struct thread_data *td)
{
	const struct engine_options *given = td->eo;
	struct session *session = calloc(1, sizeof(*session));

	if (session == NULL || (session->target = strdup(given->target)) == NULL) {
		td_verror(td, ENOMEM, "calloc");
		free(session);
		return NULL;
	}
	flist_add(&session->node, &sessions);

	int err = open_handle(given, &session->handle);

	if (err == 0)
		return session;
	log_err("rdma-nbd: %s\n", rdma_nbd_last_error());
	td_verror(td, -err, "rdma_nbd_open");
	destroy(session);
	return NULL;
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
	const struct engine_options *given = td->eo;
	const char *misuse = misuse_of(td);

	if (misuse != NULL) {
		log_err("rdma-nbd: %s\n", misuse);
		td_verror(td, EINVAL, "rdma-nbd");
		return NULL;
	}
	pthread_mutex_lock(&lock);

	struct session *session = find(given->target, NULL) ?: create(td);

	if (session != NULL)
		session->job_count++;
	pthread_mutex_unlock(&lock);
	return session != NULL ? session->handle : NULL;
}

int session_leave(struct rdma_nbd *handle)
{
	pthread_mutex_lock(&lock);

	struct session *session = find(NULL, handle);
	int err = --session->job_count == 0 ? destroy(session) : 0;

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
		if (session->taken_queues == 0)
			destroy(session);
	}
	pthread_mutex_unlock(&lock);
}
