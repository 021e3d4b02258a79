/* What a backend's disk promises beyond the right bytes: syncs, damage, holes and errors. */
#include <semaphore.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "common/cli/log_output.h"
#include "server/backend/request.h"
#include "tests/unit/backend_rig.h"

static struct scratch_file file;
static struct rig rig;

/* Stands in for the C library's, so that a test can count, hold and fail the backend's syncs. */
static struct {
	atomic_int count;
	atomic_int next_error;
	atomic_bool is_held;
	sem_t has_begun, may_end;
} syncs;

int fdatasync(int fildes)
{
	syncs.count++;
	if (syncs.is_held) {
		sem_post(&syncs.has_begun);
		sem_wait(&syncs.may_end);
	}
	errno = atomic_exchange(&syncs.next_error, 0);
	return errno != 0 ? -1 : 0;
}

static atomic_int pwrite_count, pwrite_delay_us, seek_hole_count;

ssize_t pwrite(int fd, const void *buf, size_t nbytes, off_t offset)
{
	pwrite_count++;
	if (pwrite_delay_us > 0)
		usleep((unsigned)atomic_exchange(&pwrite_delay_us, 0));
	return syscall(SYS_pwrite64, fd, buf, nbytes, offset);
}

off_t lseek(int fd, off_t offset, int whence)
{
	seek_hole_count += whence == SEEK_HOLE;
	return syscall(SYS_lseek, fd, offset, whence);
}

static void open_file(const char *directory, uint64_t size, enum backend_cache cache)
{
	struct backend_settings settings = settings_for(file.path);

	scratch_create(&file, directory, size);
	settings.cache = cache;
	rig = rig_open(settings);
}

static int tear_down(void **state)
{
	rig_close(&rig);
	scratch_remove(&file);
	syncs.count = pwrite_count = seek_hole_count = 0;
	syncs.is_held = false;
	return 0;
}

/* Turns the loop, and shows that a sync under way holds up no read. */
static void turn(void)
{
	assert_int_equal(rig_do(&rig, DISK_READ, 0, 0, 512), 0);
}

static void await_sync(const struct call *flush)
{
	while (sem_trywait(&syncs.has_begun) != 0) {
		assert_int_equal(flush->result, PENDING);
		turn();
	}
}

static void late_flushes_share_a_sync_of_their_own(void **state)
{
	struct call first, late[8];

	open_file(DISK_DIRECTORY, MIB, BACKEND_CACHE_DEFAULT);
	syncs.is_held = true;
	call_start(&rig, &first, (struct disk_op){.command = DISK_FLUSH});
	await_sync(&first);
	rig_fill(&rig, 0, 4096, 1);
	for (size_t i = 0; i < ARRAY_LENGTH(late); i++)
		call_start(&rig, &late[i], (struct disk_op){.command = DISK_FLUSH});
	turn();
	assert_int_equal(syncs.count, 1);
	sem_post(&syncs.may_end);
	assert_int_equal(call_wait(&rig, &first), 0);

	await_sync(&late[0]);
	for (size_t i = 0; i < ARRAY_LENGTH(late); i++)
		assert_int_equal(late[i].result, PENDING);
	sem_post(&syncs.may_end);
	for (size_t i = 0; i < ARRAY_LENGTH(late); i++)
		assert_int_equal(call_wait(&rig, &late[i]), 0);
	assert_int_equal(syncs.count, 2);
}

static void fua_syncs_after_each_kind_of_change(void **state)
{
	open_file(DISK_DIRECTORY, MIB, BACKEND_CACHE_DEFAULT);
	assert_int_equal(rig_do(&rig, DISK_WRITE, 0, 0, 8192), 0);
	assert_int_equal(syncs.count, 0);
	assert_int_equal(rig_do(&rig, DISK_WRITE, DISK_FUA, 0, 8192), 0);
	assert_int_equal(rig_do(&rig, DISK_ZERO, DISK_FUA, 0, 8192), 0);
	assert_int_equal(rig_do(&rig, DISK_TRIM, DISK_FUA, 0, 8192), 0);
	assert_int_equal(syncs.count, 3);
}

static void a_failed_sync_is_for_good(void **state)
{
	open_file(DISK_DIRECTORY, MIB, BACKEND_CACHE_DEFAULT);
	syncs.next_error = EIO;
	assert_int_equal(rig_do(&rig, DISK_WRITE, DISK_FUA, 0, 512), -EIO);
	assert_int_equal(rig.backend->fatal_error, BACKEND_SYNC_FAILED);
	assert_int_equal(rig_do(&rig, DISK_FLUSH, 0, 0, 0), -EIO);
	assert_int_equal(rig_do(&rig, DISK_READ, 0, 0, 512), -EIO);
	assert_int_equal(rig.backend->ops->sync(rig.backend), -EIO);
}

static void open_file_with_fua(void)
{
	open_file(DISK_DIRECTORY, MIB, BACKEND_CACHE_NONE);
	source_of(rig.backend)->has_cheap_fua = true;
}

static void a_disk_with_fua_needs_a_sync_only_for_part_of_a_block(void **state)
{
	open_file_with_fua();
	assert_int_equal(rig_do(&rig, DISK_WRITE, DISK_FUA, 0, 8192), 0);
	assert_int_equal(syncs.count, 0);
	assert_int_equal(rig_do(&rig, DISK_WRITE, DISK_FUA, 0, 100), 0);
	assert_int_equal(syncs.count, 1);
}

/* The descriptor is read-only for the first try, so that this fails. */
static int fail_a_write_with_fua(bool does_plain_write_work)
{
	int fd = source_of(rig.backend)->fd;
	int writable = dup(fd), read_only = open(file.path, O_RDONLY);
	struct call call;

	dup2(read_only, fd);
	call_start(&rig, &call,
		   (struct disk_op){.command = DISK_WRITE, .flags = DISK_FUA, .length = 4096});
	while (call.result == PENDING && !request_of(&call.op)->has_failed_fua)
		loop_turn(rig.loop);
	if (!does_plain_write_work)
		call_wait(&rig, &call);
	dup2(writable, fd);
	close(writable);
	close(read_only);
	return call_wait(&rig, &call);
}

static void a_failure_of_fua_alone_counts_as_a_failed_sync(void **state)
{
	open_file_with_fua();
	assert_int_equal(fail_a_write_with_fua(false), -EBADF);
	assert_int_equal(rig.backend->fatal_error, BACKEND_OK);
	assert_int_equal(fail_a_write_with_fua(true), -EIO);
	assert_int_equal(rig.backend->fatal_error, BACKEND_SYNC_FAILED);
}

static void a_request_in_parts_succeeds_only_if_all_do(void **state)
{
	struct rlimit limit;

	open_file(DISK_DIRECTORY, MIB, BACKEND_CACHE_NONE);
	source_of(rig.backend)->part_bytes = 64 * KIB;
	for (size_t i = 0; i < 200 * KIB; i++)
		rig.data[i] = (uint8_t)(i / 4096);
	assert_int_equal(rig_do(&rig, DISK_WRITE, 0, 4096, 200 * KIB), 0);
	for (uint8_t page = 0; page < 50; page++)
		rig_expect(&rig, (page + 1) * 4096UL, 4096, page);
	rig_expect(&rig, 204 * KIB, 300 * KIB, 0);

	getrlimit(RLIMIT_FSIZE, &limit);
	setrlimit(RLIMIT_FSIZE, &(struct rlimit){160 * KIB, limit.rlim_max});

	int short_result = rig_do(&rig, DISK_WRITE, 0, 0, 192 * KIB);
	int failed_result = rig_do(&rig, DISK_WRITE, 0, 0, 256 * KIB);

	setrlimit(RLIMIT_FSIZE, &limit);
	assert_int_equal(short_result, -EFBIG);
	assert_int_equal(failed_result, -EFBIG);
}

static void the_loop_writes_whole_pages_itself_until_that_is_slow(void **state)
{
	open_file(DISK_DIRECTORY, MIB, BACKEND_CACHE_DEFAULT);
	rig_fill(&rig, 512, 4096, 1);
	assert_int_equal(pwrite_count, 0);
	pwrite_delay_us = 200 * 1000;
	rig_fill(&rig, 0, 4096, 2);
	assert_int_equal(pwrite_count, 1);
	rig_fill(&rig, 4096, 4096, 2);
	assert_int_equal(pwrite_count, 1);
	rig_expect(&rig, 0, 8192, 2);
}

static void a_long_batch_of_writes_is_answered_bit_by_bit(void **state)
{
	struct call calls[4];

	open_file(DISK_DIRECTORY, MIB, BACKEND_CACHE_DEFAULT);
	memset(rig.data, 7, MIB);
	for (size_t i = 0; i < ARRAY_LENGTH(calls); i++)
		call_start(&rig, &calls[i],
			   (struct disk_op){.command = DISK_WRITE,
					    .offset = i * 256 * KIB,
					    .length = 256 * KIB});
	loop_turn(rig.loop);
	assert_int_equal(calls[0].result, 0);
	assert_int_equal(calls[1].result, PENDING);
	for (size_t i = 0; i < ARRAY_LENGTH(calls); i++)
		assert_int_equal(call_wait(&rig, &calls[i]), 0);
	rig_expect(&rig, 0, MIB, 7);
}

static void every_command_notices_a_shrink(void **state)
{
	const struct {
		const char *directory;
		enum backend_cache cache;
	} kinds[] = {{DISK_DIRECTORY, BACKEND_CACHE_WRITEBACK},
		     {DISK_DIRECTORY, BACKEND_CACHE_NONE},
		     {TMPFS_DIRECTORY, BACKEND_CACHE_WRITEBACK}};

	for (size_t i = 0; i < ARRAY_LENGTH(kinds) * DISK_COMMAND_COUNT; i++) {
		if (i > 0)
			tear_down(state);
		open_file(kinds[i / DISK_COMMAND_COUNT].directory, MIB,
			  kinds[i / DISK_COMMAND_COUNT].cache);
		assert_int_equal(ftruncate(file.fd, MIB - 100), 0);
		assert_int_equal(rig_do(&rig, i % DISK_COMMAND_COUNT, 0, MIB - 4096, 4096), -EIO);
		assert_int_equal(rig.backend->fatal_error, BACKEND_SHRUNK);
		assert_int_equal(status_of(file.path).st_size, MIB - 100);
		assert_int_equal(ftruncate(file.fd, MIB), 0);
		assert_int_equal(rig_do(&rig, DISK_READ, 0, MIB - 4096, 4096), -EIO);
	}
}

static void a_write_that_is_cut_short_fails_and_reads_go_on(void **state)
{
	struct rlimit limit;

	open_file(*state, MIB, BACKEND_CACHE_DEFAULT);
	rig_fill(&rig, 0, 4096, 5);
	getrlimit(RLIMIT_FSIZE, &limit);
	setrlimit(RLIMIT_FSIZE, &(struct rlimit){8192, limit.rlim_max});

	int result = rig_do(&rig, DISK_WRITE, 0, 4096, 8192);

	setrlimit(RLIMIT_FSIZE, &limit);
	assert_int_equal(result, -EFBIG);
	rig_expect(&rig, 0, 4096, 5);
	assert_int_equal(rig_do(&rig, DISK_FLUSH, 0, 0, 0), 0);
}

static void a_read_only_backend_changes_nothing(void **state)
{
	struct backend_settings settings = settings_for("memory:1M");

	settings.is_read_only = true;
	rig = rig_open(settings);
	assert_int_equal(rig_do(&rig, DISK_WRITE, 0, 0, 4096), -EPERM);
	assert_int_equal(rig_do(&rig, DISK_TRIM, 0, 0, 4096), -EPERM);
	assert_int_equal(rig_do(&rig, DISK_ZERO, 0, 0, 4096), -EPERM);
	assert_int_equal(rig_do(&rig, DISK_FLUSH, 0, 0, 0), 0);
}

/* In either order, nothing of the block's earlier contents may be left. */
static void a_small_write_does_not_undo_a_whole_one(void **state)
{
	static const enum disk_command rivals[] = {DISK_WRITE, DISK_ZERO, DISK_TRIM};
	struct call small, whole;

	open_file(DISK_DIRECTORY, MIB, BACKEND_CACHE_NONE);
	for (size_t i = 0; i < 300; i++) {
		rig_fill(&rig, 0, 4096, 9);
		memset(rig.data, 0, 4096);
		call_start(&rig, &small,
			   (struct disk_op){.command = DISK_WRITE, .offset = 100, .length = 3});
		call_start(&rig, &whole,
			   (struct disk_op){.command = rivals[i % 3], .length = 4096});
		assert_int_equal(call_wait(&rig, &small), 0);
		assert_int_equal(call_wait(&rig, &whole), 0);
		rig_expect(&rig, 0, 4096, 0);
	}
}

static uint64_t allocated_bytes(void)
{
	return (uint64_t)status_of(file.path).st_blocks * 512;
}

static void holes_stay_holes_and_fresh_data_is_data(void **state)
{
	const uint64_t far = 3 * KIB * GIB;

	open_file(*state, far + 4 * GIB, BACKEND_CACHE_DEFAULT);
	rig_expect(&rig, far, MIB, 0);
	assert_int_equal(allocated_bytes(), 0);
	rig_fill(&rig, far + 2 * MIB, MIB, 1);
	rig_fill(&rig, far + 3 * MIB, MIB, 1);

	const struct disk_extent expected[] = {
		{2 * MIB, DISK_EXTENT_HOLE | DISK_EXTENT_ZERO},
		{2 * MIB, 0},
		{UINT32_MAX - 4 * MIB, DISK_EXTENT_HOLE | DISK_EXTENT_ZERO},
	};

	assert_int_equal(rig_do(&rig, DISK_EXTENTS, 0, far, UINT32_MAX), 0);
	assert_memory_equal(rig.data, expected, sizeof(expected));

	assert_int_equal(rig_do(&rig, DISK_ZERO, DISK_NO_HOLE, far + 2 * MIB, 2 * MIB), 0);
	assert_true(allocated_bytes() >= 2 * MIB);
	assert_int_equal(rig_do(&rig, DISK_TRIM, 0, far + 2 * MIB, MIB), 0);
	assert_int_equal(rig_do(&rig, DISK_ZERO, DISK_FAST_ZERO, far + 3 * MIB, 3 * GIB), 0);
	assert_true(allocated_bytes() < MIB);
}

static void expect_extents(uint64_t offset, uint32_t length, const struct disk_extent *expected,
			   size_t count)
{
	assert_int_equal(rig_do(&rig, DISK_EXTENTS, 0, offset, length), 0);
	assert_memory_equal(rig.data, expected, count * sizeof(*expected));
}

/* Once in the page cache and once on the disk, with some of the data in space set aside before. */
static void a_small_extent_query_never_looks_for_the_next_hole(void **state)
{
	const uint32_t hole = DISK_EXTENT_HOLE | DISK_EXTENT_ZERO;

	open_file(*state, GIB, BACKEND_CACHE_DEFAULT);
	assert_int_equal(fallocate(file.fd, 0, 6 * MIB, MIB), 0);
	rig_fill(&rig, 2 * MIB, MIB, 1);
	rig_fill(&rig, 6 * MIB, MIB, 1);
	for (int round = 0; round < 2; round++) {
		expect_extents(2 * MIB + 100, 4096, (struct disk_extent[]){{4096, 0}}, 1);
		expect_extents(3 * MIB - 100, 4096, (struct disk_extent[]){{100, 0}, {3996, hole}},
			       2);
		expect_extents(
			0, 8 * MIB,
			(struct disk_extent[]){
				{2 * MIB, hole}, {MIB, 0}, {3 * MIB, hole}, {MIB, 0}, {MIB, hole}},
			5);
		assert_int_equal(fsync(file.fd), 0);
	}
	assert_int_equal(seek_hole_count, 0);
}

static void no_page_leaves_a_source_that_may_be_pinned(void **state)
{
	struct backend_settings settings = settings_for(file.path);

	scratch_create(&file, TMPFS_DIRECTORY, MIB);
	settings.data_path = DATA_PATH_ONE_SIDED;
	rig = rig_open(settings);
	rig_fill(&rig, 0, MIB, 3);
	assert_int_equal(rig_do(&rig, DISK_TRIM, 0, 0, MIB), 0);
	assert_int_equal(rig_do(&rig, DISK_ZERO, DISK_FAST_ZERO, 0, MIB), -ENOTSUP);
	rig_expect(&rig, 0, MIB, 3);
	assert_int_equal(rig_do(&rig, DISK_ZERO, 0, 0, MIB), 0);
	assert_true(allocated_bytes() >= MIB);
	rig_expect(&rig, 0, MIB, 0);
}

static void a_staged_tmpfs_file_is_not_our_resident_memory(void **state)
{
	char status[8192];

	open_file(TMPFS_DIRECTORY, 16 * MIB, BACKEND_CACHE_DEFAULT);
	for (uint64_t offset = 0; offset < 16 * MIB; offset += MIB) {
		rig_fill(&rig, offset, MIB, 1);
		rig_expect(&rig, offset, MIB, 1);
	}
	assert_int_equal(host_read_text("/proc/self/status", status, sizeof(status)), 0);
	assert_in_range(strtoul(strstr(status, "RssShmem:") + strlen("RssShmem:"), NULL, 10), 0,
			1024);
}

#define TEST(name) cmocka_unit_test_teardown(name, tear_down)
#define TEST_IN(directory, name)                                                                   \
	{                                                                                          \
#name " in " directory, name, NULL, tear_down, (void *)(directory)                 \
	}

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(late_flushes_share_a_sync_of_their_own),
		TEST(fua_syncs_after_each_kind_of_change),
		TEST(a_failed_sync_is_for_good),
		TEST(a_disk_with_fua_needs_a_sync_only_for_part_of_a_block),
		TEST(a_failure_of_fua_alone_counts_as_a_failed_sync),
		TEST(a_request_in_parts_succeeds_only_if_all_do),
		TEST(the_loop_writes_whole_pages_itself_until_that_is_slow),
		TEST(a_long_batch_of_writes_is_answered_bit_by_bit),
		TEST(every_command_notices_a_shrink),
		TEST_IN(DISK_DIRECTORY, a_write_that_is_cut_short_fails_and_reads_go_on),
		TEST_IN(TMPFS_DIRECTORY, a_write_that_is_cut_short_fails_and_reads_go_on),
		TEST(a_read_only_backend_changes_nothing),
		TEST(a_small_write_does_not_undo_a_whole_one),
		TEST_IN(DISK_DIRECTORY, holes_stay_holes_and_fresh_data_is_data),
		TEST_IN(TMPFS_DIRECTORY, holes_stay_holes_and_fresh_data_is_data),
		TEST_IN(DISK_DIRECTORY, a_small_extent_query_never_looks_for_the_next_hole),
		TEST_IN(TMPFS_DIRECTORY, a_small_extent_query_never_looks_for_the_next_hole),
		TEST(no_page_leaves_a_source_that_may_be_pinned),
		TEST(a_staged_tmpfs_file_is_not_our_resident_memory),
	};

	sem_init(&syncs.has_begun, 0, 0);
	sem_init(&syncs.may_end, 0, 0);
	log_set_threshold(LOG_LEVEL_SILENT);
	return cmocka_run_group_tests_name("store I/O", tests, NULL, NULL);
}
