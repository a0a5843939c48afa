/*
 * A call is one exchange with an engine, on behalf of a sample, which owns it. call_start.c sends it, relay.c reads the
 * reply, and piece.c or call_end.c says what its end means for the sample. This file holds a call, and stops it early.
 */
#pragma once

#include "dispatch/request/request.h"
#include "engines/generation.h"
#include "engines/prober.h"
#include "protocol/answer.h"

struct call {
    struct link link, unread_link;
    struct sample *sample;
    struct rank_state *rank;
    const struct generation_api *api;
    struct generation_call generation;
    struct splice splice; /* It turns the client's body into the one that is sent. */
    struct http_call *http;
    struct timer timer;
    struct probe_waiter probe;
    const char *evicted_because;

    bool is_trial; /* It decides whether its replica comes back from the bench. */
    bool unread;   /* Its reply is not being read, since the client is behind. */
    bool cut_asked;
    bool is_bridge;         /* It makes one token, and has no stop strings: see straddle.c. */
    bool abort_ignored;     /* A trainer's abort has not landed in good time, so the call is to be closed. */
    uint64_t abort_sent_ns; /* This is when the wait for an abort to land began; 0 if there is none. */

    uint64_t frozen_at_tokens; /* By our estimate, it had made so many when a sync last froze it. */
    uint32_t thaws;            /* Each gave the sample another placement. */
    bool thawed_unlabelled;    /* The engine has not shown the new version, so its own spans may miss that change. */
    struct buf engine_spans;   /* In this JSON, the engine says which version made which tokens. */

    char *response_id; /* The Responses API has called it this. */
    uint64_t poll_ns;  /* This is the wait between two polls of a background response; 0 until it is followed. */
    struct timer poll_timer;

    int status;
    bool streaming;
    bool relayed;           /* The client has been given some of the reply. */
    bool saw_done;          /* The stream has had its own end mark. */
    struct buf headers;     /* These are the engine's, as lines. */
    const char *strayed;    /* It says why the rest of the reply is not to be used; NULL if it is. */
    size_t searched;        /* So many bytes of the unfinished frame are known to hold no end. */
    uint64_t relayed_bytes; /* The stream's whole frames have had so many bytes. */
    struct spool arriving;  /* It keeps the reply within the memory budget, until that is whole. */
    struct tally tally;
    struct answer answer; /* It is kept only for an episode that its client has not named. */
    struct reply reply;   /* It describes the whole reply, or the latest frame. */
    struct buf last;      /* It holds the whole reply; or the frame that finishes or fails, and those after it. */
    struct buf trimmed;   /* It holds the last message, if that has had to be changed before it is joined. */
    struct spool last_spool, trimmed_spool;
    size_t reply_offset; /* While those two are set aside, this says where `reply` lies in them. */

    /* These serve piece_end(), whose stages may each wait for an errand. */
    uint32_t stage;
    void (*errand_heard)(struct call *call, int status, struct str json);
    bool has_detokenised;
    struct buf detokenised;
    struct straddle straddle; /* It becomes the sample's, if the call's tokens are kept. */
};

#define KEPT_SPLICE_BYTES KIB /* A body with more new text than this is not kept for the length of the call. */

/* About how much memory a call and its connection take, apart from the reply. */
#define CALL_BYTES (sizeof(struct call) + 2 * KIB)

/* This reads the engine's reply. Its argument is the call. */
extern const struct http_call_handler relay_handler;

/* Whether tailgate sets this header of a reply itself, so that the engine's is not passed on. */
static inline bool call_stamps_header(struct str name)
{
    return str_starts_nocase(name, "x-tailgate-");
}

/* Whether the call goes to the engine's own route for pieces, whose reply has to be translated. */
static inline bool call_is_translated(const struct call *call)
{
    return call->api->translate && call->generation.limit;
}

/* The sample's job has just been placed. `chunk_tokens` is where the scheduler wants it cut; 0 for nowhere. */
void call_start(struct sample *sample, uint32_t chunk_tokens);
void call_free(struct call *call);

/* The most that each of the request's sequences may generate on this engine, over all of its calls. */
uint32_t call_token_limit(const struct call *call);

/* Whether the sample could be continued, if the call ended after so many output tokens in all. */
bool call_may_cut_at(const struct call *call, uint64_t output_tokens);

/* Whether the call can be a bridge, which ends after one token. */
bool call_may_bridge(const struct call *call);

/* Whether the reply has the token ids that a cut needs, even if we do not ask for them. */
bool call_returns_ids(const struct call *call);

/* Gives the sample a joiner, if it has none, and returns it set up for this call. */
struct joiner *call_begin_joining(struct call *call);

/* Closes the connection, and aborts the call by its id. Returns what a stream has passed on. `call` may be NULL. */
struct tally call_stop(struct call *call);

/* Asks the engine to hand back what it has so far, if that is safe. */
void call_cut(struct call *call);

/* Repeats the abort of a cut that has not landed yet. */
void call_cut_again(struct call *call);

/* Sends its abort once more, and notices if the engine has let it run on for too long since the first. */
void call_abort_again(struct call *call);

/* A call that has to wait may set aside what its engine has sent. It takes that back before it goes on. The text
 * of `reply` may have moved by then. */
void call_set_aside(struct call *call);
void call_take_back(struct call *call);

/* Stops reading the reply, or goes on with it. */
void call_set_unread(struct call *call, bool unread);

/* Gives the call up as lost, from the loop. `why` is static. */
void call_evict(struct call *call, const char *why);

/* Whether call->reply ends only the call, and not the sample. */
bool piece_is_cut(const struct call *call);

/* Joins the call's reply to those before it, and then ends the sample or queues it again. */
void piece_end(struct call *call);

/*
 * A stage of piece_end() returns false if the next can follow at once. Otherwise it ends the call, or calls this when
 * its errand is done.
 */
void piece_go_on(struct call *call);

/* Ends the call of a chat whose `field` turns out not to survive a cut. The sample is drawn again in one call. */
void piece_give_up(struct call *call, const char *field);

/* Makes `changed` the call's last message, and takes the buffer. */
void piece_replace_reply(struct call *call, struct buf *changed);

/* The text of joiner_window(), if the engine has been asked for it and has answered. */
static inline struct str piece_detokenised(const struct call *call)
{
    return call->has_detokenised ? buf_str(&call->detokenised) : STR_NONE;
}
