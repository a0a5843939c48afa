/* The generation and pooling routes. Each reads a request from its client as it arrives, and gives back one reply. */
#pragma once

#include "dispatch/state.h"

/* `path` is an index of scheduled_path(). */
void generate_route(struct daemon *daemon, struct http_exchange *exchange, int path);

/* Moves the requests that have reached no engine yet, and turn out to be for another pool. */
void generate_reroute(struct daemon *daemon);
