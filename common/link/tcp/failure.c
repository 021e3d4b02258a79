/* A link's first failure, which its user hears of once the input has ended. */
#include <stdarg.h>
#include <stdio.h>

#include "common/link/tcp/tcp.h"

int tcp_link_fail(struct tcp_link *tcp, int code, const char *format, ...)
{
	va_list arguments;

	if (tcp->failure < 0)
		return code;
	tcp->failure = code;
	va_start(arguments, format);
	vsnprintf(tcp->error.text, sizeof(tcp->error.text), format, arguments);
	va_end(arguments);
	/* A peer that hung up may have said why first. */
	if (code == -ECONNRESET)
		tcp->receiver.may_have_input = true;
	else
		tcp->receiver.has_ended = true;
	return code;
}

int tcp_link_fail_with_errno(struct tcp_link *tcp, int code)
{
	struct error error;

	code = tcp_socket_explain(code, &error);
	return tcp_link_fail(tcp, code, "%s", error.text);
}
