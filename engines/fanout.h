/* Makes admin calls to several engines at once, and sums up their answers. */
#pragma once

#include "base/vec.h"
#include "engines/fleet.h"
#include "net/http_server.h"

/* What is sent to each engine whose call has no target or body of its own. Its text is borrowed until `done`. */
struct fanout_request {
    const char *method;
    struct str target, body, authorization;
    uint64_t timeout_ns;
    uint64_t max_reply_bytes; /* With 0, the limit is that of any admin call. */
    bool repeatable;          /* Sending it twice does no harm, so it may use pooled connections. */
    bool collective;          /* Once one engine has failed, the others would wait for it in vain. */
};

struct fanout {
    VEC(struct admin_call) calls; /* Each holds a reference on its engine until fanout_clear(). */
    struct fanout_request request;
    size_t awaited;
    struct timer timer; /* It calls `done`. */
    struct timer grace; /* It runs while a collective that one engine has refused waits for the others' answers. */
};

#define FOR_EACH_CALL(item, fanout) VEC_FOR_EACH (item, &(fanout)->calls)

static inline size_t fanout_count(const struct fanout *fanout)
{
    return fanout->calls.count;
}

/* `done` is called from the loop, after each fanout_start(). */
void fanout_init(struct fanout *fanout, struct event_base *base, void (*done)(void *arg), void *arg);

/* Cancels what is left, and frees the calls. It can then be used again. */
void fanout_clear(struct fanout *fanout);

/* The pointer is valid until the next is added. */
struct admin_call *fanout_add(struct fanout *fanout, struct engine *engine);
void fanout_start(struct fanout *fanout, const struct fanout_request *request);

/* Sets `problem` if the call's reply is a refusal. */
void admin_call_note_refusal(struct admin_call *call);

/* Whether the engine refused the call in a way that shows its weights to be as they were. */
bool admin_call_was_turned_away(const struct admin_call *call);

/* The first call that failed. An engine whose port is closed has left, and counts only if the call needed it. */
const struct admin_call *fanout_failure(const struct fanout *fanout);

/* Answers as the first engine that succeeded did. False, with nothing sent, if none did. */
bool fanout_reply_success(const struct fanout *fanout, struct http_exchange *exchange);

/* Answers as one engine would have. There is at least one call. */
void fanout_reply(const struct fanout *fanout, struct http_exchange *exchange);
