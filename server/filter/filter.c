#include "server/filter/filter.h"

struct disk *filter_disks_open(struct filter_disks *disks, const struct disk_stack *stack,
			       struct disk *bottom, const struct filter_user *user)
{
	struct disk *top = bottom;

	disks->stack = stack;
	for (unsigned i = 0; i < stack->filter_count; i++) {
		top = stack->filters[i]->ops->open_disk(stack->filters[i], top, user);
		disks->disks[i] = top;
	}
	return top;
}

void filter_disks_note_done(struct filter_disks *disks, const struct disk_op *op)
{
	for (unsigned i = 0; i < disks->stack->filter_count; i++)
		if (disks->stack->filters[i]->ops->note_done != NULL)
			disks->stack->filters[i]->ops->note_done(disks->disks[i], op);
}

void filter_disks_cancel(struct filter_disks *disks)
{
	for (unsigned i = 0; i < disks->stack->filter_count; i++)
		disks->stack->filters[i]->ops->cancel_disk(disks->disks[i]);
}

void filter_disks_close(struct filter_disks *disks)
{
	for (unsigned i = disks->stack->filter_count; i-- > 0;)
		disks->stack->filters[i]->ops->close_disk(disks->disks[i]);
}
