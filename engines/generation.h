/*
 * How a kind of engine takes generation calls, and how it answers them. Each kind's generation.c fills in one
 * generation_api, and dispatch/request/ knows the kinds only through it. Kinds that share one can continue each other's
 * generations.
 */
#pragma once

#include "base/json/splice.h"
#include "engines/engine.h"
#include "protocol/dialect.h"
#include "protocol/reply.h"

#define RESPONSE_ID_PREFIX "resp_"

/* What the hooks see of one call. */
struct generation_call {
    struct engine *engine;
    const struct body *body; /* This is the client's, before any change. */
    uint32_t rank;
    uint32_t limit; /* The call is cut after so many tokens; 0 if it runs to the sample's end. */
    char id[CALL_ID_BYTES];
    bool is_first;      /* No other call has been made for the request's first sample, and this one is for it. */
    bool is_single;     /* It asks for one sequence, from a prompt that is not in a list. */
    bool has_client_id; /* The client has named the request, in `request_id` or in X-Request-Id. */

    /* The hooks set these. */
    bool own_id; /* The engine knows the call by `id`. A client's id may be in use twice, so we never abort by it. */
    bool maker_confirmed; /* The reply has named `maker`. */
    uint64_t maker;       /* This is the worker that has to answer, if a router stands before it. */
    struct inquiry *inquiry;
};

enum translation {
    TRANSLATION_DONE,
    TRANSLATION_UNREADABLE,
    TRANSLATION_NEEDS_MORE_TOKENS, /* The engine could not go on from where this call stopped. */
};

/* What an error that came through a router turns out to mean. */
enum error_cause {
    CAUSE_REQUEST,        /* The client is to hear it. */
    CAUSE_ENGINE,         /* It is the engine's own server error. */
    CAUSE_LOST,           /* The engine went away while it ran the call. */
    CAUSE_UNROUTED,       /* The router no longer has the engine, so nothing was drawn. */
    CAUSE_MAYBE_UNROUTED, /* The router may lack the engine, or the request may be at fault. */
};

/* Any hook or text may be NULL. */
struct generation_api {
    struct dialect dialect;
    bool stops_at_context_end; /* It takes a limit that does not fit in the context, which others refuse. */

    /* Changes the body, and adds header lines, to tell the engine the call's id and its rank. */
    void (*address)(struct generation_call *call, struct splice *body, struct buf *headers);
    /* Replaces generation_header_is_ours(), where more of a client's headers could steer a call. */
    bool (*header_is_ours)(struct str name);
    /* Whether the reply to this body has token ids. Without the hook, only OpenAI's routes have to be asked. */
    bool (*returns_ids)(const struct body *body);

    /* See capabilities_why_not_resumed(). Without the hook, only an unseeded prompt of ids can be continued. */
    const char *(*why_not_resumed)(const struct capabilities *capabilities, enum resumption what);

    /*
     * For an engine that gives ids only on a route of its own. A call with a limit goes there, unstreamed and with a
     * seed that we know. `translate` replaces its reply with what the client's route would have sent.
     */
    const char *piece_path;
    enum translation (*translate)(const struct generation_call *call, struct buf *reply);

    /* Says why a reply, or a frame, may hold the tokens of another engine than the call's; NULL if it does not. */
    const char *(*check_maker)(struct generation_call *call, const struct reply *reply);
    /*
     * Begins to find the cause of an error, and returns false if there is nothing to find out. `status` is that of the
     * reply, or of the error that ended its stream. `done` is called from the loop, unless `cancel_inquiry` comes
     * first.
     */
    bool (*inquire)(struct generation_call *call, int status, bool in_stream, struct str body,
                    void (*done)(struct generation_call *call, enum error_cause cause));
    void (*cancel_inquiry)(struct generation_call *call);

    int overloaded_status;          /* It means back-pressure, as 429 and 503 do. */
    const char *timed_out_text;     /* A 503 that mentions this is no back-pressure: the call ran out of time. */
    const char *out_of_memory_text; /* A 503 that mentions this is no back-pressure: the call's tokens were dropped. */
    const char *queued_abort_text;  /* A call that was aborted while it waited in the engine says this. */

    const char *abort_path; /* A trainer aborts requests by this route of the engine's. */
    /* Reads the body of a call to that route. Returns its ids, for json_next(). */
    struct str (*read_abort)(struct str json, bool *aborts_all);
    /* The id that a client gave the request with this body and this X-Request-Id, for free(); or NULL. */
    char *(*client_id)(const struct body *body, struct str header_id);
    /* The client's id of any request that an abort's `id` means begins with this. If NULL, it begins with `id`. */
    struct str (*abort_stem)(struct str id);
    /* Whether `id` does mean the request with such a client's id. If NULL, it means them all. */
    bool (*abort_names)(struct str id, struct str client_id);
};

/* Whether tailgate sets this header of a call itself, so that the client's is not passed on. */
static inline bool generation_header_is_ours(struct str name)
{
    return str_starts_nocase(name, "x-tailgate-") || str_is_nocase(name, "content-type") ||
           str_is_nocase(name, "accept-encoding") || str_is_nocase(name, "authorization") ||
           str_is_nocase(name, "x-api-key") || str_is_nocase(name, "x-data-parallel-rank");
}
