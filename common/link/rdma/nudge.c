#include "common/link/rdma/nudge.h"

#include "common/link/rdma/connection.h"

#define FIRST_DELAY (20 * MILLISECOND)
#define LAST_DELAY (5 * SECOND)

static void on_silence(struct timer *timer)
{
	struct connection *connection = container_of(timer, struct connection, nudge.timer);
	struct nudge *nudge = &connection->nudge;

	sender_write_nothing(connection);
	nudge->delay *= 2;
	if (nudge->delay <= LAST_DELAY)
		timer_start(timer, connection->loop, nudge->delay);
}

void nudge_start(struct connection *connection)
{
	connection->nudge = (struct nudge){.timer.expired = on_silence, .delay = FIRST_DELAY};
	timer_start(&connection->nudge.timer, connection->loop, FIRST_DELAY);
}

void nudge_stop(struct nudge *nudge)
{
	timer_stop(&nudge->timer);
}
