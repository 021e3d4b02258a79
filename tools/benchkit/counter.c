/*
 * An LD_PRELOAD library that counts a program's doorbells and allocations, in the file that
 * BENCH_COUNTERS names. counts.py reads that file while the program runs.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct counters {
	_Atomic uint64_t doorbells;
	_Atomic uint64_t soft_doorbells; /* those that Soft-RoCE rings with a write(2) */
	_Atomic uint64_t soft_arms;      /* it takes one for each ibv_req_notify_cq() too */
	_Atomic uint64_t allocations;
};

/* glibc's own names for its allocator; dlsym() would call the functions below. */
void *libc_malloc(size_t size) __asm__("__libc_malloc");
void *libc_calloc(size_t count, size_t size) __asm__("__libc_calloc");
void *libc_realloc(void *memory, size_t size) __asm__("__libc_realloc");
void *libc_memalign(size_t alignment, size_t size) __asm__("__libc_memalign");

static struct counters before_main;
static struct counters *counters = &before_main;
static int (*real_post_send)(struct ibv_qp *qp, struct ibv_send_wr *chain,
			     struct ibv_send_wr **refused);
static int (*real_arm)(struct ibv_cq *cq, int solicited_only);
static _Atomic int is_soft_roce;

__attribute__((constructor)) static void map_counters(void)
{
	const char *path = getenv("BENCH_COUNTERS");
	int fd = path != NULL ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
	void *shared = MAP_FAILED;

	if (fd >= 0 && ftruncate(fd, sizeof(*counters)) == 0)
		shared = mmap(NULL, sizeof(*counters), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (shared == MAP_FAILED) {
		perror("cannot map the file that BENCH_COUNTERS names");
		_exit(1);
	}
	close(fd);
	counters = shared;
}

static int count_post_send(struct ibv_qp *qp, struct ibv_send_wr *chain,
			   struct ibv_send_wr **refused)
{
	counters->doorbells++;
	counters->soft_doorbells += is_soft_roce;
	return real_post_send(qp, chain, refused);
}

static int count_arm(struct ibv_cq *cq, int solicited_only)
{
	counters->soft_arms += is_soft_roce;
	return real_arm(cq, solicited_only);
}

/* Those verbs are inline and call through the device's table, so that is where we step in. */
struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *(*real)(struct ibv_context *) = dlsym(RTLD_NEXT, "ibv_alloc_pd");
	Dl_info provider;

	if (real_post_send == NULL && dladdr(context->ops.post_send, &provider) != 0) {
		real_post_send = context->ops.post_send;
		real_arm = context->ops.req_notify_cq;
		is_soft_roce = strstr(provider.dli_fname, "librxe") != NULL;
	}
	if (context->ops.post_send == real_post_send) {
		context->ops.post_send = count_post_send;
		context->ops.req_notify_cq = count_arm;
	}
	return real(context);
}

void *malloc(size_t size)
{
	counters->allocations++;
	return libc_malloc(size);
}

void *calloc(size_t nmemb, size_t size)
{
	counters->allocations++;
	return libc_calloc(nmemb, size);
}

void *realloc(void *ptr, size_t size)
{
	counters->allocations++;
	return libc_realloc(ptr, size);
}

void *aligned_alloc(size_t alignment, size_t size)
{
	counters->allocations++;
	return libc_memalign(alignment, size);
}

int posix_memalign(void **memptr, size_t alignment, size_t size)
{
	*memptr = aligned_alloc(alignment, size);
	return *memptr != NULL ? 0 : ENOMEM;
}
