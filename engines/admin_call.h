/*
 * One call that is not a generation: a probe, a pause, an update, an abort, a question to discovery. Sequences and
 * fan-outs are made of these. A call that finds its pooled connection stale is sent again at once on a new one, and one
 * that `backs_off` is sent again after growing waits for as long as that is safe.
 */
#pragma once

#include "net/http_client.h"

struct admin_call;
struct engine;
struct fleet;

/* When a call that went out may be sent again. One that did not go out at all always may. */
enum resend {
    RESEND_FREELY,
    RESEND_IF_BUSY, /* Only after 429 or 503, since a call that got no answer may still be running. */
    RESEND_NEVER,   /* The engine's peers in a collective would not know of the second call. */
};

/* Its text is borrowed until the call ends. */
struct call_options {
    /* A call to a server that is no engine sets both of these. It carries the fleet's headers all the same. */
    const struct fleet *fleet;
    struct http_origin *origin;

    const char *method;      /* NULL stands for GET. A call with a body of its own is always a POST. */
    struct str target, body; /* Each is used where the call has none of its own. */
    struct str authorization;
    uint64_t timeout_ns; /* This covers every attempt. */
    uint64_t max_reply_bytes;
    enum resend resend; /* Only a call that can be sent again freely uses a pooled connection. */
    bool backs_off;

    void (*done)(void *arg, struct admin_call *call); /* It is called from the loop, and may clear or free the call. */
    void *arg;
};

/* All zeros is a call that has not begun. It must not move while it runs. */
struct admin_call {
    struct engine *engine; /* Whoever owns the call holds a reference, unless that is the engine itself. */
    struct buf target, body;

    /* These are set once it has ended. */
    enum http_outcome outcome;
    bool unanswered; /* Some attempt went out and got no answer, so it may yet take effect. */
    bool broke;      /* Some attempt lost its connection, as happens when the engine dies. */
    struct http_message reply;
    char *problem; /* This says why there is no reply. A fan-out also sets it for a refusal. */

    struct call_options options;
    struct http_call *call; /* This is set while an attempt is under way. */
    struct timer timer;     /* This runs while the call waits to be sent. */
    uint64_t deadline_ns, wait_ns;
};

void admin_call_start(struct admin_call *call, const struct call_options *options);

/* Cancels the call if it runs, and frees what it holds. It keeps its engine, and can be used again. */
void admin_call_clear(struct admin_call *call);

/* Whether the call may have had some effect on the engine. */
bool admin_call_may_have_acted(const struct admin_call *call);

/* Makes a call that the engine owns and nobody waits for. The text is copied, and `heard` may be NULL. */
void admin_call_unawaited(struct engine *engine, struct str target, struct str body, enum resend resend,
                          void (*heard)(const struct admin_call *call));

/* Whether such a call to `target` is still out. */
bool admin_call_is_out(const struct engine *engine, const char *target);

/* Cancels the engine's unawaited calls, and the aborts that it has gathered. */
void admin_calls_drop(struct engine *engine);
