#pragma once

#include "base/hash.h"

#include <math.h>

/* By the Box-Muller transform. */
static inline double lognormal(uint64_t *seed, double median, double sigma)
{
    double radius = sqrt(-2 * log(random_unit(seed)));
    return median * exp(sigma * radius * cos(2 * M_PI * random_unit(seed)));
}
