/* Detects an engine, then polls its health and metrics on fixed deadlines. */
#pragma once

#include "engines/engine.h"

void prober_start(struct engine *engine);
void prober_stop(struct engine *engine);

/* A connection to the engine has failed. It takes nothing new until a probe, made at once, succeeds. */
void prober_suspect(struct engine *engine);

/* Likewise, if it is updating and has not been heard from just now: it may have restarted while it waited for others.
 */
void prober_suspect_if_unwatched(struct engine *engine);

/* Probes now, unless a probe is under way. */
void prober_refresh(struct engine *engine);

/* Describes it anew, if one of the routes that tell what it is failed last time. */
void prober_fill_gaps(struct engine *engine);

/* The caller owns it. All zeros is not waiting. */
struct probe_waiter {
    struct link link;
    struct engine *engine;
    uint64_t since_ns;
    void (*done)(void *arg), *arg;
};

/* Calls `done` when a probe that begins after this call has ended. */
void prober_await(struct probe_waiter *waiter, struct engine *engine, void (*done)(void *arg), void *arg);
void prober_cancel(struct probe_waiter *waiter);

/* No probe runs while `engine->weights->updating`; this drops the one that is under way. */
void prober_interrupt(struct engine *engine);
