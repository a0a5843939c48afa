/*
 * Finds a replica that has work, and makes no progress. Progress is a rise in its token counter or its KV usage, a
 * frame of a stream, or a call that ends with tokens.
 *
 * Silence alone proves nothing, since a long generation is silent too. It counts only where the polls would have shown
 * progress, or no longer get through to the engine's core. The replica is then asked for a single token, the canary,
 * whose answer clears it. That covers a counter which is stuck, and it is how a stalled replica comes back.
 */
#pragma once

#include "base/util.h"

struct engine;
struct rank_state;

struct stall {
    uint64_t progress_ns; /* This is when it last made progress, or last had none to make. */
    double generated_total, kv_usage;
    bool warm;   /* It has made a token since its process started. */
    bool counts; /* Its polls have been seen to show progress. */
    bool found;  /* It is stalled. */

    uint64_t recalled_ns; /* This is when its calls were asked to hand back their tokens; 0 if they have not been. */
    struct canary *canary;
    char *cause;
};

/* A stream's frame, or a call's end, has brought tokens. */
void stall_on_progress(struct rank_state *rank);

/* Call it before the replica is given a call. */
void stall_on_call_began(struct rank_state *rank);

/* Call it after every probe of the engine, whatever came of that. */
void stall_on_probed(struct engine *engine, bool core_is_silent);

/* Takes back the canaries, so that nothing of ours runs on the engine but its calls. */
void stall_stand_down(struct engine *engine);

/* Forgets all that it has seen, and frees what it holds. */
void stall_reset(struct rank_state *rank);
