#include "common/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Any call that opens something can meet this, and then its own next step is beside the point. */
static void advise_on_descriptors(struct error *error, int code)
{
	char *next_step = strrchr(error->text, ';');

	if (next_step != NULL)
		*next_step = '\0';
	text_append(error->text, sizeof(error->text), "; raise %s",
		    code == -EMFILE ? "'ulimit -n', or LimitNOFILE= in the unit" : "fs.file-max");
}

int error_set(struct error *error, int code, const char *format, ...)
{
	struct error new = {.verdict = VERDICT_RETRY};
	va_list arguments;

	assert(code < 0);
	va_start(arguments, format);
	vsnprintf(new.text, sizeof(new.text), format, arguments);
	va_end(arguments);
	if ((code == -EMFILE || code == -ENFILE) && strchr(format, ';') != NULL)
		advise_on_descriptors(&new, code);
	*error = new;
	return code;
}

int error_prefix(struct error *error, int code, const char *format, ...)
{
	struct error context;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(context.text, sizeof(context.text), format, arguments);
	va_end(arguments);
	context.verdict = error->verdict;
	error_set(error, code, "%s: %s", context.text, error->text);
	error->verdict = context.verdict;
	return code;
}

int error_set_reason(struct error *error, enum reason reason, const char *format, ...)
{
	struct error new = {.verdict = reason_verdict(reason)};
	const char *code = reason_code(reason);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(new.text, sizeof(new.text) - strlen(code) - strlen(" []"), format, arguments);
	va_end(arguments);
	text_append(new.text, sizeof(new.text), " [%s]", code);
	*error = new;
	return reason_errno(reason);
}
