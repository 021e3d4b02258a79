#include "common/cli/suggest.h"

#include <string.h>

#include "common/base/util.h"

enum {
	WORD_BYTES_MAX = 40
};

/* How many letters must be added, dropped, changed or swapped with a neighbour. */
static unsigned edit_distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
	uint8_t cost[WORD_BYTES_MAX + 1][WORD_BYTES_MAX + 1];

	for (size_t i = 0; i <= a_length; i++) {
		for (size_t j = 0; j <= b_length; j++) {
			uint64_t best = i + j;

			if (i > 0 && j > 0)
				best = min_u64(min_u64(cost[i - 1][j], cost[i][j - 1]) + 1,
					       cost[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
			if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
				best = min_u64(best, cost[i - 2][j - 2] + 1);
			cost[i][j] = (uint8_t)best;
		}
	}
	return cost[a_length][b_length];
}

void suggestion_consider(struct suggestion *suggestion, const char *candidate)
{
	size_t typed_length = strlen(suggestion->typed), length = strlen(candidate);

	if (typed_length > WORD_BYTES_MAX || length > WORD_BYTES_MAX)
		return;

	unsigned distance = edit_distance(suggestion->typed, typed_length, candidate, length);
	bool is_part = typed_length >= 3 && strstr(candidate, suggestion->typed) != NULL;
	bool is_close = is_part || distance <= (length + 1) / 3;

	if (is_close && (suggestion->best == NULL || distance < suggestion->distance)) {
		suggestion->best = candidate;
		suggestion->distance = distance;
	}
}
