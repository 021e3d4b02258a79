/* What an operator asks of one export, and the table of options that reads, compares and saves it.
 */
#pragma once

#include <limits.h>

#include "common/cli/options.h"
#include "common/json/json.h"
#include "common/wire/wire.h"
#include "server/backend/backend.h"
#include "server/export/access.h"
#include "server/filter/rate_limit.h"

/* It points to nothing, so it can be copied. */
struct export_settings {
	char name[EXPORT_NAME_BYTES];
	char source[PATH_MAX];
	char id[PATH_MAX]; /* empty for the source's own */
	uint64_t size;
	bool is_read_only;
	bool is_raw; /* whatever header it has */
	enum data_path data_path;
	enum backend_cache cache;
	unsigned writers;
	struct access_rules access;
	struct rate_limits limits;
};

enum export_option_flag {
	OPTION_LIVE = BIT(0),    /* it changes while the export is open */
	OPTION_REOPEN = BIT(1),  /* it takes effect when the export is opened */
	OPTION_CARRIED = BIT(2), /* it follows the export's id to a new source */
};

/* All options, with `source` first. A set of options is a mask of BIT(index). */
extern const struct option_spec export_options[];
/* The options that are flags too. */
#define export_flag_options (export_options + 1)
#define ALL_OPTIONS UINT_MAX

#define export_options_for_each(spec, options)                                                     \
	for (const struct option_spec *spec = export_options; spec->name != NULL; spec++)          \
		if ((options)&BIT(spec - export_options))

/* Sets of options. The first is empty if there is no such option. */
unsigned export_option_named(const char *name);
unsigned export_options_with(unsigned flags);
unsigned export_settings_differ(const struct export_settings *a, const struct export_settings *b);
/* Those that do not have their default. */
unsigned export_settings_given(const struct export_settings *settings);

void export_settings_init(struct export_settings *settings, const char *name);
void export_settings_copy(struct export_settings *to, const struct export_settings *from,
			  unsigned options);
/* Reads [NAME=]SOURCE, which it cuts in two. */
int export_settings_take_operand(struct export_settings *settings, char *operand,
				 struct error *error);

struct option_value {
	char text[PATH_MAX];
};

/* An option's values, counted from 0, as it would parse them. False if there are no more. */
bool export_option_value(const struct option_spec *spec, const struct export_settings *settings,
			 unsigned index, struct option_value *value);
/* An object with each option's text, or null. `allow` is a list. */
json_object *export_settings_to_json(const struct export_settings *settings, unsigned options);
/* The same, escaped for a report. */
json_object *export_settings_report(const struct export_settings *settings);
int export_settings_from_json(struct export_settings *settings, json_object *object,
			      struct error *error);

/* What --id gives an export on a disk. 32 hex digits are that very id, and other text is hashed. */
struct id export_id_of_text(const char *text);
struct backend_settings export_backend_settings(const struct export_settings *settings);

int export_name_check(const char *name, struct error *error);
int export_check_limits(enum data_path data_path, const struct rate_limits *limits,
			struct error *error);
