/* A server's config file. It is refused with its place, or is fit to run. */
#include <string.h>

#include "server/daemon/config.h"
#include "tests/fuzz/fuzz.h"

#define PATH "/etc/rdma-nbd/server.conf"

static void check_exports(const struct config *config)
{
	struct error error;

	config_for_each_export(export, config) {
		const struct export_settings *settings = &export->settings;

		assert(settings->source[0] == '/' || source_is_memory(settings->source));
		assert(export_name_check(settings->name, &error) == 0);
		assert(config_find_export(config, settings->name) == export);
		assert(config_check_export(config, settings, &error) == 0);
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct config_origin origin = {.path = PATH, .settings = DAEMON_SETTINGS_DEFAULT};
	struct config *config = config_create(&origin);
	struct error error;

	if (config_files_parse(&config->files, PATH, data, size, &error) == 0 &&
	    config_interpret(config, &error) == 0)
		check_exports(config);
	else
		assert(strncmp(error.text, PATH ":", strlen(PATH ":")) == 0);
	config_destroy(config);
	return 0;
}
