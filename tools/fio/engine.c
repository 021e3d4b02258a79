/* An I/O engine for fio on librdma-nbd: each job has a queue. See docs/library.md. */
#include "tools/fio/sessions.h"

#include <optgroup.h>

enum {
	POLL_MS = 200,
	/* How long a job that is told to end still waits for a server that is away. */
	LAST_WAIT_MS = 2000,
};

struct job {
	struct rdma_nbd *handle;
	struct rdma_nbd_queue *queue;
	unsigned queue_index;
	struct rdma_nbd_request *requests; /* one for each io_u, by its index */
	struct rdma_nbd_request **queued, **ended;
	unsigned queued_count, sent_count;
	void *registered; /* or NULL */
};

#define OPTION(option_name, option_type, field, ...)                                               \
	{                                                                                          \
		.name = (option_name), .lname = "rdma-nbd " option_name, .type = (option_type),    \
		.off1 = offsetof(struct engine_options, field), .category = FIO_OPT_C_ENGINE,      \
		.group = FIO_OPT_G_INVALID, __VA_ARGS__                                            \
	}

static struct fio_option options[] = {
	OPTION("target", FIO_OPT_STR_STORE, target, .help = "HOST[:PORT][/EXPORT]"),
	OPTION("more_targets", FIO_OPT_STR_STORE, more_targets,
	       .help = "Further paths to the export, with spaces between them"),
	OPTION("key", FIO_OPT_STR_STORE, key_file, .help = "The key file"),
	OPTION("state_dir", FIO_OPT_STR_STORE, state_dir, .help = "Where the lease is remembered"),
	OPTION("no_auth", FIO_OPT_BOOL, no_auth, .help = "For a server that runs with --no-auth"),
	OPTION("encrypt", FIO_OPT_STR, encrypt, .help = "Whether to encrypt", .def = "default",
	       .posval = {{.ival = "default", .oval = 0},
			  {.ival = "on", .oval = RDMA_NBD_ENCRYPT},
			  {.ival = "off", .oval = RDMA_NBD_NO_ENCRYPT}}),
	OPTION("register_buffers", FIO_OPT_BOOL, registers_buffers, .def = "1",
	       .help = "Register the buffers, so that data is not copied"),
	OPTION("hipri", FIO_OPT_BOOL, spins, .help = "Poll for completions, and never sleep"),
	{0},
};

static int fail(struct thread_data *td, int code)
{
	log_err("rdma-nbd: %s\n", rdma_nbd_last_error());
	td_verror(td, -code, "rdma-nbd");
	return code;
}

/* fio calls this before or after init(), as create_serialize says. */
static int join_session(struct thread_data *td)
{
	if (td->io_ops_data != NULL)
		return 0;

	struct rdma_nbd *handle = session_join(td);
	struct job *job = handle != NULL ? calloc(1, sizeof(*job)) : NULL;

	if (job == NULL)
		return 1;
	job->handle = handle;
	td->io_ops_data = job;
	return 0;
}

static int setup(struct thread_data *td)
{
	struct rdma_nbd_info info = {.struct_size = sizeof(info)};

	if (join_session(td) != 0)
		return 1;

	const struct job *job = td->io_ops_data;
	int err = rdma_nbd_get_info(job->handle, &info);

	if (err < 0)
		return fail(td, err);
	for (unsigned i = 0; i < td->files_index; i++) {
		td->files[i]->real_file_size = info.size;
		fio_file_set_size_known(td->files[i]);
	}
	return 0;
}

static int init(struct thread_data *td)
{
	if (join_session(td) != 0)
		return 1;

	struct job *job = td->io_ops_data;

	job->requests = calloc(td->o.iodepth, sizeof(*job->requests));
	job->queued = calloc(td->o.iodepth, sizeof(void *));
	job->ended = calloc(td->o.iodepth, sizeof(void *));
	if (job->requests == NULL || job->queued == NULL || job->ended == NULL) {
		td_verror(td, ENOMEM, "calloc");
		return 1;
	}

	int err = session_take_queue(job->handle, &job->queue_index, &job->queue);

	return err < 0 ? fail(td, err) : 0;
}

/* fio's signal handler only marks the jobs as ended. */
static void give_up_if_ended(struct thread_data *td)
{
	const struct job *job = td->io_ops_data;
	struct rdma_nbd_info info;

	if (!td->terminate || mtime_since_now(&td->terminate_time) < LAST_WAIT_MS)
		return;
	info = (struct rdma_nbd_info){.struct_size = sizeof(info)};
	if (rdma_nbd_get_info(job->handle, &info) == 0 && info.state == RDMA_NBD_RECONNECTING)
		rdma_nbd_abort(job->handle);
}

/* Takes at least `least` requests that have ended, into job->ended. */
static int reap(struct thread_data *td, unsigned least, unsigned most)
{
	const struct engine_options *given = td->eo;
	struct job *job = td->io_ops_data;
	unsigned count = 0;

	/* A submit has failed, so fio waits for what was never sent. */
	if (least > job->sent_count)
		return -EIO;
	do {
		int more = rdma_nbd_poll(job->queue, job->ended + count, most - count,
					 least > 0 && !given->spins ? POLL_MS : 0);

		if (more < 0)
			return fail(td, more);
		if (more > 0)
			count += (unsigned)more;
		else
			give_up_if_ended(td);
	} while (count < least);
	job->sent_count -= count;
	return (int)count;
}

/* The close would do this, but could not hear of a signal meanwhile. */
static void flush_at_end(struct thread_data *td)
{
	struct job *job = td->io_ops_data;

	job->requests[0] = (struct rdma_nbd_request){.struct_size = sizeof(job->requests[0]),
						     .command = RDMA_NBD_CMD_FLUSH};
	if (rdma_nbd_submit(job->queue, &job->requests, 1) == 1) {
		job->sent_count++;
		reap(td, 1, 1);
	}
}

/* fio has no word for "about to free the buffers", but it frees each io_u just before. */
static void release_buffers(struct thread_data *td, struct io_u *io_u)
{
	struct job *job = td->io_ops_data;

	if (job == NULL)
		return;
	/* A job that fails may leave requests behind, and the queue goes to the next job. */
	if (job->sent_count > 0)
		reap(td, job->sent_count, job->sent_count);
	if (job->registered != NULL)
		rdma_nbd_unregister(job->handle, job->registered);
	job->registered = NULL;
}

static void cleanup(struct thread_data *td)
{
	struct job *job = td->io_ops_data;

	if (job == NULL)
		return;
	release_buffers(td, NULL);
	if (job->queue != NULL && session_needs_last_flush(job->handle))
		flush_at_end(td);
	if (job->queue != NULL)
		session_return_queue(job->handle, job->queue_index);

	int err = session_leave(job->handle);

	if (err < 0)
		fail(td, err);
	free(job->requests);
	free(job->queued);
	free(job->ended);
	free(job);
}

/* The buffers are fio's own, so that iomem= works. It moves them as it reads a log in chunks. */
static int register_buffers(struct thread_data *td)
{
	const struct engine_options *given = td->eo;
	struct job *job = td->io_ops_data;
	const struct io_u *first = td->io_u_all.io_us[0];

	if (!given->registers_buffers || td->o.read_iolog_chunked || first->buf == NULL)
		return 0;
	if (rdma_nbd_register(job->handle, first->buf, (size_t)td_max_bs(td) * td->o.iodepth) == 0)
		job->registered = first->buf;
	else
		log_err("rdma-nbd: this job's data is copied: %s\n", rdma_nbd_last_error());
	return 0;
}

static enum rdma_nbd_command command_of(const struct io_u *io_u)
{
	switch (io_u->ddir) {
	case DDIR_READ:
		return RDMA_NBD_CMD_READ;
	case DDIR_WRITE:
		return RDMA_NBD_CMD_WRITE;
	case DDIR_TRIM:
		return RDMA_NBD_CMD_TRIM;
	default:
		return RDMA_NBD_CMD_FLUSH;
	}
}

static enum fio_q_status queue(struct thread_data *td, struct io_u *io_u)
{
	struct job *job = td->io_ops_data;
	struct rdma_nbd_request *request = &job->requests[io_u->index];

	fio_ro_check(td, io_u);
	/* A flush covers only the writes that have ended. */
	if (ddir_sync(io_u->ddir) && td->cur_depth > 1)
		return FIO_Q_BUSY;
	*request = (struct rdma_nbd_request){
		.struct_size = sizeof(*request),
		.command = command_of(io_u),
		.flags = io_u->ddir == DDIR_WRITE && td->o.sync_io ? RDMA_NBD_FUA : 0,
		.offset = io_u->offset,
		.length = io_u->xfer_buflen,
		.data = io_u->xfer_buf,
		.context = io_u,
	};
	job->queued[job->queued_count++] = request;
	return FIO_Q_QUEUED;
}

static int commit(struct thread_data *td)
{
	struct job *job = td->io_ops_data;
	unsigned count = job->queued_count;

	job->queued_count = 0;
	for (unsigned sent = 0; sent < count;) {
		int taken = rdma_nbd_submit(job->queue, job->queued + sent, count - sent);

		if (taken < 0)
			return fail(td, taken);
		io_u_mark_submit(td, (unsigned)taken);
		sent += (unsigned)taken;
		job->sent_count += (unsigned)taken;
	}
	return 0;
}

/* fio gives a time-out only with a minimum of 0. */
static int get_events(struct thread_data *td, unsigned min, unsigned max,
		      const struct timespec *timeout)
{
	return reap(td, min, max);
}

static struct io_u *event(struct thread_data *td, int index)
{
	const struct job *job = td->io_ops_data;
	const struct rdma_nbd_request *request = job->ended[index];
	struct io_u *io_u = request->context;

	io_u->error = (unsigned)-request->result;
	if (request->result < 0 && rdma_nbd_check(job->handle, request) < 0)
		log_err("rdma-nbd: %s\n", rdma_nbd_last_error());
	return io_u;
}

static int ignore_file(struct thread_data *td, struct fio_file *file)
{
	return 0;
}

/* fio looks for this name. */
__attribute__((visibility("default"))) struct ioengine_ops ioengine = {
	.name = "rdma-nbd",
	.version = FIO_IOOPS_VERSION,
	.flags = FIO_DISKLESSIO | FIO_NODISKUTIL | FIO_NOEXTEND,
	.options = options,
	.option_struct_size = sizeof(struct engine_options),
	.setup = setup,
	.init = init,
	.cleanup = cleanup,
	.post_init = register_buffers,
	.io_u_free = release_buffers,
	.queue = queue,
	.commit = commit,
	.getevents = get_events,
	.event = event,
	.open_file = ignore_file,
	.close_file = ignore_file,
	.invalidate = ignore_file,
};
