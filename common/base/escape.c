#include "common/base/escape.h"

#include <openssl/asn1.h>
#include <string.h>

#include "common/base/util.h"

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
