/*
 * What is known from Dynamo's list of workers. A worker is an engine whose URL is its admin origin, and whose
 * identity is its instance id. A list that cannot be had changes nothing. An engine keeps its identity for as long as a
 * sync holds it, so the sync never finishes with another process than it began with.
 */
#pragma once

#include "engines/dynamo/frontend.h"
#include "engines/dynamo/worker_list.h"

/* How the last list that could be read had a worker. */
enum standing { STANDING_LISTED, STANDING_UNPROBED, STANDING_UNLISTED, STANDING_REPLACED };

struct discovered_worker {
    struct link link;
    struct engine *engine;
    uint64_t id, former_id;
    const struct engine_kind *kind;
    uint32_t world_size;
    char *model; /* This is NULL until it has been listed. */
    enum standing standing;
    uint64_t unlisted_since_ns;
    bool retired_by_us; /* If it is retired and this is false, an operator has removed it. */
};

struct discovery {
    struct fleet *fleet;
    struct engine_url url;
    char *name;
    struct http_origin *origin;
    struct frontend frontend;
    struct frontend_model model;
    struct list workers; /* A worker stays here after it has gone, as its engine stays in memory. */

    struct worker_list list;
    char *outage;    /* This says why the last call gave no list, or is NULL. */
    char *complaint; /* This is about the first listed worker that cannot be used, or is NULL. */
    uint64_t lists;  /* So many lists have been read. */
    bool steady;     /* The last two calls gave the same list. */

    struct admin_call call;
    uint64_t began_ns;
    struct timer timer;
    struct list waiters;
};

/* These hooks, in roster.c, keep all of the above up to date. */
extern const struct discovery_hooks dynamo_discovery;

/* The caller owns it. All zeros is not waiting. */
struct discovery_waiter {
    struct link link;
    struct discovery *discovery;
    uint64_t since_ns;
    void (*done)(void *arg), *arg;
};

/* Calls `done` when a call for the list that begins after this one has ended, well or not. Waiters share a call. */
void discovery_await(struct discovery_waiter *waiter, struct discovery *discovery, void (*done)(void *arg), void *arg);
void discovery_cancel(struct discovery_waiter *waiter);

/* Why the last list does not confirm that the engine is the process that it was; NULL if it does, or never listed it.
 */
const char *discovery_doubt(const struct engine *engine);
