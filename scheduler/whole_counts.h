/* How many samples could not be cut, by reason. All zeros is none. */
#pragma once

#include "base/vec.h"

#define WHOLE_REASONS_KEPT 8 /* Any further reasons share one more entry. */

struct whole_count {
    char *because;
    uint64_t samples;
};

struct whole_counts {
    uint64_t samples;
    VEC(struct whole_count) reasons; /* The most common comes first. */
};

void whole_counts_add(struct whole_counts *counts, const char *because);
void whole_counts_free(struct whole_counts *counts);
