/* Spreads connections over the volume's queues, and passes events between their threads. */
#include "client/nbd/listener.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "client/nbd/acceptor.h"
#include "client/nbd/conn.h"
#include "common/base/log.h"

/* How long a hand-over waits for unfinished handshakes, and for a peer that makes no progress. */
#define HANDSHAKES_TIMEOUT SECOND
#define HANDSHAKES_CHECK_INTERVAL (10 * MILLISECOND)
#define HAND_OVER_TIMEOUT (5 * SECOND)

/* One queue's worker, and the tasks that are posted to and from its loop. */
struct shard {
	struct nbd_listener *listener;
	struct loop *loop;
	struct nbd_worker worker;
	atomic_uint conn_count; /* raised by the main loop, lowered by the worker */
	bool is_stopping;
	struct task recheck, find_kernels, stop, retire; /* to the worker */
	struct task drained, retired;                    /* to the main loop */
};

struct nbd_listener {
	struct loop *main_loop;
	struct nbd_acceptor acceptor;
	struct nbd_hangup_fence fence;
	pthread_mutex_t peers_lock;
	struct nbd_peer_list peers; /* a descriptor leaves it before it is closed */
	struct task *new_peers;     /* may be NULL */

	struct task *stopped;
	bool is_handing_over;
	struct nbd_peer_list *handed; /* NULL unless the caller takes the connections */
	struct timer handshakes_timer;
	uint64_t handshakes_deadline;
	unsigned awaited_count; /* shards that have yet to finish this step of the stop */
	unsigned shard_count;
	struct shard shards[VOLUME_QUEUES_MAX];
};

struct nbd_peer nbd_peer_of(int fd, const struct nbd_negotiated *negotiated, bool is_adopted)
{
	struct ucred credentials = {0};
	socklen_t size = sizeof(credentials);

	getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size);
	return (struct nbd_peer){fd, *negotiated, credentials.pid, .is_adopted = is_adopted};
}

/* With the lock held. NULL if it has been removed. */
static struct nbd_peer *find_peer(struct nbd_listener *listener, int fd)
{
	for (unsigned i = 0; i < listener->peers.count; i++)
		if (listener->peers.peers[i].fd == fd)
			return &listener->peers.peers[i];
	return NULL;
}

unsigned nbd_listener_conn_count(const struct nbd_listener *listener)
{
	unsigned count = 0;

	for (unsigned i = 0; i < listener->shard_count; i++)
		count += listener->shards[i].conn_count;
	return count;
}

static bool is_full(struct nbd_acceptor *acceptor)
{
	return nbd_listener_conn_count(container_of(acceptor, struct nbd_listener, acceptor)) >=
	       NBD_CONNS_MAX;
}

static void start_conn(struct shard *shard, int fd, const struct nbd_negotiated *negotiated,
		       bool is_adopted)
{
	struct nbd_listener *listener = shard->listener;

	shard->conn_count++;
	pthread_mutex_lock(&listener->peers_lock);
	assert(listener->peers.count < NBD_CONNS_MAX);
	listener->peers.peers[listener->peers.count++] = nbd_peer_of(fd, negotiated, is_adopted);
	pthread_mutex_unlock(&listener->peers_lock);
	nbd_conn_start(&shard->worker, fd, negotiated);
}

static void admit(struct nbd_acceptor *acceptor, int fd, const struct nbd_negotiated *negotiated)
{
	struct nbd_listener *listener = container_of(acceptor, struct nbd_listener, acceptor);
	struct shard *least_busy = &listener->shards[0];

	if (is_full(acceptor)) {
		log_limited(LOG_LEVEL_WARNING,
			    "dropped an NBD client, since %d are connected; close another first",
			    NBD_CONNS_MAX);
		fd_close(&fd);
		return;
	}
	for (unsigned i = 1; i < listener->shard_count; i++)
		if (listener->shards[i].conn_count < least_busy->conn_count)
			least_busy = &listener->shards[i];
	start_conn(least_busy, fd, negotiated, false);
}

void nbd_listener_adopt(struct nbd_listener *listener, int fd,
			const struct nbd_negotiated *negotiated, unsigned queue_index)
{
	start_conn(&listener->shards[queue_index % listener->shard_count], fd, negotiated, true);
}

void nbd_listener_list_peers(struct nbd_listener *listener, struct nbd_peer_list *list)
{
	pthread_mutex_lock(&listener->peers_lock);
	*list = listener->peers;
	pthread_mutex_unlock(&listener->peers_lock);
}

void nbd_listener_hang_up(struct nbd_listener *listener, pid_t pid)
{
	pthread_mutex_lock(&listener->peers_lock);
	for (unsigned i = 0; i < listener->peers.count; i++)
		if (listener->peers.peers[i].pid == pid)
			shutdown(listener->peers.peers[i].fd, SHUT_RDWR);
	pthread_mutex_unlock(&listener->peers_lock);
}

void nbd_listener_report_new_peers(struct nbd_listener *listener, struct task *task)
{
	listener->new_peers = task;
}

static void on_conn_spoke(struct nbd_worker *worker, int fd)
{
	struct nbd_listener *listener = container_of(worker, struct shard, worker)->listener;

	if (listener->new_peers == NULL)
		return;
	pthread_mutex_lock(&listener->peers_lock);
	find_peer(listener, fd)->is_new = true;
	pthread_mutex_unlock(&listener->peers_lock);
	loop_post(listener->main_loop, listener->new_peers);
}

bool nbd_listener_take_new_peer(struct nbd_listener *listener, struct nbd_peer *peer)
{
	bool is_found = false;

	pthread_mutex_lock(&listener->peers_lock);
	for (unsigned i = 0; i < listener->peers.count && !is_found; i++) {
		*peer = listener->peers.peers[i];
		is_found = peer->is_new;
		listener->peers.peers[i].is_new = false;
	}
	pthread_mutex_unlock(&listener->peers_lock);
	return is_found;
}

/* Only the main loop adds peers, so within its turn a descriptor cannot come to mean another. */
void nbd_listener_note_kernel(struct nbd_listener *listener, const struct nbd_peer *peer)
{
	pthread_mutex_lock(&listener->peers_lock);

	struct nbd_peer *listed = find_peer(listener, peer->fd);

	if (listed != NULL)
		listed->negotiated.is_kernel = true;
	pthread_mutex_unlock(&listener->peers_lock);
	for (unsigned i = 0; i < listener->shard_count; i++)
		loop_post(listener->shards[i].loop, &listener->shards[i].find_kernels);
}

static void on_find_kernels(struct task *task)
{
	struct shard *shard = container_of(task, struct shard, find_kernels);
	struct nbd_peer_list list;

	nbd_listener_list_peers(shard->listener, &list);
	for (unsigned i = 0; i < list.count; i++)
		if (list.peers[i].negotiated.is_kernel)
			nbd_worker_note_kernel(&shard->worker, list.peers[i].fd);
}

/* What is left in the list at the end is what was handed over. */
static void on_conn_closed(struct nbd_worker *worker, int fd, bool is_handed_over)
{
	struct nbd_listener *listener = container_of(worker, struct shard, worker)->listener;

	if (!is_handed_over || listener->handed == NULL) {
		pthread_mutex_lock(&listener->peers_lock);

		struct nbd_peer *peer = find_peer(listener, fd);

		*peer = listener->peers.peers[--listener->peers.count];
		pthread_mutex_unlock(&listener->peers_lock);
		fd_close(&fd);
	}
	for (unsigned i = 0; i < listener->shard_count; i++)
		loop_post(listener->shards[i].loop, &listener->shards[i].recheck);
}

static void on_recheck(struct task *task)
{
	nbd_worker_recheck_fence(&container_of(task, struct shard, recheck)->worker);
}

static void report_if_drained(struct shard *shard)
{
	if (shard->is_stopping && !nbd_worker_has_conns(&shard->worker))
		loop_post(shard->listener->main_loop, &shard->drained);
}

static void on_conn_ended(struct nbd_worker *worker)
{
	struct shard *shard = container_of(worker, struct shard, worker);

	shard->conn_count--;
	report_if_drained(shard);
}

static void on_stop(struct task *task)
{
	struct shard *shard = container_of(task, struct shard, stop);

	shard->is_stopping = true;
	if (shard->listener->is_handing_over)
		nbd_worker_hand_over(&shard->worker,
				     shard->listener->handed != NULL ? HAND_OVER_TIMEOUT : FOREVER);
	else
		nbd_worker_stop(&shard->worker);
	report_if_drained(shard);
}

/* Once all are drained nobody posts a recheck, so `retire` is the last task of each shard. */
static void on_drained(struct task *task)
{
	struct nbd_listener *listener = container_of(task, struct shard, drained)->listener;

	if (--listener->awaited_count > 0)
		return;
	listener->awaited_count = listener->shard_count;
	for (unsigned i = 0; i < listener->shard_count; i++)
		loop_post(listener->shards[i].loop, &listener->shards[i].retire);
}

static void on_retire(struct task *task)
{
	struct shard *shard = container_of(task, struct shard, retire);

	nbd_worker_destroy(&shard->worker);
	loop_post(shard->listener->main_loop, &shard->retired);
}

static void on_retired(struct task *task)
{
	struct nbd_listener *listener = container_of(task, struct shard, retired)->listener;

	if (--listener->awaited_count > 0)
		return;
	if (listener->handed != NULL)
		*listener->handed = listener->peers;
	loop_post(listener->main_loop, listener->stopped);
	pthread_mutex_destroy(&listener->peers_lock);
	free(listener);
}

static void stop_shards(struct nbd_listener *listener)
{
	nbd_acceptor_close(&listener->acceptor);
	listener->awaited_count = listener->shard_count;
	for (unsigned i = 0; i < listener->shard_count; i++)
		loop_post(listener->shards[i].loop, &listener->shards[i].stop);
}

void nbd_listener_stop(struct nbd_listener *listener, struct task *stopped)
{
	listener->stopped = stopped;
	stop_shards(listener);
}

/* A handshake cannot be handed over, so those under way get a moment to finish. */
static void await_handshakes(struct timer *timer)
{
	struct nbd_listener *listener = container_of(timer, struct nbd_listener, handshakes_timer);

	if (nbd_acceptor_is_idle(&listener->acceptor) ||
	    loop_now(listener->main_loop) >= listener->handshakes_deadline)
		stop_shards(listener);
	else
		timer_start(timer, listener->main_loop, HANDSHAKES_CHECK_INTERVAL);
}

void nbd_listener_hand_over(struct nbd_listener *listener, struct nbd_peer_list *handed,
			    struct task *stopped)
{
	listener->stopped = stopped;
	listener->is_handing_over = true;
	listener->handed = handed;
	listener->handshakes_timer.expired = await_handshakes;
	listener->handshakes_deadline = loop_now(listener->main_loop) + HANDSHAKES_TIMEOUT;
	nbd_acceptor_give_up_socket(&listener->acceptor);
	await_handshakes(&listener->handshakes_timer);
}

static void add_shard(struct nbd_listener *listener, const struct volume *volume,
		      const struct volume_queue *queue)
{
	struct shard *shard = &listener->shards[listener->shard_count++];

	shard->listener = listener;
	shard->loop = queue->loop;
	shard->recheck.run = on_recheck;
	shard->find_kernels.run = on_find_kernels;
	shard->stop.run = on_stop;
	shard->drained.run = on_drained;
	shard->retire.run = on_retire;
	shard->retired.run = on_retired;
	shard->worker.conn_closed = on_conn_closed;
	shard->worker.conn_ended = on_conn_ended;
	shard->worker.conn_spoke = on_conn_spoke;
	nbd_worker_init(&shard->worker, volume, queue, &listener->fence);
}

struct nbd_listener *nbd_listener_start(struct loop *main_loop, struct volume *volume,
					const struct unix_socket *listening)
{
	struct nbd_listener *listener = allocate(sizeof(*listener));

	listener->main_loop = main_loop;
	listener->acceptor = (struct nbd_acceptor){
		.loop = main_loop,
		.volume = volume,
		.is_full = is_full,
		.admit = admit,
	};
	nbd_hangup_fence_init(&listener->fence);
	pthread_mutex_init(&listener->peers_lock, NULL);
	for (unsigned i = 0; i < volume->queue_count; i++)
		add_shard(listener, volume, &volume->queues[i]);
	nbd_acceptor_open(&listener->acceptor, listening);
	return listener;
}
