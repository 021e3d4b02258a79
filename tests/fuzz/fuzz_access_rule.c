/* A rule of --allow. None admits a peer that has neither an identity nor an address. */
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "server/export/access.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = input_text((struct input){data, size});
	struct sockaddr_storage peer = {0};
	struct access_rules rules = {0};
	struct error error;

	if (access_add_rule(&rules, text, &error) == 0) {
		const struct access_rule *rule = &rules.rules[0];

		assert(access_grade(&rules, "", &peer) == ACCESS_NONE);
		peer.ss_family = AF_INET6;
		memcpy(&((struct sockaddr_in6 *)&peer)->sin6_addr, rule->network,
		       sizeof(rule->network));
		assert(access_grade(&rules, rule->identity, &peer) == rule->grade);
	}
	free(text);
	return 0;
}
