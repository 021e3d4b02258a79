#include "server/export/access.h"

#include <arpa/inet.h>
#include <limits.h>
#include <string.h>

#include "common/base/log.h"
#include "common/base/quantity.h"

#define READ_ONLY_SUFFIX ",ro"

enum {
	ADDRESS_BYTES = 16,
	ADDRESS_BITS = 128,
	MAPPED_PREFIX_BYTES = 12,
	MAPPED_PREFIX_BITS = 96,
};

static const uint8_t mapped_prefix[MAPPED_PREFIX_BYTES] = {[10] = 0xff, [11] = 0xff};

static bool is_ipv4(const uint8_t *address)
{
	return memcmp(address, mapped_prefix, sizeof(mapped_prefix)) == 0;
}

static void map_ipv4(uint8_t *address, const struct in_addr *ipv4)
{
	memcpy(address, mapped_prefix, sizeof(mapped_prefix));
	memcpy(address + sizeof(mapped_prefix), ipv4, sizeof(*ipv4));
}

static void keep_prefix(uint8_t *to, const uint8_t *address, unsigned bits)
{
	memset(to, 0, ADDRESS_BYTES);
	memcpy(to, address, bits / CHAR_BIT);
	if (bits % CHAR_BIT != 0)
		to[bits / CHAR_BIT] = address[bits / CHAR_BIT] & ~(0xffU >> (bits % CHAR_BIT));
}

/* Generous, so that a mistyped network is an error rather than an identity. */
static bool looks_like_network(const char *text)
{
	return strpbrk(text, ":/") != NULL ||
	       (strchr(text, '.') != NULL && text[strspn(text, "0123456789.*")] == '\0');
}

/* 10.0.0.5/24 could mean the host or its network, and a guess could admit too many. */
static int refuse_host_bits(const struct access_rule *rule, unsigned implied_bits,
			    struct error *error)
{
	uint8_t network[ADDRESS_BYTES];
	char text[INET6_ADDRSTRLEN];

	keep_prefix(network, rule->network, rule->prefix_bits);
	if (memcmp(network, rule->network, ADDRESS_BYTES) == 0)
		return 0;
	inet_ntop(implied_bits > 0 ? AF_INET : AF_INET6, network + implied_bits / CHAR_BIT, text,
		  sizeof(text));
	return error_set(error, -EINVAL,
			 "the address has bits set beyond its prefix; write %s/%u for the "
			 "network, or the address alone for one host",
			 text, rule->prefix_bits - implied_bits);
}

static int parse_network(struct access_rule *rule, char *text, struct error *error)
{
	if (strchr(text, ' ') != NULL)
		return error_set(error, -EINVAL,
				 "there is a space in the network; write one like 192.0.2.0/24 or "
				 "192.0.2.0/24,ro, and give each a rule of its own");

	const char *host = strsep(&text, "/");
	unsigned implied_bits = 0;
	struct in_addr ipv4;

	if (inet_pton(AF_INET, host, &ipv4) == 1) {
		map_ipv4(rule->network, &ipv4);
		implied_bits = MAPPED_PREFIX_BITS;
	} else if (inet_pton(AF_INET6, host, rule->network) != 1) {
		return error_set(error, -EINVAL,
				 "this is not a network; write one like 192.0.2.0/24 or "
				 "2001:db8::/32");
	}

	uint64_t bits = ADDRESS_BITS - implied_bits;

	if (text != NULL && number_parse(text, 0, ADDRESS_BITS - implied_bits, &bits, error) < 0)
		return error_prefix(error, -EINVAL, "prefix length");
	rule->prefix_bits = implied_bits + (unsigned)bits;
	return refuse_host_bits(rule, implied_bits, error);
}

static int parse_rule(struct access_rule *rule, const char *text, struct error *error)
{
	size_t size = strcspn(text, ",");
	char subject[IDENTITY_BYTES];

	*rule = (struct access_rule){.grade = text[size] == '\0' ? ACCESS_WRITE : ACCESS_READ};
	/* An identity may have a space in it, though hardly beside the comma. */
	if (strstr(text, ", ") != NULL || strstr(text, " ,") != NULL)
		return error_set(error, -EINVAL,
				 "there is a space beside the comma; write NAME,ro without it, and "
				 "give each identity or network a rule of its own");
	if (text[size] != '\0' && strcmp(text + size, READ_ONLY_SUFFIX) != 0)
		return error_set(error, -EINVAL,
				 "only 'ro' may follow a comma; give each identity or network a "
				 "rule of its own");
	text_format(subject, sizeof(subject), "%.*s", (int)min_u64(size, sizeof(subject)), text);
	if (size < sizeof(subject) && looks_like_network(subject))
		return parse_network(rule, subject, error);
	text_copy(rule->identity, sizeof(rule->identity), subject);
	return identity_check(text, size, error);
}

int access_add_rule(struct access_rules *rules, const char *text, struct error *error)
{
	if (rules->count == ACCESS_RULES_MAX)
		return error_set(error, -E2BIG,
				 "an export takes at most %d rules; use wider networks",
				 ACCESS_RULES_MAX);

	int code = parse_rule(&rules->rules[rules->count], text, error);

	if (code < 0)
		return error_prefix(error, code, "rule '%.160s'", text);
	rules->count++;
	return 0;
}

static bool is_for_identity(const struct access_rule *rule)
{
	return rule->identity[0] != '\0';
}

int access_check_rules(const struct access_rules *rules, const struct keyring *keyring,
		       struct error *error)
{
	for (unsigned i = 0; i < rules->count; i++) {
		const struct access_rule *rule = &rules->rules[i];

		if (!is_for_identity(rule))
			continue;
		if (keyring == NULL)
			return error_set(error, -EINVAL,
					 "rule '%s' names an identity, and with --no-auth nobody "
					 "has one; use a key, or allow a network",
					 rule->identity);
		if (!keyring_has_identity(keyring, rule->identity))
			return error_set(
				error, -EINVAL,
				"rule '%s' names no identity in key file %s; add that key, "
				"or give a network in numbers",
				rule->identity, keyring_path(keyring));
	}
	return 0;
}

int access_check_old_rules(const struct access_rules *rules, const struct keyring *keyring,
			   const char *export_name, struct error *error)
{
	int err = access_check_rules(rules, keyring, error);

	if (err < 0 && keyring != NULL)
		log_warning("%s: a rule admits nobody for now: %s", export_name, error->text);
	return keyring != NULL ? 0 : err;
}

bool access_names_an_identity(const struct access_rules *rules)
{
	for (unsigned i = 0; i < rules->count; i++)
		if (is_for_identity(&rules->rules[i]))
			return true;
	return false;
}

static enum access_grade lower_grade(enum access_grade a, enum access_grade b)
{
	return a < b ? a : b;
}

static bool network_holds(const struct access_rule *rule, const struct sockaddr_storage *peer)
{
	uint8_t address[ADDRESS_BYTES], network[ADDRESS_BYTES];

	if (peer->ss_family == AF_INET)
		map_ipv4(address, &((const struct sockaddr_in *)peer)->sin_addr);
	else if (peer->ss_family == AF_INET6)
		memcpy(address, &((const struct sockaddr_in6 *)peer)->sin6_addr, ADDRESS_BYTES);
	else
		return false;
	keep_prefix(network, address, rule->prefix_bits);
	/* ::/0 is all of IPv6, and none of IPv4. */
	return is_ipv4(address) == is_ipv4(rule->network) &&
	       memcmp(network, rule->network, ADDRESS_BYTES) == 0;
}

/* What the rules of one kind say. */
struct rule_match {
	bool has_rules;
	const struct access_rule *match;
};

static void match_consider(struct rule_match *match, const struct access_rule *rule, bool matches)
{
	const struct access_rule *best = match->match;

	match->has_rules = true;
	if (matches && (best == NULL || rule->prefix_bits > best->prefix_bits ||
			(rule->prefix_bits == best->prefix_bits && rule->grade < best->grade)))
		match->match = rule;
}

static enum access_grade match_grade(const struct rule_match *match)
{
	if (!match->has_rules)
		return ACCESS_WRITE;
	return match->match != NULL ? match->match->grade : ACCESS_NONE;
}

enum access_grade access_grade(const struct access_rules *rules, const char *identity,
			       const struct sockaddr_storage *peer)
{
	struct rule_match by_identity = {0}, by_network = {0};

	for (unsigned i = 0; i < rules->count; i++) {
		const struct access_rule *rule = &rules->rules[i];

		if (is_for_identity(rule))
			match_consider(&by_identity, rule, strcmp(rule->identity, identity) == 0);
		else
			match_consider(&by_network, rule, network_holds(rule, peer));
	}
	return lower_grade(match_grade(&by_identity), match_grade(&by_network));
}

void access_print_rule(const struct access_rule *rule, char *text, size_t size)
{
	unsigned implied_bits = is_ipv4(rule->network) ? MAPPED_PREFIX_BITS : 0;
	char host[INET6_ADDRSTRLEN];

	inet_ntop(implied_bits > 0 ? AF_INET : AF_INET6, rule->network + implied_bits / CHAR_BIT,
		  host, sizeof(host));
	text_copy(text, size, is_for_identity(rule) ? rule->identity : host);
	if (!is_for_identity(rule) && rule->prefix_bits < ADDRESS_BITS)
		text_append(text, size, "/%u", rule->prefix_bits - implied_bits);
	if (rule->grade == ACCESS_READ)
		text_append(text, size, READ_ONLY_SUFFIX);
}
