/* Spreads connections over the volume's queues, and carries the news between their threads. */
#include "client/nbd/listener.h"

#include <stdlib.h>

#include "client/nbd/connection.h"
#include "client/nbd/lobby.h"
#include "common/base/log.h"

/* A worker, and the messages that pass between its loop and the others. */
struct station {
	struct nbd_listener *listener;
	struct loop *loop;
	struct nbd_worker worker;
	atomic_uint connection_count; /* raised by the main loop, lowered by the worker */
	bool is_stopping;
	struct task recheck, stop, retire; /* to the worker */
	struct task drained, retired;      /* to the main loop */
};

struct nbd_listener {
	struct loop *main_loop;
	struct nbd_lobby lobby;
	struct nbd_roster roster;
	struct task *stopped;
	void (*stop_connection)(struct nbd_connection *connection);
	unsigned awaited_count; /* stations that have yet to finish this step of the stop */
	unsigned station_count;
	struct station stations[VOLUME_QUEUES_MAX];
};

static bool is_full(struct nbd_lobby *lobby)
{
	struct nbd_listener *listener = container_of(lobby, struct nbd_listener, lobby);
	unsigned count = 0;

	for (unsigned i = 0; i < listener->station_count; i++)
		count += listener->stations[i].connection_count;
	return count >= NBD_CONNECTIONS_MAX;
}

static void admit(struct nbd_lobby *lobby, int fd, const struct nbd_terms *terms)
{
	struct nbd_listener *listener = container_of(lobby, struct nbd_listener, lobby);
	struct station *idlest = &listener->stations[0];

	if (is_full(lobby)) {
		log_limited(LOG_LEVEL_WARNING,
			    "dropped an NBD client, since %d are connected; close another first",
			    NBD_CONNECTIONS_MAX);
		fd_close(&fd);
		return;
	}
	for (unsigned i = 1; i < listener->station_count; i++)
		if (listener->stations[i].connection_count < idlest->connection_count)
			idlest = &listener->stations[i];
	idlest->connection_count++;
	nbd_connection_start(&idlest->worker, fd, terms);
}

void nbd_listener_adopt(struct nbd_listener *listener, int fd)
{
	admit(&listener->lobby, fd, &(struct nbd_terms){0});
}

static void on_roster_shrank(struct nbd_worker *worker)
{
	struct nbd_listener *listener = container_of(worker, struct station, worker)->listener;

	for (unsigned i = 0; i < listener->station_count; i++)
		loop_post(listener->stations[i].loop, &listener->stations[i].recheck);
}

static void on_recheck(struct task *task)
{
	struct station *station = container_of(task, struct station, recheck);

	list_for_each(connection, &station->worker.connections, struct nbd_connection, node)
		if (connection->input.state == NBD_INPUT_AWAITS_HANG_UPS)
			nbd_connection_schedule(connection);
}

static void report_if_drained(struct station *station)
{
	if (station->is_stopping && list_is_empty(&station->worker.connections))
		loop_post(station->listener->main_loop, &station->drained);
}

static void on_connection_ended(struct nbd_worker *worker)
{
	struct station *station = container_of(worker, struct station, worker);

	station->connection_count--;
	report_if_drained(station);
}

static void on_stop(struct task *task)
{
	struct station *station = container_of(task, struct station, stop);

	station->is_stopping = true;
	list_for_each(connection, &station->worker.connections, struct nbd_connection, node)
		station->listener->stop_connection(connection);
	report_if_drained(station);
}

/* Once all are drained nobody posts a recheck, so `retire` is the last task of each station. */
static void on_drained(struct task *task)
{
	struct nbd_listener *listener = container_of(task, struct station, drained)->listener;

	if (--listener->awaited_count > 0)
		return;
	listener->awaited_count = listener->station_count;
	for (unsigned i = 0; i < listener->station_count; i++)
		loop_post(listener->stations[i].loop, &listener->stations[i].retire);
}

static void on_retire(struct task *task)
{
	struct station *station = container_of(task, struct station, retire);

	nbd_pool_destroy(&station->worker.pool);
	loop_post(station->listener->main_loop, &station->retired);
}

static void on_retired(struct task *task)
{
	struct nbd_listener *listener = container_of(task, struct station, retired)->listener;

	if (--listener->awaited_count > 0)
		return;
	loop_post(listener->main_loop, listener->stopped);
	nbd_roster_destroy(&listener->roster);
	free(listener);
}

static void stop_stations(struct nbd_listener *listener, struct task *stopped)
{
	nbd_lobby_close(&listener->lobby);
	listener->stopped = stopped;
	listener->awaited_count = listener->station_count;
	for (unsigned i = 0; i < listener->station_count; i++)
		loop_post(listener->stations[i].loop, &listener->stations[i].stop);
}

void nbd_listener_stop(struct nbd_listener *listener, struct task *stopped)
{
	listener->stop_connection = nbd_connection_stop;
	stop_stations(listener, stopped);
}

void nbd_listener_hand_over(struct nbd_listener *listener, struct task *stopped)
{
	listener->stop_connection = nbd_connection_hand_over;
	stop_stations(listener, stopped);
}

static void add_station(struct nbd_listener *listener, const struct volume *volume,
			const struct volume_queue *queue)
{
	struct station *station = &listener->stations[listener->station_count++];

	station->listener = listener;
	station->loop = queue->loop;
	station->recheck.run = on_recheck;
	station->stop.run = on_stop;
	station->drained.run = on_drained;
	station->retire.run = on_retire;
	station->retired.run = on_retired;
	station->worker.roster_shrank = on_roster_shrank;
	station->worker.connection_ended = on_connection_ended;
	nbd_worker_init(&station->worker, volume, queue, &listener->roster);
}

int nbd_listener_start(struct loop *main_loop, struct volume *volume,
		       const struct nbd_socket_settings *settings, struct nbd_listener **started,
		       struct error *error)
{
	struct nbd_listener *listener = allocate(sizeof(*listener));

	listener->main_loop = main_loop;
	listener->lobby = (struct nbd_lobby){
		.loop = main_loop,
		.volume = volume,
		.is_full = is_full,
		.admit = admit,
	};

	int err = nbd_lobby_open(&listener->lobby, settings, error);

	if (err < 0) {
		free(listener);
		return err;
	}
	nbd_roster_init(&listener->roster);
	for (unsigned i = 0; i < volume->queue_count; i++)
		add_station(listener, volume, &volume->queues[i]);
	*started = listener;
	return 0;
}
