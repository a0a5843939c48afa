/* Checks the simulated fleet against the wave times that a trace recorded. */
#pragma once

#include "sim/offline/input.h"
#include "sim/offline/options.h"

/* Runs each recorded wave under the policy that it had, and logs how the times compare. A CSV file records none. */
void check_fleet_against_trace(const struct input *input, const struct simulation_options *options);
