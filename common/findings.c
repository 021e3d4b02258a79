#include "common/findings.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/base/escape.h"

void finding(struct findings *findings, enum severity severity, const char *topic,
	     const char *format, ...)
{
	char raw[1024], text[2048];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(raw, sizeof(raw), format, arguments);
	va_end(arguments);
	text_escape(text, sizeof(text), raw); /* it may quote a server */

	findings->has_failure |= severity == SEVERITY_FAILURE;
	findings->add(findings, severity, topic, text);
}
