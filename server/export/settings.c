#include "server/export/settings.h"

#include <inttypes.h>
#include <string.h>

#include "common/base/quantity.h"
#include "common/base/util.h"
#include "common/json/report.h"
#include "server/session/lease.h"

enum {
	IOPS_MAX = 100000000
};

/* Parsing. */

static int parse_text(const struct option_spec *spec, const char *text, void *field,
		      struct error *error)
{
	int err = option_text(spec, text, &text, error);

	if (err == 0 && strlen(text) >= spec->size)
		return error_set(error, -ENAMETOOLONG,
				 "'%.64s...' is too long; give at most %zu bytes", text,
				 spec->size - 1);
	text_copy(field, spec->size, text);
	return err;
}

static int parse_source(const struct option_spec *spec, const char *text, void *field,
			struct error *error)
{
	uint64_t size;

	if (source_is_memory(text) && size_parse(source_memory_size(text), &size, error) < 0)
		return -EINVAL;
	return parse_text(spec, text, field, error);
}

static int parse_allow(const struct option_spec *spec, const char *text, void *field,
		       struct error *error)
{
	return access_add_rule(field, text, error);
}

/* A number this small is nearly always one whose unit was left out. */
static int parse_bandwidth(const struct option_spec *spec, const char *text, void *field,
			   struct error *error)
{
	uint64_t bytes = 0;
	int err = size_parse(text, &bytes, error);

	if (err == 0 && bytes > 0 && bytes < 64 * KIB)
		return error_set(
			error, -EINVAL,
			"'%s' is under 64K a second; give a size such as 100M, or 0 for no limit",
			text);
	if (err == 0)
		*(uint64_t *)field = bytes;
	return err;
}

#define FIELD(name, option_flags)                                                                  \
	.size = sizeof(((struct export_settings *)NULL)->name), .flags = (option_flags),           \
	.offset = offsetof(struct export_settings, name)
#define LIVE (OPTION_LIVE | OPTION_CARRIED)
#define REOPEN (OPTION_REOPEN | OPTION_CARRIED)

const struct option_spec export_options[] = {
	{"source", "SOURCE", NULL, parse_source, FIELD(source, OPTION_REOPEN), .is_path = true,
	 .non_path_prefix = "memory:"},
	{"read-only", NULL, "refuse all writes", option_switch, FIELD(is_read_only, REOPEN)},
	{"writers", "N", "clients that may write at once (default: 1)", option_number,
	 FIELD(writers, LIVE), 1, WRITERS_MAX},
	{"size", "SIZE", "create the file if it is missing; in a config file, only once",
	 option_size, FIELD(size, 0)},
	{"raw", NULL, "serve a qcow2, VMDK, VHDX, VDI or VHD file's own bytes", option_switch,
	 FIELD(is_raw, OPTION_CARRIED)},
	{"id", "TEXT", "any text, or an id from 'status', in place of the source's identity",
	 parse_text, FIELD(id, OPTION_REOPEN)},
	{"data-path", "auto|one-sided|staged", "how data travels (default: auto)", option_choice,
	 FIELD(data_path, REOPEN)},
	{"cache", "writeback|none",
	 "none is O_DIRECT (default: none for a block device unless it is one-sided, else "
	 "writeback)",
	 option_choice, FIELD(cache, REOPEN)},
	{"allow", "CIDR|IDENTITY[,ro]", "repeatable (default: every key holder)", parse_allow,
	 FIELD(access, LIVE)},
	{"max-iops", "N", "requests a second, of all clients together (default: 0, no limit)",
	 option_number, FIELD(limits.export.iops, LIVE), 0, IOPS_MAX},
	{"max-bandwidth", "SIZE", "bytes a second, of all clients together (default: 0, no limit)",
	 parse_bandwidth, FIELD(limits.export.bytes, LIVE)},
	{"max-client-iops", "N", "as --max-iops, for each client", option_number,
	 FIELD(limits.client.iops, LIVE), 0, IOPS_MAX},
	{"max-client-bandwidth", "SIZE", "as --max-bandwidth, for each client", parse_bandwidth,
	 FIELD(limits.client.bytes, LIVE)},
	{"burst", "TIME", "how long unused allowance is saved up (default: 100ms)", option_duration,
	 FIELD(limits.burst, LIVE), 10 * MILLISECOND, 3600 * SECOND},
	{0},
};

static const struct export_settings defaults = {
	.writers = 1, .cache = BACKEND_CACHE_DEFAULT, .limits.burst = RATE_BURST_DEFAULT};

void export_settings_init(struct export_settings *settings, const char *name)
{
	*settings = defaults;
	text_copy(settings->name, sizeof(settings->name), name);
}

static const char *default_name(char *source)
{
	if (source_is_memory(source))
		return "memory";
	for (size_t length = strlen(source); length > 1 && source[length - 1] == '/'; length--)
		source[length - 1] = '\0';
	return basename(source);
}

int export_settings_take_operand(struct export_settings *settings, char *operand,
				 struct error *error)
{
	/* After a slash, an equals sign is part of a path. */
	char *mark = operand + strcspn(operand, "=/");
	bool is_named = *mark == '=';
	const char *name = is_named ? operand : default_name(operand);
	const char *source = is_named ? mark + 1 : operand;

	if (is_named)
		*mark = '\0';
	if (source[0] == '\0')
		return error_set(error, -EINVAL,
				 "an export has no source; give a path or memory:SIZE");
	if (parse_source(export_options, source, settings->source, error) < 0)
		return error_prefix(error, -EINVAL, "%.64s", source);
	text_copy(settings->name, sizeof(settings->name), name);
	return export_name_check(name, error);
}

/* Printing. Unlike text for people, these round nothing. */

static void print_size(uint64_t bytes, struct option_value *value)
{
	int unit = 0;

	for (; unit < 4 && bytes >= KIB && bytes % KIB == 0; unit++)
		bytes /= KIB;
	text_format(value->text, sizeof(value->text), "%" PRIu64 "%s", bytes,
		    (const char *[]){"", "K", "M", "G", "T"}[unit]);
}

static void print_duration(uint64_t duration, struct option_value *value)
{
	bool is_whole = duration % SECOND == 0;

	text_format(value->text, sizeof(value->text), "%" PRIu64 "%s",
		    duration / (is_whole ? SECOND : MILLISECOND), is_whole ? "s" : "ms");
}

static void print_choice(const char *choices, int number, struct option_value *value)
{
	for (int i = 0; i < number; i++)
		choices += strcspn(choices, "|") + 1;
	if (number >= 0)
		text_format(value->text, sizeof(value->text), "%.*s", (int)strcspn(choices, "|"),
			    choices);
}

bool export_option_value(const struct option_spec *spec, const struct export_settings *settings,
			 unsigned index, struct option_value *value)
{
	const void *field = (const char *)settings + spec->offset;
	size_t room = sizeof(value->text);

	value->text[0] = '\0';
	if (index >= (spec->parse == parse_allow ? settings->access.count : 1))
		return false;
	if (spec->parse == parse_allow)
		access_print_rule(&settings->access.rules[index], value->text, room);
	else if (spec->parse == option_switch)
		text_copy(value->text, room, *(const bool *)field ? "on" : "off");
	else if (spec->parse == option_number)
		text_format(value->text, room, "%u", *(const unsigned *)field);
	else if (spec->parse == option_size || spec->parse == parse_bandwidth)
		print_size(*(const uint64_t *)field, value);
	else if (spec->parse == option_duration)
		print_duration(*(const uint64_t *)field, value);
	else if (spec->parse == option_choice)
		print_choice(spec->value, *(const int *)field, value);
	else
		text_copy(value->text, room, field);
	return value->text[0] != '\0';
}

json_object *export_settings_to_json(const struct export_settings *settings, unsigned options)
{
	json_object *object = json_object_new_object();
	struct option_value value;

	export_options_for_each(spec, options) {
		json_object *item = spec->parse == parse_allow ? json_object_new_array() : NULL;

		for (unsigned i = 0; export_option_value(spec, settings, i, &value); i++) {
			if (item != NULL)
				json_object_array_add(item, json_object_new_string(value.text));
			else
				item = json_object_new_string(value.text);
		}
		json_object_object_add(object, spec->name, item);
	}
	return object;
}

json_object *export_settings_report(const struct export_settings *settings)
{
	json_object *report = export_settings_to_json(settings, ~export_option_named("size"));

	report_put_text(report, "source", settings->source);
	report_put_text(report, "id", settings->id);
	return report;
}

int export_settings_from_json(struct export_settings *settings, json_object *object,
			      struct error *error)
{
	const struct option_group groups[] = {{export_options, settings}, {0}};
	json_object_iter field;

	if (!json_object_is_type(object, json_type_object))
		return 0;
	json_object_object_foreachC(object, field) {
		bool is_list = json_object_is_type(field.val, json_type_array);
		size_t count = is_list ? json_object_array_length(field.val) : field.val != NULL;

		for (size_t i = 0; i < count; i++) {
			json_object *item =
				is_list ? json_object_array_get_idx(field.val, i) : field.val;

			if (options_apply(groups, field.key, json_object_get_string(item), error) <
			    0)
				return -EINVAL;
		}
	}
	return 0;
}

/* Sets of options. */

unsigned export_option_named(const char *name)
{
	export_options_for_each(spec, ALL_OPTIONS)
		if (strcmp(spec->name, name) == 0)
			return BIT(spec - export_options);
	return 0;
}

unsigned export_options_with(unsigned flags)
{
	unsigned options = 0;

	export_options_for_each(spec, ALL_OPTIONS)
		options |= spec->flags & flags ? BIT(spec - export_options) : 0;
	return options;
}

static bool option_differs(const struct option_spec *spec, const struct export_settings *a,
			   const struct export_settings *b)
{
	struct option_value of_a, of_b;

	for (unsigned i = 0;; i++) {
		bool has_value = export_option_value(spec, a, i, &of_a);

		export_option_value(spec, b, i, &of_b);
		if (strcmp(of_a.text, of_b.text) != 0)
			return true;
		if (!has_value)
			return false;
	}
}

unsigned export_settings_differ(const struct export_settings *a, const struct export_settings *b)
{
	unsigned options = 0;

	export_options_for_each(spec, ALL_OPTIONS)
		options |= option_differs(spec, a, b) ? BIT(spec - export_options) : 0;
	return options;
}

unsigned export_settings_given(const struct export_settings *settings)
{
	return export_settings_differ(settings, &defaults);
}

void export_settings_copy(struct export_settings *to, const struct export_settings *from,
			  unsigned options)
{
	export_options_for_each(spec, options)
		memcpy((char *)to + spec->offset, (const char *)from + spec->offset, spec->size);
}

/* What the settings mean. */

struct id export_id_of_text(const char *text)
{
	struct id id;

	return id_parse(text, &id) && id_is_set(&id) ? id : backend_hash_id(text);
}

struct backend_settings export_backend_settings(const struct export_settings *settings)
{
	return (struct backend_settings){
		.source = settings->source,
		.id = settings->id[0] != '\0' ? settings->id : NULL,
		.size = settings->size,
		.is_read_only = settings->is_read_only,
		.data_path = settings->data_path,
		.cache = settings->cache,
		.pinnable_bytes = UINT64_MAX,
	};
}

int export_name_check(const char *name, struct error *error)
{
	char escaped[EXPORT_NAME_BYTES];

	text_escape(escaped, sizeof(escaped), name);
	if (name[0] != '\0' && strcmp(escaped, name) == 0)
		return 0;
	return error_set(
		error, -EINVAL,
		"'%s' cannot name an export; give NAME=SOURCE, with a name of 1 to %d bytes "
		"of printable UTF-8",
		name, EXPORT_NAME_BYTES - 1);
}

int export_check_limits(enum data_path data_path, const struct rate_limits *limits,
			struct error *error)
{
	if (data_path != DATA_PATH_ONE_SIDED || !rate_limits_are_set(limits))
		return 0;
	return error_set(error, -EINVAL,
			 "rate limits need the staged path, since the server never sees one-sided "
			 "I/O; drop them, or --data-path one-sided");
}
