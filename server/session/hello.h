/* The first exchange on a control link: the protocol version, and whether to authenticate. */
#pragma once

#include "common/wire/ctrl_msg.h"

/* Checks the client's HELLO and answers it. With a keyring, it also sets up the handshake. */
int hello_answer(struct ctrl_msgs *msgs, const struct wire_hello *hello,
		 const struct keyring *keyring, struct error *error);
