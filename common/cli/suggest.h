/* Finds the word that was probably meant. */
#pragma once

struct suggestion {
	const char *typed;
	const char *best; /* NULL while no candidate is close */
	unsigned distance;
};

void suggestion_consider(struct suggestion *suggestion, const char *candidate);
