/* An I/O engine for fio that drives a vhost-user-blk socket, the job's file, through libblkio. */
#include <config-host.h>

#include <blkio.h>
#include <fio.h>

struct job {
	struct blkio *device;
	struct blkioq *queue;
	struct blkio_mem_region buffers;
	struct blkio_completion completions[];
};

static int fail(void)
{
	log_err("libblkio: %s; check the socket\n", blkio_get_error_msg());
	return 1;
}

static int init(struct thread_data *td)
{
	struct job *job = calloc(1, sizeof(*job) + td->o.iodepth * sizeof(*job->completions));

	td->io_ops_data = job;
	if (blkio_create("virtio-blk-vhost-user", &job->device) < 0 ||
	    blkio_set_str(job->device, "path", td->files[0]->file_name) < 0 ||
	    blkio_connect(job->device) < 0 || blkio_start(job->device) < 0)
		return fail();
	job->queue = blkio_get_queue(job->device, 0);
	return 0;
}

static void cleanup(struct thread_data *td)
{
	struct job *job = td->io_ops_data;

	if (job != NULL)
		blkio_destroy(&job->device);
	free(job);
	td->io_ops_data = NULL;
}

static int allocate_buffers(struct thread_data *td, size_t bytes)
{
	struct job *job = td->io_ops_data;

	if (blkio_alloc_mem_region(job->device, &job->buffers, (bytes + 4095) & ~4095UL) < 0 ||
	    blkio_map_mem_region(job->device, &job->buffers) < 0)
		return fail();
	td->orig_buffer = job->buffers.addr;
	return 0;
}

/* They go with the device. */
static void free_buffers(struct thread_data *td)
{
}

static enum fio_q_status queue(struct thread_data *td, struct io_u *io_u)
{
	struct blkioq *ring = ((struct job *)td->io_ops_data)->queue;

	if (io_u->ddir == DDIR_READ)
		blkioq_read(ring, io_u->offset, io_u->xfer_buf, io_u->xfer_buflen, io_u, 0);
	else if (io_u->ddir == DDIR_WRITE)
		blkioq_write(ring, io_u->offset, io_u->xfer_buf, io_u->xfer_buflen, io_u, 0);
	else if (io_u->ddir == DDIR_TRIM)
		blkioq_discard(ring, io_u->offset, io_u->xfer_buflen, io_u, 0);
	else
		blkioq_flush(ring, io_u, 0);
	return FIO_Q_QUEUED;
}

/* This also submits what is queued. */
static int get_events(struct thread_data *td, unsigned least, unsigned most,
		      const struct timespec *timeout)
{
	struct job *job = td->io_ops_data;

	return blkioq_do_io(job->queue, job->completions, (int)least, (int)most, NULL);
}

static struct io_u *event(struct thread_data *td, int index)
{
	struct blkio_completion *completion = &((struct job *)td->io_ops_data)->completions[index];
	struct io_u *io_u = completion->user_data;

	io_u->error = (unsigned)-completion->ret;
	return io_u;
}

static int ignore_file(struct thread_data *td, struct fio_file *file)
{
	return 0;
}

__attribute__((visibility("default"))) struct ioengine_ops ioengine = {
	.name = "vhost-user-blk",
	.version = FIO_IOOPS_VERSION,
	.flags = FIO_DISKLESSIO | FIO_NODISKUTIL | FIO_NOEXTEND,
	.init = init,
	.cleanup = cleanup,
	.iomem_alloc = allocate_buffers,
	.iomem_free = free_buffers,
	.queue = queue,
	.getevents = get_events,
	.event = event,
	.open_file = ignore_file,
	.close_file = ignore_file,
	.invalidate = ignore_file,
};
