/* One asynchronous connection to Redis that looks after itself: name lookup, greeting, deadline and reconnection. */
#pragma once

#include "net/lookup.h"
#include "trace/store/redis.h"

#include <hiredis/async.h>

struct redis_link_events {
    void (*up)(void *arg);

    /* Commands that were sent and not answered will never be. It tries again by itself, with backoff. */
    void (*down)(void *arg, const char *problem);

    /* The reply to each command, in order. */
    void (*reply)(void *arg, const redisReply *reply);
};

struct redis_link {
    struct event_base *base;
    const struct store_options *options;
    const struct redis_link_events *events;
    void *arg;

    redisAsyncContext *context;
    bool up, closing;
    int greeting_step;
    size_t unanswered;
    bool heard; /* a reply has come since the deadline was set */
    uint64_t backoff_ns;
    struct timer timer;   /* the deadline while there is a context, and the next attempt otherwise */
    struct error failure; /* set when the context is to be dropped */

    struct lookup *lookup;
    size_t attempts; /* Each attempt to connect takes the next of the host's addresses. */
};

void redis_link_start(struct redis_link *link, struct event_base *base, const struct store_options *options,
                      const struct redis_link_events *events, void *arg);

/* Closes the connection. No event follows. */
void redis_link_stop(struct redis_link *link);

/* Sends one formatted command. The link must be up. */
void redis_link_send(struct redis_link *link, struct str command);

/* Drops the connection, soon, and reports `problem` as the cause. */
void redis_link_fail(struct redis_link *link, const char *problem);
