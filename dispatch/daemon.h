/* Wires the scheduler, the fleet, the updates and the routes together, and runs them from start to stop. */
#pragma once

#include "dispatch/state.h"

/* Serves until SIGTERM or SIGINT, and drains. Returns false if it could not start. */
bool daemon_run(const struct daemon_options *options, const struct store_options *store, struct error *error);
