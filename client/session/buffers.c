#include "client/session/buffers.h"

#include "client/session/io_queue.h"
#include "common/base/log.h"

/* The session's table. */

static struct buffer *find(struct buffer_table *table, const void *base)
{
	for (unsigned i = 0; i < BUFFERS_MAX; i++)
		if (table->slots[i].base == base)
			return &table->slots[i];
	return NULL;
}

static bool overlap(const struct buffer *a, const struct buffer *b)
{
	uintptr_t a_start = (uintptr_t)a->base, b_start = (uintptr_t)b->base;

	return a_start < b_start + b->size && b_start < a_start + a->size;
}

int buffer_table_add(struct buffer_table *table, struct buffer buffer, struct error *error)
{
	struct buffer *slot = find(table, NULL);

	for (unsigned i = 0; i < BUFFERS_MAX; i++)
		if (overlap(&table->slots[i], &buffer))
			return error_set(
				error, -EEXIST,
				"this memory overlaps the buffer at %p, which is registered "
				"already; unregister that first",
				table->slots[i].base);
	if (slot == NULL)
		return error_set(
			error, -ENOSPC,
			"%d buffers are registered already; register fewer and larger ones",
			BUFFERS_MAX);
	*slot = buffer;
	table->version++;
	return 0;
}

int buffer_table_remove(struct buffer_table *table, const void *base, struct error *error)
{
	struct buffer *slot = base != NULL ? find(table, base) : NULL;

	if (slot == NULL)
		return error_set(error, -ENOENT,
				 "no registered buffer starts at %p; give the address that was "
				 "registered",
				 base);
	*slot = (struct buffer){0};
	table->version++;
	return 0;
}

static bool buffer_table_has(const struct buffer_table *table, const struct link_mr *mr)
{
	for (unsigned i = 0; i < BUFFERS_MAX; i++)
		if (table->slots[i].base == mr->base && table->slots[i].size == mr->size)
			return true;
	return false;
}

/* One connection's regions. */

static void enter(struct conn_buffers *buffers, enum conn_buffers_state state)
{
	assert(state == BUFFERS_IDLE || state == buffers->state + 1);
	buffers->state = state;
	if (state == BUFFERS_IDLE)
		loop_defer(buffers->main_loop, buffers->updated);
}

/* Tells the I/O queues which regions they may use: those that the table still has. */
static void publish(struct conn_buffers *buffers)
{
	struct buffer_mrs *published = &buffers->published;

	published->count = 0;
	for (unsigned i = 0; i < buffers->registered.count; i++)
		if (buffer_table_has(&buffers->table, buffers->registered.mrs[i]))
			published->mrs[published->count++] = buffers->registered.mrs[i];
	wait_group_add(&buffers->answers);
	for (unsigned i = 0; i < buffers->io_queue_count; i++)
		client_io_queue_set_buffers(buffers->io_queues[i], published, &buffers->answers);
	wait_group_done(&buffers->answers, buffers->main_loop);
}

static void deregister_withdrawn(struct conn_buffers *buffers)
{
	for (unsigned i = 0; i < buffers->registered.count; i++)
		if (!buffer_table_has(&buffers->table, buffers->registered.mrs[i]))
			buffers->pd->dereg_mr(buffers->pd, buffers->registered.mrs[i]);
	buffers->registered = buffers->published;
}

/* Each buffer gets one try on a connection, so that its failure is never blamed on a later one. */
static int register_work(struct blocking_call *call, struct error *error)
{
	struct conn_buffers *buffers = container_of(call, struct conn_buffers, call);
	struct buffer_mrs *set = &buffers->registered;
	int result = 0;

	deregister_withdrawn(buffers);
	for (unsigned i = 0; i < BUFFERS_MAX; i++) {
		const struct buffer *buffer = &buffers->table.slots[i];

		if (buffer->base == NULL || buffer->base == buffers->earlier_table.slots[i].base)
			continue;

		int err = buffers->pd->reg_mr(buffers->pd, buffer->base, buffer->size,
					      buffers->uses, &set->mrs[set->count], error);

		if (err < 0)
			result = err;
		else
			set->count++;
	}
	return result;
}

static void register_done(struct blocking_call *call, int result, const struct error *error)
{
	struct conn_buffers *buffers = container_of(call, struct conn_buffers, call);

	buffers->result = result;
	buffers->error = *error;
	if (buffers->is_stopped) {
		enter(buffers, BUFFERS_IDLE);
		return;
	}
	/* On a connection that is up, whoever has changed the table hears of the failure. */
	if (result < 0 && buffers->io_queue_count == 0)
		log_limited(LOG_LEVEL_WARNING, "a registered buffer's data is copied for now: %s",
			    error->text);
	enter(buffers, BUFFERS_PUBLISHING);
	publish(buffers);
}

static void on_answered(struct task *task)
{
	struct conn_buffers *buffers = container_of(task, struct conn_buffers, answered);

	if (buffers->state == BUFFERS_PUBLISHING || buffers->is_stopped) {
		enter(buffers, BUFFERS_IDLE);
		return;
	}
	enter(buffers, BUFFERS_REGISTERING);
	blocking_call_start(&buffers->call, buffers->main_loop, register_work, register_done);
}

void conn_buffers_init(struct conn_buffers *buffers, struct loop *main_loop, struct link_pd *pd,
		       unsigned uses, struct task *updated)
{
	*buffers = (struct conn_buffers){
		.main_loop = main_loop,
		.pd = pd,
		.uses = uses,
		.updated = updated,
		.answers.task = &buffers->answered,
		.answered.run = on_answered,
	};
}

const struct buffer_mrs *conn_buffers_attach(struct conn_buffers *buffers,
					     struct client_io_queue *const *io_queues,
					     unsigned count)
{
	assert(buffers->state == BUFFERS_IDLE);
	buffers->io_queues = io_queues;
	buffers->io_queue_count = count;
	return &buffers->registered;
}

bool conn_buffers_match(const struct conn_buffers *buffers, const struct buffer_table *table)
{
	return buffers->pd == NULL || (buffers->state == BUFFERS_IDLE && !buffers->is_stopped &&
				       buffers->table.version == table->version);
}

void conn_buffers_update(struct conn_buffers *buffers, const struct buffer_table *table)
{
	if (buffers->state != BUFFERS_IDLE || buffers->is_stopped ||
	    conn_buffers_match(buffers, table))
		return;
	buffers->earlier_table = buffers->table;
	buffers->table = *table;
	enter(buffers, BUFFERS_WITHDRAWING);
	publish(buffers);
}

int conn_buffers_result(const struct conn_buffers *buffers, struct error *error)
{
	if (buffers->result < 0)
		*error = buffers->error;
	return buffers->result;
}

void conn_buffers_stop(struct conn_buffers *buffers)
{
	buffers->is_stopped = true;
}

bool conn_buffers_is_idle(const struct conn_buffers *buffers)
{
	return buffers->state == BUFFERS_IDLE;
}

void conn_buffers_deregister(struct conn_buffers *buffers)
{
	for (unsigned i = 0; i < buffers->registered.count; i++)
		buffers->pd->dereg_mr(buffers->pd, buffers->registered.mrs[i]);
}
