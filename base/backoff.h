/* Waits that grow while something keeps failing. */
#pragma once

#include "base/util.h"

/* Gives the wait after another failure. `previous_ns` is the last wait, or 0 if this is the first failure. */
static inline uint64_t backoff_next(uint64_t previous_ns, uint64_t first_ns, uint64_t longest_ns)
{
    return MIN(MAX(2 * previous_ns, first_ns), longest_ns);
}
