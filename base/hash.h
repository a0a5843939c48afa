/* Hashes and seeded random numbers. Hashes are stored in the length history, so the function is part of that format. */
#pragma once

#include "base/str.h"

#include <xxhash.h>

static inline uint64_t hash_str(struct str s, uint64_t seed)
{
    return XXH3_64bits_withSeed(s.ptr, s.len, seed);
}

/* The generator counts, so its state may be any number, and equal states give equal sequences. */
static inline uint64_t random_next(uint64_t *state)
{
    ++*state;
    return XXH3_64bits(state, sizeof *state);
}

/* The result is uniform in (0, 1). */
static inline double random_unit(uint64_t *state)
{
    return ((double)(random_next(state) >> 12) + 0.5) / (double)(UINT64_C(1) << 52);
}
