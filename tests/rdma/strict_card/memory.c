/* Registered memory, as the drivers of real cards treat it. */
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/rdma/strict_card/card.h"

enum {
	HUGE_PAGE_BYTES = 2 << 20,
	SEND_ENTRY_BYTES = 256 + 64, /* with its completion */
};

/* Not through libc, whose mmap() a sanitizer may be setting up. */
static void *real_mmap(void *address, size_t length, int protection, int flags, int fd,
		       off_t offset)
{
	return (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
}

/*
 * With THP, a large mapping that the kernel places joins its neighbour, and so as a rule begins
 * inside a huge page. For mlx4 we make sure of it.
 */
void *mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset)
{
	if (!has_profile(PROFILE_MLX4) || addr != NULL || len < 2 * (size_t)HUGE_PAGE_BYTES ||
	    prot != (PROT_READ | PROT_WRITE) || flags != (MAP_PRIVATE | MAP_ANONYMOUS))
		return real_mmap(addr, len, prot, flags, fd, offset);

	char *wider = real_mmap(NULL, len + 2 * (size_t)HUGE_PAGE_BYTES, prot, flags, fd, offset);

	if (wider == MAP_FAILED)
		return wider;
	return wider + (round_up((uintptr_t)wider, HUGE_PAGE_BYTES) - (uintptr_t)wider) +
	       HUGE_PAGE_BYTES / 2;
}

/* With 64-bit file offsets, the name above is mmap64. */
void *plain_mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset) __asm__("mmap");
void *plain_mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset)
{
	return mmap(addr, len, prot, flags, fd, offset);
}

/*
 * mlx4 lists the huge pages that hold a region, and takes the offset in the first from the iova. A
 * region with nothing mapped before it does not begin inside a huge page.
 */
static void *where_the_card_begins(char *address, uint64_t iova)
{
	size_t shift = ((uintptr_t)address - iova) % HUGE_PAGE_BYTES;

	if (!has_profile(PROFILE_MLX4) || madvise(address - shift, shift, MADV_POPULATE_WRITE) != 0)
		return address;
	return address - shift;
}

static int registration_fault(struct ibv_pd *pd, size_t length)
{
	if (object_of(pd)->is_dead)
		return EIO;
	if (length > MR_LIMIT_BYTES && has_profile(PROFILE_REPORTED_MR_LIMIT))
		return ENOMEM; /* as bnxt_re */
	if (length > MR_LIMIT_BYTES && has_profile(PROFILE_HIDDEN_MR_LIMIT))
		return EINVAL; /* as cxgb4 */
	return 0;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				unsigned access)
{
	SLOW_CALL();
	require(!(access & IBV_ACCESS_REMOTE_WRITE) || (access & IBV_ACCESS_LOCAL_WRITE),
		"REMOTE_WRITE without LOCAL_WRITE");
	require((uintptr_t)addr % 4096 == iova % 4096, "an iova with another page offset");
	require(!has_profile(PROFILE_MLX4_LARGE_PAGES) || ((uintptr_t)addr - iova) % (2 * GIB) == 0,
		"an iova that mlx4 could shift");
	require(!(access & IBV_ACCESS_RELAXED_ORDERING) || !(access & IBV_ACCESS_REMOTE_READ),
		"relaxed ordering where a READ must prove that writes are in place");
	require(!(access & IBV_ACCESS_RELAXED_ORDERING) || has_profile(PROFILE_MELLANOX),
		"relaxed ordering on a card that may not know it");
	if (should_fail(__func__))
		return NULL;
	tally_wish(access & IBV_ACCESS_RELAXED_ORDERING ? "relaxed region" : "ordered region");
	errno = registration_fault(pd, length);
	if (errno != 0)
		return NULL;
	if (has_profile(PROFILE_IGNORED_IOVA))
		iova = (uintptr_t)addr;

	struct ibv_mr *mr =
		REAL(ibv_reg_mr_iova2)(pd, where_the_card_begins(addr, iova), length, iova, access);
	struct object *object = object_add(OBJECT_MR, mr, pd, NULL);

	if (object != NULL) {
		object->mr.iova = iova;
		object->mr.address = (uintptr_t)addr;
		object->mr.access = access;
	}
	return mr;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	SLOW_CALL();
	/* Intel's and Chelsio's drivers send the card nothing for a reset. */
	list_for_each(object, &objects, struct object, node)
		require(!has_profile(PROFILE_IWARP) || object->kind != OBJECT_QP ||
				object->qp.receive_key != mr->lkey,
			"a queue pair's buffers are let go before it is destroyed");
	require(!has_profile(PROFILE_LOST_ACKS) || !traffic_may_reread(mr),
		"a region is let go while a WRITE may be sent again");

	int fault = object_remove(mr, __func__);
	int result = REAL(ibv_dereg_mr)(mr);

	return result != 0 ? result : fault;
}

bool pin_queues(struct object *qp, struct ibv_pd *pd)
{
	size_t depth = 1;

	if (!has_profile(PROFILE_PINNED_QUEUES))
		return true;
	while (depth < qp->qp.cap.max_send_wr)
		depth *= 2;

	size_t size = depth * SEND_ENTRY_BYTES + 4096;
	void *pages =
		real_mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	qp->qp.pinned = REAL(ibv_reg_mr_iova2)(pd, pages, size, (uintptr_t)pages, 0);
	if (qp->qp.pinned == NULL)
		munmap(pages, size);
	return qp->qp.pinned != NULL;
}

void unpin_queues(struct object *qp)
{
	if (qp->qp.pinned == NULL)
		return;

	struct ibv_mr pinned = *qp->qp.pinned;

	REAL(ibv_dereg_mr)(qp->qp.pinned);
	munmap(pinned.addr, pinned.length);
}
