/* One exchange with an engine, on behalf of a sample, which owns it. call.c sends, and the files named below receive.
 */
#pragma once

#include "dispatch/request/request.h"
#include "engines/dynamo/discovery.h"
#include "engines/prober.h"

struct call {
    struct sample *sample;
    struct rank_state *rank;
    char id[CALL_ID_BYTES];
    bool own_id; /* the engine knows it by `id`. An id of the client's may be in use twice, so we never abort by it */
    uint32_t limit;            /* of tokens, at which it is cut; 0 if it runs to the sample's end */
    uint64_t frozen_at_tokens; /* an estimate */
    uint32_t thaws;            /* each gave the sample another placement */
    bool thawed_unlabelled;    /* the engine has not shown the new version, so its own spans may miss that change */
    bool cut_asked, llama_native;
    bool abort_ignored;      /* a trainer's abort has not landed in good time, so the call is to be closed */
    struct buf engine_spans; /* the JSON in which the engine says which version made which tokens */
    uint64_t abort_sent_ns;  /* when the wait for an abort to land began; 0 if there is none */
    struct splice splice;
    struct http_call *http;
    struct timer timer;
    const char *evicted_because;

    int status;
    struct buf headers; /* the engine's, as lines */
    bool streaming;
    bool relayed;  /* the client has been given some of it */
    bool saw_done; /* the stream's own end mark */
    size_t searched;
    struct tally tally;
    struct reply reply; /* the whole reply, or the latest frame */
    struct buf last;    /* the whole reply; or the frame that finishes or fails, and those after it */
    struct buf trimmed; /* the last message without its last step, if that step is drawn again */
    struct probe_waiter probe;

    /* Through Dynamo's frontend. */
    uint64_t worker_id;  /* that it is pinned to */
    bool worker_named;   /* the reply has said that this one made it */
    const char *strayed; /* why the rest of the reply is not to be used, or NULL */
    struct discovery_waiter listing;
};

/* The sample's job has just been placed. `chunk_tokens` is where the scheduler wants it cut; 0 for nowhere. */
void call_start(struct sample *sample, uint32_t chunk_tokens);
void call_free(struct call *call);

/* Gives the sample a joiner, if it has none, and sets it up for this call. */
void call_begin_joining(struct call *call);

/* Closes the connection, and aborts by id. */
void call_stop(struct call *call);

/* Asks the engine to hand back what it has so far, if that is safe. */
void call_cut(struct call *call);

/* Sends its abort once more, and notices if the engine has let it run on for too long since the first. */
void call_abort_again(struct call *call);

/* Gives the call up as lost, from the loop. `why` is static. */
void call_evict(struct call *call, const char *why);

/* relay.c: what arrives. */
extern const struct http_call_handler call_handler;

/* Passes on the whole frames at the front of `frames`, and drops them from it. Those that end the call go to `last`. */
void relay_frames(struct call *call, struct buf *frames);

/* False, with `strayed` set, if call->reply may hold another worker's tokens. */
bool relay_is_from_pinned_worker(struct call *call);

/* piece.c: whether call->reply ends only the call, and not the sample. */
bool piece_is_cut(const struct call *call);

/* The call is one of several: joins its reply to the others, and then ends the sample or queues it again. */
void piece_end(struct call *call);

/* conclude.c: each ends the call, now or after asking the engine something. */
void call_end_sample(struct call *call, enum finish finish, struct buf *body);
void call_end_with_reply(struct call *call);
void call_end_with_server_error(struct call *call);
void call_end_with_frontend_error(struct call *call);
void call_end_refused(struct call *call, uint64_t retry_after_ns);
void call_end_lost(struct call *call, enum http_outcome outcome, const char *problem);
