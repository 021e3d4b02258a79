#include "server/session/grants.h"

#include <stdlib.h>
#include <string.h>

#include "common/base/quantity.h"
#include "server/session/env.h"

/* Longer than a heartbeat may take, so that a lost network is blamed on that. */
#define RECALL_TIMEOUT (5 * SECOND)
#define RETRY_DELAY (5 * SECOND)

enum grant_state { /* what it waits for */
	GRANT_NONE,
	GRANT_REGISTERING,
	GRANT_REGISTERED, /* its turn in a message */
	GRANT_GIVEN,
	GRANT_RECALLED, /* the client's answer */
	GRANT_RETURNED, /* its turn in a job */
	GRANT_DEREGISTERING,
	GRANT_STATE_COUNT
};

struct grant {
	enum grant_state state;
	struct link_mr *mr;
};

struct grants_message {
	struct wire_grants head;
	struct wire_grant grants[WIRE_GRANTS_MAX];
};

#define for_each_grant(grant, grants)                                                              \
	for (struct grant *grant = (grants)->slots;                                                \
	     grant < (grants)->slots + (grants)->setup.pins->parts.slot_count; grant++)

static struct loop *loop_of(const struct grants *grants)
{
	return grants->setup.msgs->main_loop;
}

static const struct backend_pinning *pinning_of(const struct grants *grants)
{
	return &grants->setup.pins->setup.backend->pinning;
}

static struct part *part_of(const struct grants *grants, const struct grant *grant)
{
	return &grants->setup.pins->parts.slots[grant - grants->slots];
}

static void review_soon(struct grants *grants)
{
	loop_defer(loop_of(grants), &grants->review);
}

static void enter(struct grants *grants, struct grant *grant, enum grant_state state)
{
	static const unsigned may_follow[GRANT_STATE_COUNT] = {
		[GRANT_NONE] = BIT(GRANT_REGISTERING),
		[GRANT_REGISTERING] = BIT(GRANT_REGISTERED) | BIT(GRANT_NONE),
		[GRANT_REGISTERED] = BIT(GRANT_GIVEN) | BIT(GRANT_RETURNED),
		[GRANT_GIVEN] = BIT(GRANT_RECALLED) | BIT(GRANT_RETURNED),
		[GRANT_RECALLED] = BIT(GRANT_RETURNED),
		[GRANT_RETURNED] = BIT(GRANT_DEREGISTERING),
		[GRANT_DEREGISTERING] = BIT(GRANT_NONE),
	};
	struct part *part = part_of(grants, grant);

	assert(may_follow[grant->state] & BIT(state));
	grants->registered_count += state == GRANT_REGISTERED;
	grants->registered_count -= grant->state == GRANT_DEREGISTERING;
	grant->state = state;
	if (state == GRANT_REGISTERING) {
		part->holder_count++;
		grants->held_count++;
	} else if (state == GRANT_NONE) {
		part->holder_count--;
		grants->held_count--;
		mem_quota_return_grant(grants->setup.account, part->bytes);
	}
}

/* Pinning and unpinning. */

static int job_work(struct blocking_call *call, struct error *error)
{
	struct grants *grants = container_of(call, struct grants, call);
	struct link_pd *pd = grants->setup.msgs->link->pd;
	unsigned uses = LINK_USE_PEER_READS | (grants->is_writable ? LINK_USE_PEER_WRITES : 0);
	int err = 0;

	for (unsigned i = 0; i < grants->job_count; i++) {
		struct grant *grant = grants->job[i];
		const struct part *part = part_of(grants, grant);

		if (grant->mr != NULL) {
			pd->dereg_mr(pd, grant->mr);
			grant->mr = NULL;
		} else if (err == 0) {
			err = pd->reg_mr(pd, part->base, part->bytes, uses, &grant->mr, error);
		}
	}
	return err;
}

static void note_obstacle(struct grants *grants, const struct error *error)
{
	grants->obstacle = *error;
	grants->retry_time = loop_now(loop_of(grants)) + RETRY_DELAY;
}

static void job_done(struct blocking_call *call, int result, const struct error *error)
{
	struct grants *grants = container_of(call, struct grants, call);
	bool has_pinned = false, was_last_holder = false;

	for (unsigned i = 0; i < grants->job_count; i++) {
		struct grant *grant = grants->job[i];

		has_pinned |= grant->mr != NULL;
		enter(grants, grant, grant->mr != NULL ? GRANT_REGISTERED : GRANT_NONE);
		was_last_holder |= part_of(grants, grant)->holder_count == 0;
	}
	grants->job_count = 0;
	/* Its writes go unreported, and could land until now. */
	if (grants->state == GRANTS_CLOSED && grants->was_writable)
		pins_note_writes(grants->setup.pins);
	if (result < 0)
		note_obstacle(grants, error);
	else if (has_pinned && loop_now(loop_of(grants)) >= grants->retry_time)
		grants->obstacle.text[0] = '\0';
	if (was_last_holder)
		pins_review(grants->setup.pins);
	review_soon(grants);
}

static void add_to_job(struct grants *grants, struct grant *grant, enum grant_state state)
{
	enter(grants, grant, state);
	grants->job[grants->job_count++] = grant;
}

/* Unpinning has a job to itself, since a trim may wait for it. */
static void start_job(struct grants *grants, bool wants_parts)
{
	struct error error;

	for_each_grant(grant, grants) if (grant->state == GRANT_RETURNED &&
					  grants->job_count < GRANTS_JOB_MAX)
		add_to_job(grants, grant, GRANT_DEREGISTERING);
	if (grants->job_count == 0 && wants_parts &&
	    loop_now(loop_of(grants)) >= grants->retry_time) {
		for_each_grant(grant, grants)
		{
			const struct part *part = part_of(grants, grant);

			if (grant->state != GRANT_NONE || part->state != PART_OFFERED ||
			    grants->job_count == GRANTS_JOB_MAX)
				continue;
			if (mem_quota_take_grant(grants->setup.account, part->bytes, &error) < 0) {
				note_obstacle(grants, &error);
				break;
			}
			add_to_job(grants, grant, GRANT_REGISTERING);
		}
	}
	if (grants->job_count > 0)
		blocking_call_start(&grants->call, loop_of(grants), job_work, job_done);
}

/* Telling the client. */

const char *grants_why_staged(const struct grants *grants)
{
	if (grants->state == GRANTS_UNUSED)
		return "";

	const char *why = pins_why_staged(grants->setup.pins);

	return why[0] == '\0' && grants->registered_count == 0 ? grants->obstacle.text : why;
}

static bool is_wanted(const struct grants *grants, const struct grant *grant, bool wants_parts)
{
	return wants_parts && part_of(grants, grant)->state == PART_OFFERED;
}

static struct wire_grant encode_grant(const struct grants *grants, const struct grant *grant)
{
	const struct part *part = part_of(grants, grant);

	if (grant->state == GRANT_RECALLED)
		return (struct wire_grant){.offset = to_le64(part->offset)};
	return (struct wire_grant){to_le64(part->offset), to_le64((uintptr_t)grant->mr->base),
				   to_le32(part->bytes), to_le32(grant->mr->key)};
}

static void send_changes(struct grants *grants, bool wants_parts)
{
	struct grants_message message;
	unsigned count = 0;

	for_each_grant(grant, grants)
	{
		if (count == WIRE_GRANTS_MAX)
			break;
		if (grant->state == GRANT_REGISTERED)
			enter(grants, grant, GRANT_GIVEN);
		else if (grant->state == GRANT_GIVEN && !is_wanted(grants, grant, wants_parts))
			enter(grants, grant, GRANT_RECALLED);
		else
			continue;
		grants->was_writable |= grants->is_writable;
		message.grants[count++] = encode_grant(grants, grant);
	}
	message.head = (struct wire_grants){
		.header = wire_header(WIRE_GRANTS, grants->is_writable ? WIRE_GRANTS_WRITABLE : 0),
		.offer.part_shift = to_le32(grants->setup.pins->parts.part_shift),
		.count = to_le32(count),
	};
	text_copy(message.head.offer.why_staged, sizeof(message.head.offer.why_staged),
		  grants_why_staged(grants));
	if (count == 0 && memcmp(&message.head.offer, &grants->offer, sizeof(grants->offer)) == 0)
		return;
	grants->offer = message.head.offer;
	grants->awaits_answer = true;
	grants->was_full = count == WIRE_GRANTS_MAX;
	ctrl_msg_send(grants->setup.msgs, &message,
		      sizeof(message.head) + count * sizeof(struct wire_grant));
}

static void on_recall_deadline(struct timer *timer)
{
	struct grants *grants = container_of(timer, struct grants, recall_deadline);
	struct error error;

	error_set_reason(&error, REASON_DATA_PATH_CHANGED,
			 "the client did not give up its one-sided access within %s; check the "
			 "load on its host",
			 duration_text(RECALL_TIMEOUT).text);
	grants->setup.events->overdue(grants, &error);
}

/* Deciding. */

/* Each connection's pins cost the card and the memlock limit anew, so an idle one gets none. */
static bool wants_parts(struct grants *grants)
{
	uint64_t now = loop_now(loop_of(grants));

	if (atomic_exchange_explicit(&grants->has_staged_read, false, memory_order_relaxed))
		grants->last_read = now;
	if (grants->state == GRANTS_CLOSED ||
	    (grants->held_count > 0 && mem_quota_is_tight(grants->setup.account)))
		return false;
	return pinning_of(grants)->mode == PIN_EVERYTHING ||
	       (grants->last_read != 0 && now < grants->last_read + PIN_IDLE_TIME);
}

static void review(struct task *task)
{
	struct grants *grants = container_of(task, struct grants, review);
	bool wants = wants_parts(grants), needs_answer = false;

	for_each_grant(grant, grants)
	{
		bool is_out = grant->state == GRANT_GIVEN || grant->state == GRANT_RECALLED;

		if (is_out && grants->state != GRANTS_CLOSED)
			needs_answer |=
				grant->state == GRANT_RECALLED || !is_wanted(grants, grant, wants);
		else if (is_out ||
			 (grant->state == GRANT_REGISTERED && !is_wanted(grants, grant, wants)))
			enter(grants, grant, GRANT_RETURNED);
	}
	if (!needs_answer)
		timer_stop(&grants->recall_deadline);
	else if (!timer_is_running(&grants->recall_deadline))
		timer_start(&grants->recall_deadline, loop_of(grants), RECALL_TIMEOUT);
	if (!grants->call.is_running)
		start_job(grants, wants);
	if (grants->state == GRANTS_OPEN && !grants->awaits_answer)
		send_changes(grants, wants);
	grants->is_settled |= pinning_of(grants)->mode != PIN_EVERYTHING ||
			      (!grants->call.is_running && !pins_are_starting(grants->setup.pins));
	if (grants->state != GRANTS_OPEN)
		grants->setup.events->changed(grants);
}

/* What the client reports. */

static bool count_transfers(struct grants *grants, const struct wire_totals *totals)
{
	struct io_stats *stats = grants->setup.totals;

	for (unsigned command = DISK_READ; command <= DISK_WRITE; command++) {
		uint64_t count = from_le64(totals->counts[command]);
		uint64_t bytes = from_le64(totals->bytes[command]);
		uint64_t earlier_count = from_le64(grants->totals.counts[command]);
		uint64_t earlier_bytes = from_le64(grants->totals.bytes[command]);

		if (count < earlier_count || bytes < earlier_bytes ||
		    (command == DISK_WRITE && (count | bytes) != 0 && !grants->is_writable))
			return false;
		counter_add(&stats->op_counts[command], count - earlier_count);
		counter_add(&stats->byte_counts[command], bytes - earlier_bytes);
		counter_add(&stats->one_sided_count, count - earlier_count);
		if (command == DISK_WRITE && count > earlier_count)
			pins_note_writes(grants->setup.pins);
	}
	grants->totals = *totals;
	return true;
}

static void take_answer(struct grants *grants)
{
	bool has_grants = false;

	for_each_grant(grant, grants)
	{
		if (grant->state == GRANT_RECALLED) {
			enter(grants, grant, GRANT_RETURNED);
			if (!grants->was_full)
				timer_stop(&grants->recall_deadline);
		}
		has_grants |= grant->state == GRANT_GIVEN;
	}
	grants->was_writable &= has_grants;
	grants->awaits_answer = false;
	review_soon(grants);
}

int grants_take_usage(struct grants *grants, const struct wire_usage *usage, size_t size,
		      struct error *error)
{
	bool is_answer = wire_has_flag(&usage->header, WIRE_USAGE_ANSWER);
	const le16 *weights = (const le16 *)(usage + 1);
	uint32_t count = from_le32(usage->slot_count);

	if (grants->state != GRANTS_OPEN || (is_answer && !grants->awaits_answer))
		return client_violation(error, "a message out of turn");
	if (count > WIRE_SLOT_COUNT || size < sizeof(*usage) + count * sizeof(*weights) ||
	    !count_transfers(grants, &usage->totals))
		return client_violation(error, "a report of transfers that cannot be true");
	for (unsigned slot = 0; slot < count; slot++) {
		if (from_le16(weights[slot]) > 0 && grants->slots[slot].state == GRANT_GIVEN) {
			pins_note_usage(grants->setup.pins, slot, from_le16(weights[slot]));
			grants->last_read = loop_now(loop_of(grants));
		}
	}
	if (is_answer)
		take_answer(grants);
	return 0;
}

/* Its life. */

void grants_start(struct grants *grants, const struct grants_setup *setup)
{
	*grants = (struct grants){
		.setup = *setup,
		.state = GRANTS_OPENING,
		.is_writable = setup->is_writable,
		.holder.review = &grants->review,
		.slots = allocate(WIRE_SLOT_COUNT * sizeof(*grants->slots)),
		.review.run = review,
		.recall_deadline.expired = on_recall_deadline,
	};
	pins_add_holder(setup->pins, &grants->holder);
}

bool grants_are_settled(const struct grants *grants)
{
	return grants->state == GRANTS_UNUSED || grants->is_settled;
}

void grants_open(struct grants *grants)
{
	if (grants->state != GRANTS_OPENING)
		return;
	grants->state = GRANTS_OPEN;
	review_soon(grants);
}

void grants_check_room(struct grants *grants)
{
	if (grants->state == GRANTS_OPEN &&
	    (grants->obstacle.text[0] != '\0' ||
	     (grants->held_count > 0 && mem_quota_is_tight(grants->setup.account))))
		review_soon(grants);
}

void grants_close(struct grants *grants)
{
	if (grants->state == GRANTS_UNUSED)
		return;
	grants->state = GRANTS_CLOSED;
	if (grants->was_writable)
		pins_note_writes(grants->setup.pins);
	review_soon(grants);
}

bool grants_are_released(const struct grants *grants)
{
	return grants->held_count == 0;
}

void grants_destroy(struct grants *grants)
{
	if (grants->state == GRANTS_UNUSED)
		return;
	assert(grants->state == GRANTS_CLOSED && grants_are_released(grants));
	timer_stop(&grants->recall_deadline);
	task_cancel(&grants->review);
	pins_remove_holder(grants->setup.pins, &grants->holder);
	free(grants->slots);
}
