/* Addresses, targets and quantities. An address that parses must print as the same address. */
#include <stdlib.h>
#include <string.h>

#include "common/base/quantity.h"
#include "common/link/address.h"
#include "tests/fuzz/fuzz.h"

static void expect_round_trip(const struct address *address)
{
	struct address again;
	struct error error;
	int code = address_parse_listen(address_text(address).text, &again, &error);

	assert(code == 0 && again.kind == address->kind && again.port == address->port &&
	       strcmp(again.host, address->host) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = input_text((struct input){data, size});
	struct target target;
	struct error error;
	uint64_t number;

	if (address_parse(text, &target.address, &error) == 0)
		expect_round_trip(&target.address);
	if (address_parse_listen(text, &target.address, &error) == 0)
		expect_round_trip(&target.address);
	if (target_parse(text, &target, &error) == 0)
		expect_round_trip(&target.address);
	size_parse(text, &number, &error);
	duration_parse(text, &number, &error);
	free(text);
	return 0;
}
