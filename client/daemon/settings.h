/* The options of the commands that hold a session, and how they become a session's settings. */
#pragma once

#include "client/session/session.h"
#include "common/cli/config.h"
#include "common/cli/security.h"
#include "common/cli/service.h"

#define OWN_BINARY "/proc/self/exe"

/* How to reach a server: for every command that does. */
struct route_settings {
	const char *source;
	unsigned tos; /* TOS_DEFAULT if not given */
	struct security_settings security;
};

enum {
	TOS_DEFAULT = 256
};

struct client_settings {
	struct target targets[WIRE_PATHS_MAX];
	unsigned target_count;
	struct route_settings route;
	struct service_settings service;
	bool is_read_only;
	bool is_shared;
	bool is_takeover;
	uint64_t incoming_time; /* 0 if not given */
	uint64_t reconnect_timeout;
	unsigned queue_count; /* 0 for the default */
	unsigned queue_depth;
	enum path_policy policy;
	enum toggle poll;
	const char *cpus;      /* NULL for the default */
	uint32_t sector_bytes; /* 0 if not given */
	bool only_checks;

	/* The command line that gives a successor these settings. */
	char binary[PATH_MAX]; /* the path that we were started from */
	char **arguments;      /* [1] is the command's name */
	struct operands target_words;
	struct config_files texts; /* owns the words, and the config file's */
};

#define ROUTE_SETTINGS_DEFAULT ((struct route_settings){.tos = TOS_DEFAULT})

extern const struct option_spec route_options[], session_options[], sector_size_options[];

#define ROUTE_OPTION_GROUPS(route)                                                                 \
	{route_options, (route)},                                                                  \
	{                                                                                          \
		security_options, &(route)->security                                               \
	}
#define CLIENT_OPTION_GROUPS(settings)                                                             \
	{session_options, (settings)}, ROUTE_OPTION_GROUPS(&(settings)->route),                    \
	{                                                                                          \
		service_options, &(settings)->service                                              \
	}

void client_settings_init(struct client_settings *settings);

/* Takes the targets, and checks the whole. A failure is wrong usage. */
int client_settings_finish(struct client_settings *settings, struct operands targets,
			   struct error *error);

/* Before the arguments are parsed, which reorders them. argv[0] is the command's name. */
void client_settings_keep_arguments(struct client_settings *settings, int argc, char **argv);
/* These change what a successor is given. */
void client_settings_rewrite_option(struct client_settings *settings, const char *name,
				    const char *value);
void client_settings_rewrite_targets(struct client_settings *settings, struct operands targets);
/* Those before the NULL. */
size_t words_count(char *const *words);

/* Blocks, to resolve --source. */
int route_destination(struct destination *destination, const struct address *address,
		      const struct route_settings *route, const struct keyring *keyring,
		      struct error *error);

/* Blocks. As discovery_list(), on a loop of its own. */
int route_list(const struct route_settings *route, const struct address *address, uint64_t wait,
	       void (*each)(void *context, const struct wire_export *export), void *context,
	       struct error *error);

/* Carries out --cpus, or its default. Call it before any thread starts. */
void client_settings_place(const struct client_settings *settings);

/* `spare_bytes` is the memory that more than a few queues may take. */
unsigned default_queue_count(unsigned cpu_count, uint64_t spare_bytes);
unsigned client_settings_queue_count(const struct client_settings *settings);

/* Fits queues with pools of `pool_bytes` into the memlock limit, with a notice if they shrink. */
int client_settings_plan(const struct client_settings *settings, const struct keyring *keyring,
			 size_t pool_bytes, struct client_session_settings *session,
			 struct error *error);
