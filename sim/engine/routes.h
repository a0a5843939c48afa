/* The HTTP routes of a simulated engine. */
#pragma once

#include "sim/engine/engine.h"

void sim_route_request(void *engine, struct http_exchange *exchange);

/* The engine's idle timer, which runs the admin calls that have waited for its generations to end. */
void sim_admin_retry(void *arg);
