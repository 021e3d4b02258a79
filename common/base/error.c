#include "common/base/error.h"

#include <stdarg.h>
#include <stdio.h>

int error_set(struct error *error, int code, const char *format, ...)
{
	struct error new;
	va_list arguments;

	assert(code < 0);
	va_start(arguments, format);
	vsnprintf(new.text, sizeof(new.text), format, arguments);
	va_end(arguments);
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
	return error_set(error, code, "%s: %s", context.text, error->text);
}
