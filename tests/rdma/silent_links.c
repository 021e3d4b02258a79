/* silent_links ADDRESS COUNT: opens control links one after another, and says nothing on them. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/cli/service.h"
#include "common/wire/wire.h"

static struct loop *main_loop;

static void on_connected(void *is_answered)
{
	*(bool *)is_answered = true;
	loop_stop(main_loop);
}

static void on_failed(void *is_answered, int code, const struct error *error)
{
	on_connected(is_answered);
}

int main(int argc, char **argv)
{
	static const struct link_owner owner = {on_connected, on_failed};
	struct wire_private_data private_data = {.magic = to_le32(WIRE_MAGIC)};
	struct link_route route = {.tos = -1};
	struct address address;
	struct error error;

	program_init();
	if (argc != 3)
		errx(2, "usage: silent_links ADDRESS COUNT");
	if (address_parse(argv[1], &address, &error) < 0 ||
	    address_resolve(&address, &route.peer, &error) < 0 ||
	    loop_create(&main_loop, &error) < 0)
		errx(1, "%s", error.text);
	for (long left = strtol(argv[2], NULL, 10); left > 0; left--) {
		bool *is_answered = allocate(sizeof(*is_answered));
		struct link_setup setup = {wire_control_params, NULL, &owner, is_answered};
		struct link *link;

		if (transport_of(address.kind)
			    ->connect(main_loop, &route, (const uint8_t *)&private_data, &setup,
				      &link, &error) < 0)
			errx(1, "%s", error.text);
		while (!*is_answered)
			loop_run(main_loop);
	}
	puts("all are answered");
	fflush(stdout);
	pause();
	return 0;
}
