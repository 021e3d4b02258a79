#include "client/session/samples.h"

enum {
	/* The first samples stay for good: they tend to be partition tables and superblocks. */
	FIRST_READ_PLACE = 8,
	FIRST_WRITE_PLACE = 24,
	BURST = 16, /* after a pause, so many requests in a row are sampled */
};

static_assert((int)SAMPLE_BYTES_MAX <= (int)WIRE_INLINE_BYTES &&
		      CONTENT_SAMPLES_MAX * SAMPLE_BYTES_MAX <= WIRE_IO_BYTES_MAX &&
		      CONTENT_SAMPLES_MAX <= 64,
	      "a check's reads are inline, fit any staging area, and have a bit each");

/* A queue samples one request in each such time, whatever its speed. */
#define WRITE_INTERVAL (4 * MILLISECOND)
#define READ_INTERVAL (50 * MILLISECOND)

#define for_each_sample(item, table)                                                               \
	for (struct content_sample *item = (table)->samples;                                       \
	     item < (table)->samples + CONTENT_SAMPLES_MAX; item++)

static uint64_t mix(uint64_t state, const uint8_t *bytes)
{
	uint64_t word;

	memcpy(&word, bytes, sizeof(word));
	state = (state ^ word) * UINT64_C(0x9e3779b97f4a7c15);
	return state << 31 | state >> 33;
}

/* Against accidents only. Four lanes keep the multiplier busy. */
static uint64_t checksum(const uint8_t *data, size_t length)
{
	uint64_t lanes[4] = {1, 2, 3, 4}, sum = 0;
	uint8_t tail[sizeof(lanes)] = {0};

	for (; length >= sizeof(lanes); data += sizeof(lanes), length -= sizeof(lanes)) {
		lanes[0] = mix(lanes[0], data);
		lanes[1] = mix(lanes[1], data + 8);
		lanes[2] = mix(lanes[2], data + 16);
		lanes[3] = mix(lanes[3], data + 24);
	}
	memcpy(tail, data, length);
	for (size_t i = 0; i < ARRAY_LENGTH(lanes); i++)
		sum = mix(mix(sum, (const uint8_t *)&lanes[i]), tail + 8 * i);
	return sum;
}

static bool overlaps(const struct content_sample *sample, uint64_t offset, uint32_t length)
{
	return sample->start < offset + length && offset < sample->end;
}

static bool is_known(const struct content_sample *sample)
{
	return sample->known != 0 && sample->known == sample->changed;
}

/* Makes it unknown, from any thread. Returns when it had last changed, and gives the new time. */
static uint64_t mark_changed(struct sample_table *table, struct content_sample *sample,
			     uint64_t *now)
{
	uint64_t earlier = sample->changed;

	do
		*now = ++table->clock;
	while (!atomic_compare_exchange_weak(&sample->changed, &earlier, *now));
	return earlier;
}

static void count_in_filter(struct sample_set *samples, uint64_t start, uint64_t end, int change)
{
	if (end == 0)
		return;
	*sample_filter_entry(samples, start) += change;
	*sample_filter_entry(samples, end - 1) += change;
}

/* Changes of ranges and checksums, by one queue at a time. */

static bool try_to_enter(struct sample_set *samples)
{
	return !atomic_exchange_explicit(&samples->is_busy, true, memory_order_acquire);
}

static void leave(struct sample_set *samples)
{
	atomic_store_explicit(&samples->is_busy, false, memory_order_release);
}

/* The new range is counted first, so that no write misses a sample that only shrinks. */
static void set_range(struct sample_set *samples, struct content_sample *sample, uint64_t start,
		      uint64_t end)
{
	sample->known = 0;
	if (sample->start == start && sample->end == end)
		return;
	count_in_filter(samples, start, end, 1);
	count_in_filter(samples, sample->start, sample->end, -1);
	sample->start = start;
	sample->end = end;
}

/* Reuses the oldest sample, unless fewer than half would then have a valid checksum. */
static struct content_sample *choose_place(struct content_sample *first,
					   const struct content_sample *end)
{
	struct content_sample *oldest = first, *oldest_unknown = NULL;
	ptrdiff_t unknown_count = 0;

	for (struct content_sample *sample = first; sample < end; sample++) {
		if (sample->end == 0)
			return sample;
		if (sample->changed < oldest->changed)
			oldest = sample;
		if (is_known(sample))
			continue;
		unknown_count++;
		if (oldest_unknown == NULL || sample->changed < oldest_unknown->changed)
			oldest_unknown = sample;
	}
	return unknown_count >= (end - first) / 2 ? oldest_unknown : oldest;
}

/* Reserves a sample when the request is sent. Its checksum is filled in when the request ends. */
static void watch(struct sampler *sampler, const struct sampled_request *request)
{
	struct sample_table *table = sampler->samples->table;
	struct content_sample *all = table->samples, *place;
	uint32_t length = (uint32_t)min_u64(request->length, SAMPLE_BYTES_MAX);

	if (may_meet_sample(sampler->samples, request->offset, length))
		for_each_sample(sample, table)
			if (overlaps(sample, request->offset, length))
				return;
	if (all[FIRST_READ_PLACE - 1].end == 0)
		place = choose_place(all, all + FIRST_READ_PLACE);
	else if (request->command != DISK_READ)
		place = choose_place(all + FIRST_WRITE_PLACE, all + CONTENT_SAMPLES_MAX);
	else
		place = choose_place(all + FIRST_READ_PLACE,
				     all + (sampler->samples->is_reader ? CONTENT_SAMPLES_MAX
									: FIRST_WRITE_PLACE));
	set_range(sampler->samples, place, request->offset, request->offset + length);
	mark_changed(table, place, &(uint64_t){0});
}

/* The sample shrinks to the part that the request has covered. */
static void renew(struct sample_set *samples, struct content_sample *sample,
		  const struct sampled_request *request, const uint8_t *data)
{
	static const uint8_t zeroes[SAMPLE_BYTES_MAX];
	uint64_t start = max_u64(sample->start, request->offset);
	uint64_t end = min_u64(sample->end, request->offset + request->length);

	set_range(samples, sample, start, end);
	sample->checksum =
		checksum(request->command == DISK_ZERO ? zeroes : data + (start - request->offset),
			 end - start);
}

static void apply_end(struct sample_set *samples, const struct sampled_request *request,
		      bool may_renew, const uint8_t *data)
{
	for_each_sample(sample, samples->table) {
		if (!overlaps(sample, request->offset, request->length))
			continue;

		uint64_t changed = sample->changed, now = changed;

		if (request->command != DISK_READ)
			changed = mark_changed(samples->table, sample, &now);
		/*
		 * The checksum is valid only if no other write to the range can have ended since it
		 * was sent.
		 */
		if (may_renew && changed <= request->sent) {
			renew(samples, sample, request, data);
			sample->known = now;
		}
	}
}

void sampler_choose(struct sampler *sampler, const struct sampled_request *request, uint64_t now)
{
	bool is_read = request->command == DISK_READ;
	uint64_t *next = is_read ? &sampler->next_read : &sampler->next_write;
	uint64_t interval = is_read ? READ_INTERVAL : WRITE_INTERVAL;

	if (request->command == DISK_TRIM || !try_to_enter(sampler->samples))
		return;
	*next = max_u64(*next, now - min_u64(now, (BURST - 1) * interval)) + interval;
	watch(sampler, request);
	leave(sampler->samples);
}

void sampler_apply(struct sampler *sampler, const struct sampled_request *request, bool has_failed,
		   const uint8_t *data)
{
	bool may_renew =
		!has_failed && request->command != DISK_TRIM && try_to_enter(sampler->samples);

	apply_end(sampler->samples, request, may_renew, data);
	if (may_renew)
		leave(sampler->samples);
}

/* The main loop's calls. */

static bool may_be_overwritten(const struct content_sample *sample,
			       const struct sample_table *table)
{
	for (uint32_t i = 0; i < table->write_count; i++) {
		uint32_t length = table->writes[i].length;

		if (length > 0 && overlaps(sample, table->writes[i].offset, length))
			return true;
	}
	return false;
}

void samples_init(struct sample_set *samples, struct sample_table *table, uint32_t write_count)
{
	samples->table = table;
	for_each_sample(sample, table) {
		/* A kill may have come between the two halves of a new range. */
		if (sample->end <= sample->start || sample->end - sample->start > SAMPLE_BYTES_MAX)
			sample->start = sample->end = 0;
		count_in_filter(samples, sample->start, sample->end, 1);
		if (is_known(sample) && may_be_overwritten(sample, table))
			sample->known = 0;
	}
	for (uint32_t i = 0; i < max_u64(table->write_count, write_count); i++)
		table->writes[i].length = 0;
	table->write_count = write_count;
}

void samples_forget(struct sample_set *samples)
{
	for_each_sample(sample, samples->table)
		mark_changed(samples->table, sample, &(uint64_t){0});
}

/* The check. */

bool sample_check_init(struct sample_check *check, struct sample_set *samples, unsigned depth)
{
	*check = (struct sample_check){.clock = samples->table->clock, .depth = depth};
	for_each_sample(sample, samples->table)
		if (is_known(sample) && !may_be_overwritten(sample, samples->table))
			check->reads[check->count++] =
				(struct expected_read){sample->start, sample->checksum,
						       (uint32_t)(sample->end - sample->start)};
	return check->count > 0;
}

void sample_check_send(struct sample_check *check, struct packer *packer)
{
	struct wire_request *record;

	if (check->awaited_tags == 0)
		check->round_start = check->sent_count;
	while (check->sent_count < min_u64(check->count, check->round_start + check->depth) &&
	       (record = packer_add(packer, sizeof(*record))) != NULL) {
		unsigned tag = check->sent_count - check->round_start;
		const struct expected_read *read = &check->reads[check->sent_count++];

		*record = (struct wire_request){
			.command = DISK_READ,
			.flags = WIRE_REQUEST_INLINE,
			.tag = to_le16((uint16_t)tag),
			.length = to_le32(read->length),
			.offset = to_le64(read->offset),
			.staging_offset = to_le32(tag * SAMPLE_BYTES_MAX),
		};
		check->awaited_tags |= UINT64_C(1) << tag;
	}
	packer_flush(packer);
}

int sample_check_take_reply(struct sample_check *check, const struct wire_reply *reply,
			    const void *payload, struct error *error)
{
	unsigned tag = from_le16(reply->tag);
	bool is_read = from_le16(reply->status) == WIRE_OK;

	if (tag >= CONTENT_SAMPLES_MAX || !(check->awaited_tags >> tag & 1))
		return wire_violation(error, "a reply to no request");

	const struct expected_read *read = &check->reads[check->round_start + tag];

	if (from_le32(reply->inline_bytes) != (is_read ? read->length : 0))
		return wire_violation(error, "a reply whose payload does not fit its request");
	check->awaited_tags &= ~(UINT64_C(1) << tag);
	check->unread_count += !is_read;
	if (is_read && checksum(payload, read->length) != read->checksum) {
		check->different_count++;
		check->different_offset = read->offset;
	}
	return 0;
}
