#include "client/daemon/incoming.h"

static void submit(struct disk *disk, struct disk_op *op)
{
	struct write_gate *gate = container_of(disk, struct write_gate, disk);

	if (gate->is_open || !disk_command_modifies(op->command)) {
		disk_submit(gate->below, op);
		return;
	}
	op->node = (struct list){0};
	list_append(&gate->held, &op->node);
	loop_post(gate->incoming->main_loop, &gate->incoming->arrival);
}

static void open_gate(struct task *task)
{
	struct write_gate *gate = container_of(task, struct write_gate, open);

	gate->is_open = true;
	for (struct disk_op *op; (op = list_pop(&gate->held, struct disk_op, node)) != NULL;)
		disk_submit(gate->below, op);
}

static void on_first_write(struct task *task)
{
	incoming_note_arrival(container_of(task, struct incoming, arrival));
}

void incoming_start(struct incoming *incoming, struct client_session *session,
		    struct loop *main_loop, uint64_t patience)
{
	struct volume *volume = client_session_volume(session);

	incoming->session = session;
	incoming->main_loop = main_loop;
	incoming->deadline = time_add(loop_now(main_loop), patience);
	incoming->arrival.run = on_first_write;
	for (unsigned i = 0; i < volume->queue_count; i++) {
		struct write_gate *gate = &incoming->gates[i];

		*gate = (struct write_gate){.disk.submit = submit,
					    .below = volume->queues[i].disk,
					    .loop = volume->queues[i].loop,
					    .incoming = incoming,
					    .open.run = open_gate};
		list_init(&gate->held);
		volume->queues[i].disk = &gate->disk;
	}
}

bool incoming_holds_writes(const struct incoming *incoming)
{
	return incoming->session != NULL && !incoming->is_open;
}

void incoming_note_arrival(struct incoming *incoming)
{
	if (!incoming_holds_writes(incoming) || incoming->has_arrived)
		return;
	incoming->has_arrived = true;
	client_session_take_lease(incoming->session,
				  loop_now(incoming->main_loop) < incoming->deadline);
}

void incoming_release_writes(struct incoming *incoming)
{
	incoming->is_open = true;
	for (unsigned i = 0; i < client_session_volume(incoming->session)->queue_count; i++)
		loop_post(incoming->gates[i].loop, &incoming->gates[i].open);
}
