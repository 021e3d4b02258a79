#include "common/base/util.h"

#include <openssl/asn1.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "common/base/log.h"

uint64_t clock_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

void *allocate(size_t size)
{
	void *memory;

	while ((memory = calloc(1, size > 0 ? size : 1)) == NULL)
		log_fatal_or_pause("out of memory; free some, or raise this process's limit");
	return memory;
}

void text_copy(char *to, size_t size, const char *from)
{
	size_t length = strnlen(from, size - 1);

	memmove(to, from, length);
	to[length] = '\0';
}

void text_format(char *to, size_t size, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(to, size, format, arguments);
	va_end(arguments);
}

void text_append(char *to, size_t size, const char *format, ...)
{
	size_t used = strlen(to);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(to + used, size - used, format, arguments);
	va_end(arguments);
}

void fd_close(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

/* Makes a peer's text safe to show in a log or on a terminal. */

enum {
	UTF8_BYTES_MAX = 4,
	UNICODE_MAX = 0x10ffff,
};

/* The length of the printable character at `text`, or 0. Unlike mbrtowc(), needs no locale. */
static size_t printable_length(const char *text)
{
	unsigned long code = 0;
	int length = UTF8_getc((const uint8_t *)text, (int)strnlen(text, UTF8_BYTES_MAX), &code);
	bool is_control = code < 0x20 || (code >= 0x7f && code < 0xa0);

	return length > 0 && !is_control && code <= UNICODE_MAX ? (size_t)length : 0;
}

void text_escape(char *to, size_t size, const char *from)
{
	size_t used = 0;

	while (*from != '\0') {
		size_t length = printable_length(from);
		size_t needed = length > 0 ? length : strlen("\\xNN");

		if (used + needed >= size)
			break;
		if (length > 0)
			memcpy(to + used, from, length);
		else
			text_format(to + used, size - used, "\\x%02x", (uint8_t)*from);
		used += needed;
		from += max_u64(length, 1);
	}
	to[used] = '\0';
}
