/* What a running client answers on its control socket. Each handler's context is the client. */
#pragma once

#include "client/client.h"

extern const struct control_handler client_handlers[];
