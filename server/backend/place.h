/* Checks that an open source's path still leads to it. */
#pragma once

#include "server/backend/source.h"

enum backend_place place_locate(struct backend *backend, struct error *problem);
