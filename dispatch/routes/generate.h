/* The four generation routes. Each reads a request from its client as it arrives, and gives back one reply. */
#pragma once

#include "dispatch/state.h"

void generate_route(struct daemon *daemon, struct http_exchange *exchange, enum route route);
