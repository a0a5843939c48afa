/* One call, made to several engines at once. */
#pragma once

#include "engines/fleet.h"
#include "net/http_server.h"

struct admin_call {
    struct fanout *fanout;
    struct engine *engine;
    struct buf target, body; /* if they are empty, those of the request */
    struct http_call *call;
    bool retried;

    /* Once it has ended. */
    enum http_outcome outcome;
    struct http_message reply;
    char *problem; /* NULL if the engine did as it was asked */
};

/* Its text is borrowed until the fan-out is done. */
struct fanout_request {
    const char *method;
    struct str target, body, authorization;
    uint64_t timeout_ns;
    bool repeatable; /* so it may use pooled connections */
    bool collective; /* once one engine has failed, the others would wait for it in vain */
};

struct fanout {
    struct buf calls; /* struct admin_call */
    struct fanout_request request;
    size_t awaited;
    struct timer timer; /* calls `done` */
    struct timer grace; /* It runs while a collective that one engine has refused waits for the others' answers. */
};

/* NOLINTBEGIN(bugprone-macro-parentheses): `item` is declared here. */
#define FOR_EACH_CALL(item, fanout)                                          \
    for (struct admin_call *item = (struct admin_call *)(fanout)->calls.ptr; \
         item && item < (struct admin_call *)(fanout)->calls.ptr + fanout_count(fanout); item++)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline size_t fanout_count(const struct fanout *fanout)
{
    return fanout->calls.len / sizeof(struct admin_call);
}

/* `done` is called from the loop, after each fanout_start(). */
void fanout_init(struct fanout *fanout, struct event_base *base, void (*done)(void *arg), void *arg);

/* Cancels what is left, and frees the legs. It can then be used again. */
void fanout_clear(struct fanout *fanout);

/* The leg is valid until the next is added. */
struct admin_call *fanout_add(struct fanout *fanout, struct engine *engine);
void fanout_start(struct fanout *fanout, const struct fanout_request *request);

size_t fanout_successes(const struct fanout *fanout);

/* Whether the call may have had some effect on the engine. */
bool admin_call_may_have_acted(const struct admin_call *call);

/* Whether the engine refused the call in a way that shows its weights to be as they were. */
bool admin_call_was_turned_away(const struct admin_call *call);

/* The first leg that failed. An engine whose port is closed has left, and counts only if the call needed it. */
const struct admin_call *fanout_failure(const struct fanout *fanout);

/* Answers as one engine would have. There is at least one leg. */
void fanout_reply(const struct fanout *fanout, struct http_exchange *exchange);

/* Whether it is worth calling. */
static inline bool engine_is_there(const struct engine *engine)
{
    return engine->health != HEALTH_DEAD && engine->health != HEALTH_DETECTING;
}
