/* Detects an engine, then polls its health and metrics on fixed deadlines. It alone writes engine->health. */
#pragma once

#include "engines/engine.h"

void prober_start(struct engine *engine);
void prober_stop(struct engine *engine);

/* Another process may answer at the engine's URL from here on. `process_gone` says that this is certain. */
void prober_start_over(struct engine *engine, bool process_gone);

/* Whether a call that ends a stray pause of ours is out, and has not taken so long that it seems to be lost. */
bool prober_is_resuming(const struct engine *engine);

/* A pause or a resume has passed through tailgate, so the engine's health is known before a probe shows it. */
void prober_assume_paused(struct engine *engine, bool paused);

/* A connection to the engine has failed. It takes nothing new until a probe, made at once, succeeds. */
void prober_suspect(struct engine *engine);

/* Whether it is updating and has not been heard from just now, so that it may have restarted while it waited. */
bool prober_is_unwatched(const struct engine *engine);

/* Probes now, unless a probe is under way. */
void prober_refresh(struct engine *engine);

/* Describes the engine anew, if one of the routes that tell what it is failed last time. */
void prober_fill_gaps(struct engine *engine);

/* The caller owns this. All zeros is one that is not waiting. */
struct probe_waiter {
    struct link link;
    struct engine *engine;
    uint64_t since_ns;
    void (*done)(void *arg), *arg;
};

/* Calls `done` when a probe that begins after this call has ended. The waiter holds a reference meanwhile. */
void prober_await(struct probe_waiter *waiter, struct engine *engine, void (*done)(void *arg), void *arg);
void prober_cancel(struct probe_waiter *waiter);

/* Drops the probe that is under way, as must be done before an update begins. */
void prober_interrupt(struct engine *engine);
