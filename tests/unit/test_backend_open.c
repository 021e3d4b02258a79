/* Opening a backend: bad sources, creation, locks, identity, pins and growth. */
#include <sys/wait.h>

#include "common/cli/log_output.h"
#include "tests/unit/backend_rig.h"

static struct scratch_file file, in_memory;

static int set_up(void **state)
{
	scratch_create(&file, DISK_DIRECTORY, MIB);
	scratch_create(&in_memory, TMPFS_DIRECTORY, MIB);
	return 0;
}

static int tear_down(void **state)
{
	scratch_remove(&file);
	scratch_remove(&in_memory);
	return 0;
}

static bool is_refused(struct backend_settings settings, int code, const char *words)
{
	struct error error = {.text = ""};
	struct backend *backend;
	int err = backend_open(&settings, &backend, &error);

	if (err == code && strstr(error.text, words) != NULL && strstr(error.text, "; ") != NULL)
		return true;
	print_error("got %d: %s\n", err, error.text);
	return false;
}

static struct id id_of_source(struct backend_settings settings)
{
	struct backend *backend = open_backend(settings);
	struct id id = backend->id;

	backend->ops->close(backend);
	return id;
}

static bool has_id(struct backend_settings settings, struct id id)
{
	struct id found = id_of_source(settings);

	return id_equal(&found, &id);
}

static void replace(struct scratch_file *scratch)
{
	scratch_remove(scratch);
	scratch->fd = open(scratch->path, O_RDWR | O_CREAT | O_EXCL, 0600);
	assert_int_equal(ftruncate(scratch->fd, MIB), 0);
}

static void bad_sources_get_a_cause_and_a_next_step(void **state)
{
	struct backend_settings contradictory = settings_for(file.path);

	contradictory.data_path = DATA_PATH_ONE_SIDED;
	contradictory.cache = BACKEND_CACHE_NONE;
	assert_true(is_refused(contradictory, -EINVAL, "--cache none"));
	assert_true(is_refused(settings_for(DISK_DIRECTORY), -EINVAL, "a directory"));
	assert_true(is_refused(settings_for("/dev/null"), -EINVAL, "a character device"));
	assert_true(is_refused(settings_for("/dev/null/x"), -ENOTDIR, "check the path"));
	assert_true(is_refused(settings_for("memory:10GG"), -EINVAL, "not a size"));
	assert_true(is_refused(settings_for("memory:0"), -EINVAL, "empty"));
	assert_true(is_refused(settings_for("memory:4000T"), -ENOMEM, "is available"));
	unlink(file.path);
	assert_true(is_refused(settings_for(file.path), -ENOENT, "--size"));
	assert_int_equal(mkfifo(file.path, 0600), 0);
	assert_true(is_refused(settings_for(file.path), -EINVAL, "a FIFO"));
}

static void a_file_that_may_only_be_read_needs_the_flag(void **state)
{
	struct backend_settings settings = settings_for(file.path);
	int status = -1;

	assert_int_equal(chmod(file.path, 0444), 0);

	pid_t child = fork();

	if (child == 0) {
		bool is_plain_user = geteuid() != 0 || setuid(65534) == 0;
		bool is_right = is_refused(settings, -EACCES, "give --read-only");
		struct backend *backend;
		struct error error;

		settings.is_read_only = true;
		_exit(!is_plain_user || !is_right ||
		      backend_open(&settings, &backend, &error) != 0);
	}
	waitpid(child, &status, 0);
	assert_int_equal(status, 0);
}

static void size_creates_a_missing_file_and_touches_no_other(void **state)
{
	struct backend_settings settings = settings_for(file.path);

	settings.size = 12345;
	id_of_source(settings);
	assert_int_equal(status_of(file.path).st_size, MIB);

	unlink(file.path);
	settings.is_read_only = true;
	assert_true(is_refused(settings, -ENOENT, "--read-only"));
	settings.is_read_only = false;
	id_of_source(settings);
	assert_int_equal(status_of(file.path).st_size, 12345);
	assert_int_equal(status_of(file.path).st_mode & 0777, 0600);
}

static void a_failed_open_leaves_no_new_file(void **state)
{
	struct backend_settings settings = settings_for(in_memory.path);

	unlink(in_memory.path);
	settings.size = MIB;
	settings.data_path = DATA_PATH_ONE_SIDED;
	settings.pinnable_bytes = 0;
	assert_true(is_refused(settings, -ENOMEM, "memlock"));
	assert_int_equal(access(in_memory.path, F_OK), -1);
}

static void readers_share_and_a_writer_is_alone(void **state)
{
	struct backend_settings writing = settings_for(file.path), reading = writing;
	struct backend *backend = open_backend(writing);

	reading.is_read_only = true;
	assert_true(is_refused(writing, -EBUSY, "in use"));
	assert_true(is_refused(reading, -EBUSY, "in use"));
	backend->ops->close(backend);

	backend = open_backend(reading);
	assert_true(has_id(reading, backend->id));
	assert_true(is_refused(writing, -EBUSY, "in use"));
	backend->ops->close(backend);

	/* How qemu announces that it writes. */
	struct flock lock = {.l_type = F_RDLCK, .l_start = 101, .l_len = 1};

	assert_int_equal(fcntl(file.fd, F_OFD_SETLK, &lock), 0);
	assert_true(is_refused(writing, -EBUSY, "in use"));
	assert_true(is_refused(reading, -EBUSY, "in use"));
}

static void identity_follows_the_file_not_its_name(void **state)
{
	struct backend_settings settings = settings_for(file.path), named = settings;
	struct id id = id_of_source(settings);

	named.id = "chosen";

	struct id named_id = id_of_source(named);

	assert_int_equal(pwrite(file.fd, "x", 1, 2 * MIB), 1);
	assert_true(has_id(settings, id));
	replace(&file);
	assert_false(has_id(settings, id));
	assert_true(has_id(named, named_id));
	named.id = "another";
	assert_false(has_id(named, named_id));
}

static void lost_contents_change_even_a_chosen_identity(void **state)
{
	struct backend_settings settings = settings_for(in_memory.path);

	settings.id = "chosen";

	struct id id = id_of_source(settings);

	assert_true(has_id(settings, id));
	replace(&in_memory);
	assert_false(has_id(settings, id));
	settings.source = "memory:4K";
	assert_false(has_id(settings, id_of_source(settings)));
}

static void expect_staged(struct backend_settings settings, const char *why)
{
	struct backend *backend = open_backend(settings);

	assert_int_equal(backend->pinning.mode, PIN_NOTHING);
	assert_non_null(strstr(backend->pinning.why_staged, why));
	backend->ops->close(backend);
}

static void auto_pins_everything_only_of_what_is_in_memory_already(void **state)
{
	struct backend_settings settings = settings_for(in_memory.path);

	expect_staged(settings, "sparse");
	assert_int_equal(status_of(in_memory.path).st_blocks, 0);
	assert_int_equal(fallocate(in_memory.fd, 0, 0, MIB), 0);
	settings.pinnable_bytes = MIB - 1;
	expect_staged(settings, "memlock");

	settings.pinnable_bytes = MIB;
	for (int is_read_only = 0; is_read_only <= 1; is_read_only++) {
		settings.is_read_only = is_read_only;

		struct backend *backend = open_backend(settings);

		assert_int_equal(backend->pinning.mode, PIN_EVERYTHING);
		assert_int_equal(backend->pinning.is_writable, !is_read_only);
		assert_true(backend->is_volatile);
		backend->ops->close(backend);
	}
	assert_int_equal(ftruncate(in_memory.fd, 0), 0);
	expect_staged(settings, "empty");
}

static uint8_t *map_byte(struct backend *backend, uint64_t offset)
{
	struct error error;
	void *base;

	assert_int_equal(backend->ops->map_part(backend, offset, 1, true, &base, &error), 0);
	return base;
}

static void a_mapped_part_shows_the_source_as_it_grows(void **state)
{
	const char *const sources[] = {in_memory.path, "memory:1000"};
	struct error error;

	for (size_t i = 0; i < ARRAY_LENGTH(sources); i++) {
		struct backend_settings settings = settings_for(sources[i]);

		settings.data_path = DATA_PATH_ONE_SIDED;

		struct rig rig = rig_open(settings);
		uint8_t *first = map_byte(rig.backend, 0);

		first[999] = 7;
		assert_int_equal(rig.backend->ops->grow(rig.backend, 3 * MIB + 1, &error), 0);
		assert_int_equal(rig.backend->ops->grow(rig.backend, 3 * MIB, &error), -EINVAL);
		assert_int_equal(rig.backend->ops->grow(rig.backend, KIB * GIB, &error), -ENOMEM);
		assert_int_equal(rig.backend->size, 3 * MIB + 1);

		uint8_t *last = map_byte(rig.backend, 3 * MIB);

		*last = 8;
		rig.backend->ops->unmap_part(rig.backend, first, 1);
		rig.backend->ops->unmap_part(rig.backend, last, 1);
		rig_expect(&rig, 999, 1, 7);
		rig_expect(&rig, 3 * MIB, 1, 8);
		rig_close(&rig);
	}
	assert_true((uint64_t)status_of(in_memory.path).st_blocks * 512 > 3 * MIB);
}

static void an_empty_file_grows_from_within_and_without(void **state)
{
	struct error error;

	assert_int_equal(ftruncate(file.fd, 0), 0);

	struct rig rig = rig_open(settings_for(file.path));

	assert_int_equal(rig.backend->size, 0);
	assert_int_equal(rig_do(&rig, DISK_FLUSH, 0, 0, 0), 0);
	assert_int_equal(rig.backend->ops->grow(rig.backend, 5000, &error), 0);
	assert_int_equal(status_of(file.path).st_size, 5000);
	assert_int_equal(ftruncate(file.fd, 9000), 0);
	rig.backend->ops->check_size(rig.backend);
	assert_int_equal(rig.backend->size, 9000);

	/* Asking for less than the file has by now must not cut it. */
	assert_int_equal(ftruncate(file.fd, 20000), 0);
	assert_int_equal(rig.backend->ops->grow(rig.backend, 10000, &error), 0);
	assert_int_equal(status_of(file.path).st_size, 20000);
	rig_close(&rig);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(bad_sources_get_a_cause_and_a_next_step),
		TEST(a_file_that_may_only_be_read_needs_the_flag),
		TEST(size_creates_a_missing_file_and_touches_no_other),
		TEST(a_failed_open_leaves_no_new_file),
		TEST(readers_share_and_a_writer_is_alone),
		TEST(identity_follows_the_file_not_its_name),
		TEST(lost_contents_change_even_a_chosen_identity),
		TEST(auto_pins_everything_only_of_what_is_in_memory_already),
		TEST(a_mapped_part_shows_the_source_as_it_grows),
		TEST(an_empty_file_grows_from_within_and_without),
	};

	log_set_threshold(LOG_LEVEL_SILENT);
	return cmocka_run_group_tests_name("store open", tests, NULL, NULL);
}
