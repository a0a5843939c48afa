/*
 * Each model's engines are a pool, and each pool is a whole `struct daemon`, with its own scheduler, fleet, gate and
 * updates. They share the loop, the listener, the memory budget and the store. Every engine that has not said what it
 * serves is in the first pool, so a fleet of one model never has another. No pool is freed before the process ends.
 */
#pragma once

#include "dispatch/state.h"

#define MAX_POOLS 64

/* A call that waits until more is known of the engines. All zeros is one that does not. */
struct pool_waiter {
    void (*retry)(struct pool_waiter *waiter); /* It has stopped waiting when this is called, and may wait again. */
    struct link link;
    bool waits;
};

struct pools {
    struct daemon *all[MAX_POOLS];
    uint32_t count;
    struct daemon *(*open)(struct pools *pools, struct error *error); /* It adds a pool, or returns NULL. */
    struct list waiters;
    struct timer stir;
    bool regrouped; /* An engine has changed pools, so requests may be queued in the wrong one. */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `item` is declared here. */
#define FOR_EACH_POOL(item, pools)                              \
    for (struct daemon *const *item##_at = (pools)->all, *item; \
         item##_at < (pools)->all + (pools)->count && (item = *item##_at); item##_at++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* It is NULL until an engine has given one. */
static inline const char *pool_name(const struct daemon *pool)
{
    return pool->fleet->names.count ? pool->fleet->names.items[0] : NULL;
}

static inline bool pool_has_been_updated(const struct daemon *pool)
{
    return pool->fleet->weights->managed || pool->fleet->adapters.last_serial;
}

/* Whether it stands for a model of this run. One whose engines have only left does, since others may come. */
bool pool_is_in_use(const struct daemon *pool);

/* The one pool that is in use, or the first if none is. It is NULL if several are. */
struct daemon *pools_only(const struct pools *pools);

/* Tells each fleet whether there are others. Call it when a pool may have come into use, or gone out of it. */
void pools_recount(const struct pools *pools);

/* The pool whose model or adapter has this name, or NULL. */
struct daemon *pools_find(const struct pools *pools, struct str name);

/* The pool that is meant when no model is named, or NULL if that is unclear. */
struct daemon *pools_trained(const struct pools *pools);

/* That one, or else the first that is in use. */
struct daemon *pools_default(const struct pools *pools);

/* The pool that has an engine with this URL, or else the first. */
struct daemon *pools_with_engine(const struct pools *pools, struct str url);

/* Adds the name of each model, with commas between. */
void pools_list_names(const struct pools *pools, struct buf *out);

/* Whether some engine has yet to say what it serves, and has been silent for less than `patience_ns`. */
bool pools_await_engine(const struct pools *pools, uint64_t patience_ns, bool even_if_dead);

/* `retry` is called after the next news of any engine, which each poll brings. */
void pools_wait(struct pools *pools, struct pool_waiter *waiter, void (*retry)(struct pool_waiter *waiter));
void pools_stop_waiting(struct pools *pools, struct pool_waiter *waiter);
void pools_retry_waiters(struct pools *pools);
