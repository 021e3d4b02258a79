#include "common/base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Any call that opens something can fail so, and then which call it was does not matter. */
static const char *descriptor_limit_text(int code)
{
	if (code == -EMFILE)
		return "too many open files; raise 'ulimit -n', or LimitNOFILE= in the unit";
	return code == -ENFILE ? "too many open files on this host; raise fs.file-max" : NULL;
}

int error_set(struct error *error, int code, const char *format, ...)
{
	struct error new = {.verdict = VERDICT_RETRY};
	const char *limit_text = descriptor_limit_text(code);
	va_list arguments;

	assert(code < 0);
	va_start(arguments, format);
	if (limit_text != NULL)
		text_copy(new.text, sizeof(new.text), limit_text);
	else
		vsnprintf(new.text, sizeof(new.text), format, arguments);
	va_end(arguments);
	*error = new;
	return code;
}

int error_prefix(struct error *error, int code, const char *format, ...)
{
	struct error new = {.verdict = error->verdict};
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(new.text, sizeof(new.text), format, arguments);
	va_end(arguments);
	text_append(new.text, sizeof(new.text), ": %s", error->text);
	*error = new;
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
