#include "common/link/rdma/zero_based.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/link/rdma/cm.h"
#include "common/link/rdma/interfaces.h"
#include "common/link/rdma/queues.h"
#include "common/link/rdma/strerror.h"
#include "common/loop/blocking_pool.h"

#define RETRY_INTERVAL (60 * SECOND)

enum {
	TIMEOUT_MS = 3000,
	PAGE_BYTES = 4096,
	TRIAL_BYTES = 2 * PAGE_BYTES, /* the first page is read into the second */
	DEVICES_MAX = 64,
};

enum support {
	SUPPORT_UNKNOWN,
	SUPPORT_WORKS,
	SUPPORT_FAILS,
};

struct end {
	struct rdma_cm_id *id;
	struct queues queues;
};

struct trial {
	struct rdma_pd *pd;
	struct rdma_cm_id *listener;
	struct end connector, acceptor;
	bool awaits_request;
	uint8_t *pages;
	struct link_mr *true_mr, *zero_mr;
	struct device_user nobody; /* takes the queues' asynchronous events */
	struct error error;
	struct job ending;
};

static int check_call(struct trial *trial, int result)
{
	return result == 0 ? 0 : strerror_call(verbs_errno(), "connect to it", &trial->error);
}

static int expect(struct trial *trial, struct rdma_cm_id *id, enum rdma_cm_event_type type,
		  struct cm_event *event)
{
	if (cm_fetch_event(id, TIMEOUT_MS, event) == 0 && event->type == type)
		return 0;
	return error_set(&trial->error, -ETIMEDOUT, "no %s came", rdma_event_str(type));
}

static int create_queues(struct trial *trial, struct end *end)
{
	static const struct queue_params queue_params = {.message_count = 2};

	return queues_create(&end->queues, &trial->nobody, end->id, trial->pd, &queue_params,
			     &trial->error);
}

static int listen_on(struct trial *trial, const struct sockaddr_storage *address)
{
	struct sockaddr_storage any_port = socket_with_port(address, 0);
	int err = cm_create(&trial->listener, &trial->error);

	if (err == 0)
		err = check_call(trial,
				 rdma_bind_addr(trial->listener, (struct sockaddr *)&any_port));
	return err < 0 ? err : check_call(trial, rdma_listen(trial->listener, 1));
}

static int resolve(struct trial *trial, const struct sockaddr_storage *address)
{
	struct sockaddr_storage source = socket_with_port(address, 0);
	struct sockaddr_storage peer =
		socket_with_port(address, ntohs(rdma_get_src_port(trial->listener)));
	struct end *end = &trial->connector;
	struct cm_event event;
	int err = cm_create(&end->id, &trial->error);

	if (err == 0)
		err = check_call(trial, rdma_resolve_addr(end->id, (struct sockaddr *)&source,
							  (struct sockaddr *)&peer, TIMEOUT_MS));
	if (err == 0)
		err = expect(trial, end->id, RDMA_CM_EVENT_ADDR_RESOLVED, &event);
	if (err == 0)
		err = check_call(trial, rdma_resolve_route(end->id, TIMEOUT_MS));
	return err < 0 ? err : expect(trial, end->id, RDMA_CM_EVENT_ROUTE_RESOLVED, &event);
}

static int take_request(struct trial *trial)
{
	struct cm_event event;
	int err = expect(trial, trial->listener, RDMA_CM_EVENT_CONNECT_REQUEST, &event);

	trial->awaits_request = err < 0;
	if (err < 0)
		return err;
	err = cm_adopt(event.id, &trial->error);
	if (err < 0) {
		rdma_destroy_id(event.id);
		return err;
	}
	trial->acceptor.id = event.id;
	return create_queues(trial, &trial->acceptor);
}

static int connect_ends(struct trial *trial)
{
	struct rdma_conn_param parameters = {
		.initiator_depth = 1, .responder_resources = 1, .retry_count = 6};
	struct cm_event event;
	int err = create_queues(trial, &trial->connector);

	if (err == 0)
		err = check_call(trial, rdma_connect(trial->connector.id, &parameters));
	if (err == 0)
		err = take_request(trial);
	if (err == 0)
		err = check_call(trial, rdma_accept(trial->acceptor.id, &parameters));
	return err < 0 ? err
		       : expect(trial, trial->connector.id, RDMA_CM_EVENT_ESTABLISHED, &event);
}

static int add_mrs(struct trial *trial)
{
	unsigned uses = LINK_USE_PEER_READS | LINK_USE_DESTINATION;

	trial->pages = pages_map_at_random(TRIAL_BYTES, LINK_ZERO_BASED_ALIGNMENT);
	if (trial->pages == NULL)
		return error_set(&trial->error, -ENOMEM, "there is no memory");
	memset(trial->pages, 1, PAGE_BYTES);

	int err =
		mr_add(trial->pd, trial->pages, TRIAL_BYTES, uses, &trial->true_mr, &trial->error);

	return err < 0 ? err
		       : mr_add(trial->pd, trial->pages, TRIAL_BYTES, uses | LINK_USE_ZERO_BASED,
				&trial->zero_mr, &trial->error);
}

/* One READ tries the region both as a local and as a remote one. -EIO means that it went wrong. */
static int read_through(struct trial *trial, const struct link_mr *mr)
{
	uint8_t *copy = memset(trial->pages + PAGE_BYTES, 0, PAGE_BYTES);
	struct ibv_sge span = mr_span(mr, copy, PAGE_BYTES);
	struct ibv_send_wr *refused, request = {.sg_list = &span,
						.num_sge = 1,
						.opcode = IBV_WR_RDMA_READ,
						.send_flags = IBV_SEND_SIGNALED,
						.wr.rdma = {mr->address, mr->key}};
	struct ibv_wc completion;

	if (ibv_post_send(trial->connector.queues.qp, &request, &refused) != 0)
		return error_set(&trial->error, -EINVAL, "a READ could not be posted");
	for (int ms = 0; ibv_poll_cq(trial->connector.queues.cq, 1, &completion) < 1; ms++) {
		if (ms == TIMEOUT_MS)
			return error_set(&trial->error, -ETIMEDOUT, "a READ did not complete");
		usleep(1000);
	}
	if (completion.status != IBV_WC_SUCCESS || memcmp(trial->pages, copy, PAGE_BYTES) != 0)
		return error_set(&trial->error, -EIO, "a READ failed");
	return 0;
}

/* The acceptor goes first, which answers a connect that is still pending. */
static void end_trial(struct job *job)
{
	struct trial *trial = container_of(job, struct trial, ending);

	queues_destroy(&trial->acceptor.queues, trial->acceptor.id);
	cm_destroy(&trial->acceptor.id);
	cm_destroy(&trial->listener);
	queues_destroy(&trial->connector.queues, trial->connector.id);
	cm_destroy(&trial->connector.id);
	mr_remove(trial->true_mr);
	mr_remove(trial->zero_mr);
	pages_unmap(trial->pages, TRIAL_BYTES);
	pd_release(trial->pd);
	free(trial);
}

/* An iWARP connect that has reached nobody can take minutes to destroy. */
static void dispose_of(struct trial *trial)
{
	trial->ending.work = end_trial;
	if (trial->awaits_request)
		blocking_pool_hand_off(&trial->ending);
	else
		end_trial(&trial->ending);
}

/* Only a failure where the true address has just worked counts against the device. */
static enum support try_device(struct ibv_context *verbs, const struct sockaddr_storage *address)
{
	struct trial *trial = allocate(sizeof(*trial));
	enum support support = SUPPORT_UNKNOWN;
	int err = pd_create(verbs, NULL, &trial->pd, &trial->error);

	if (err == 0)
		err = add_mrs(trial);
	if (err == 0)
		err = listen_on(trial, address);
	if (err == 0)
		err = resolve(trial, address);
	if (err == 0)
		err = connect_ends(trial);
	if (err == 0)
		err = read_through(trial, trial->true_mr);
	if (err == 0) {
		err = read_through(trial, trial->zero_mr);
		if (err == 0 || err == -EIO)
			support = err == 0 ? SUPPORT_WORKS : SUPPORT_FAILS;
	}
	if (support == SUPPORT_UNKNOWN)
		log_warning("cannot test whether %s can serve a peer of an older release (%s); if "
			    "transfers fail, upgrade that peer",
			    verbs->device->name, trial->error.text);
	dispose_of(trial);
	return support;
}

bool zero_based_works(struct ibv_context *verbs, const struct sockaddr_storage *address)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static struct known_device {
		char name[IBV_SYSFS_NAME_MAX];
		enum support support;
		uint64_t next_try; /* while that is unknown */
	} devices[DEVICES_MAX];
	const char *name = verbs->device->name;
	struct known_device *known = devices;

	pthread_mutex_lock(&lock);
	while (known < devices + DEVICES_MAX - 1 && known->name[0] != '\0' &&
	       strcmp(known->name, name) != 0)
		known++;
	if (strcmp(known->name, name) != 0 ||
	    (known->support == SUPPORT_UNKNOWN && clock_now() >= known->next_try)) {
		text_copy(known->name, sizeof(known->name), name);
		known->support = try_device(verbs, address);
		known->next_try = clock_now() + RETRY_INTERVAL;
	}

	bool works = known->support != SUPPORT_FAILS;

	pthread_mutex_unlock(&lock);
	return works;
}
