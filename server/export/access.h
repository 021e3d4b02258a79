/* Who may open an export: the rules of --allow. */
#pragma once

#include <sys/socket.h>

#include "common/auth/keyring.h"

enum {
	ACCESS_RULES_MAX = 64
};

enum access_grade {
	ACCESS_NONE,
	ACCESS_READ,
	ACCESS_WRITE,
};

static inline enum access_grade access_needed(bool is_writer)
{
	return is_writer ? ACCESS_WRITE : ACCESS_READ;
}

struct access_rule {
	char identity[IDENTITY_BYTES]; /* empty in a rule for a network */
	uint8_t network[16];           /* IPv6, or IPv4 mapped into it */
	unsigned prefix_bits;
	enum access_grade grade;
};

struct access_rules {
	struct access_rule rules[ACCESS_RULES_MAX];
	unsigned count;
};

/* Adds CIDR|IDENTITY[,ro]. */
int access_add_rule(struct access_rules *rules, const char *text, struct error *error);

/* As access_add_rule() reads it. */
void access_print_rule(const struct access_rule *rule, char *text, size_t size);

/* Refuses a rule that could never match: an identity that `keyring` (NULL for --no-auth) lacks. */
int access_check_rules(const struct access_rules *rules, const struct keyring *keyring,
		       struct error *error);

/* For a start, which a revoked key must not stop: such a rule is only logged. */
int access_check_old_rules(const struct access_rules *rules, const struct keyring *keyring,
			   const char *export_name, struct error *error);
bool access_names_an_identity(const struct access_rules *rules);

/*
 * No rules admit everybody. If there are rules for identities one must match, and likewise for
 * networks, where the narrowest decides; the lower of the two grades holds. `identity` is empty
 * without authentication.
 */
enum access_grade access_grade(const struct access_rules *rules, const char *identity,
			       const struct sockaddr_storage *peer);
