/* The parts of the RDMA link that judge and explain. */
#include <endian.h>
#include <netinet/in.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "common/link/rdma/host.h"
#include "common/link/rdma/pd.h"
#include "common/link/rdma/strerror.h"
#include "common/link/rdma/wire.h"

static const struct link_info info = {.peer.ss_family = AF_INET, .device = "mlx5_0"};

static void access_follows_from_use(void **state)
{
	const enum ibv_transport_type ib = IBV_TRANSPORT_IB, iwarp = IBV_TRANSPORT_IWARP;
	const unsigned writable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
	const unsigned relaxed = IBV_ACCESS_RELAXED_ORDERING;

	assert_int_equal(mr_access_flags(LINK_USE_SOURCE, ib, VENDOR_MELLANOX), relaxed);
	assert_int_equal(mr_access_flags(LINK_USE_PEER_READS, iwarp, VENDOR_MELLANOX),
			 IBV_ACCESS_REMOTE_READ);
	assert_int_equal(mr_access_flags(LINK_USE_PEER_WRITES, ib, VENDOR_MELLANOX),
			 writable | relaxed);
	assert_int_equal(
		mr_access_flags(LINK_USE_PEER_READS | LINK_USE_PEER_WRITES, ib, VENDOR_MELLANOX),
		writable | IBV_ACCESS_REMOTE_READ);
	assert_int_equal(mr_access_flags(LINK_USE_DESTINATION, ib, VENDOR_MELLANOX),
			 IBV_ACCESS_LOCAL_WRITE | relaxed);
	assert_int_equal(mr_access_flags(LINK_USE_DESTINATION, iwarp, VENDOR_MELLANOX),
			 writable | relaxed);
	assert_int_equal(mr_access_flags(RDMA_USE_MESSAGES, iwarp, VENDOR_MELLANOX),
			 IBV_ACCESS_LOCAL_WRITE | relaxed);
	assert_int_equal(mr_access_flags(LINK_USE_PEER_WRITES, ib, VENDOR_SOFT_ROCE), writable);
}

static bool is_mixed(const char *verbs_path, const char *cm_path)
{
	return verbs_libraries_judge("1.14.44.0", verbs_path, cm_path).is_mixed;
}

static void mixed_libraries_are_noticed(void **state)
{
	assert_false(is_mixed("/lib/libibverbs.so.1.14.44.0", "/lib/librdmacm.so.1.3.44.0"));
	assert_false(is_mixed("/lib/libibverbs.so.1.14.56.1", "/lib/librdmacm.so.1.3.56.1"));
	assert_true(is_mixed("/lib/libibverbs.so.1.14.56.0", "/lib/librdmacm.so.1.3.44.0"));
	assert_true(is_mixed("/lib/libibverbs.so.1.0.0", "/lib/librdmacm.so.1.0.0"));
	assert_true(is_mixed("/lib/libibverbs.so.1.14.44.0", "/lib/ofed/librdmacm.so.1.3.44.0"));
	assert_true(is_mixed("/opt/ofed/libibverbs.so.1.14.44.0", "/librdmacm.so.1.3.44.0"));
}

static void every_completion_status_has_words(void **state)
{
	for (int status = IBV_WC_LOC_LEN_ERR; status <= IBV_WC_TM_RNDV_INCOMPLETE; status++) {
		struct ibv_wc completion = {.status = status, .vendor_err = 0x78};
		struct error error;

		assert_true(strerror_completion(&completion, "a SEND", &info, &error) < 0);
		if (status == IBV_WC_WR_FLUSH_ERR)
			continue;
		assert_non_null(strstr(error.text, "a SEND on mlx5_0"));
		assert_non_null(strstr(error.text, "vendor code 0x78"));
		assert_non_null(strstr(error.text, "; "));
	}
}

static void a_rejection_tells_a_refusal_from_an_empty_port(void **state)
{
	struct cm_event event = {.type = RDMA_CM_EVENT_REJECTED, .status = 8};
	struct rdma_preamble preamble = {.magic = htole32(RDMA_MAGIC)};
	struct error error;

	assert_int_equal(strerror_cm_event(&event, &info, &error), -ECONNREFUSED);
	event.status = -ECONNREFUSED;
	assert_int_equal(strerror_cm_event(&event, &info, &error), -ECONNREFUSED);
	event.status = -ECONNRESET; /* irdma's word for it */
	assert_int_equal(strerror_cm_event(&event, &info, &error), -ECONNREFUSED);
	event.status = 10;
	assert_int_equal(strerror_cm_event(&event, &info, &error), -ECONNRESET);

	memset(event.data, 'x', sizeof(event.data)); /* a reason with no terminator */
	memcpy(event.data, &preamble, sizeof(preamble));
	assert_int_equal(strerror_cm_event(&event, &info, &error), -ECONNABORTED);
	assert_int_equal(strlen(error.text), LINK_REJECTION_BYTES);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(access_follows_from_use),
		cmocka_unit_test(mixed_libraries_are_noticed),
		cmocka_unit_test(every_completion_status_has_words),
		cmocka_unit_test(a_rejection_tells_a_refusal_from_an_empty_port),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
