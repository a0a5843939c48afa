/* The least time that a wave could take. */
#pragma once

#include "sim/offline/input.h"
#include "sim/offline/options.h"

/* The longest conversation alone, or all the work spread perfectly, for turns [first, end). Not always attainable. */
double wave_lower_bound(const struct input *input, size_t first, size_t end, const struct simulation_options *options);
