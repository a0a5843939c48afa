/* Says how to switch on an engine's own speculation, for `tailgate doctor`, the report and `tailgate sim`. */
#pragma once

#include "base/buf.h"

#define USUAL_DRAFT_DEPTH 3

/* A gain that is smaller than this factor, by an upper estimate, is not worth suggesting. */
#define WORTHWHILE_SPEEDUP 1.03

/* A deeper draft is chosen only if it is faster by this factor, since its costs are the less certain. */
#define DEEPER_DRAFT_SPEEDUP 1.01

/* An engine as a trace names it. `slots` is 0 if they are unknown. */
struct advised_engine {
    struct str kind, release;
    uint32_t slots;
};

/* Appends the flags, or nothing if the kind has none. Returns a sentence that qualifies them, or NULL. */
const char *speculation_advise(struct advised_engine engine, uint32_t depth, struct buf *flags);
