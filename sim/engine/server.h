/* `tailgate engine`: simulated engines behind the HTTP routes of vLLM or SGLang. */
#pragma once

#include "sim/engine/options.h"

/* Prints the URLs on one line, and serves until SIGTERM or SIGINT. False if it could not start. */
bool sim_serve(const struct sim_engine_options *options, struct error *error);
