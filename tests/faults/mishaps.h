/* The faults that do not belong to one call. */
#pragma once

#include "tests/faults/world.h"

struct mishap {
    const char *name;
    void (*happen)(void);
    bool harmless; /* Neither a request nor an update may fail because of it. */
};

extern const struct mishap mishaps[];
extern const size_t mishap_count;
