/*
 * A sample is one job of the scheduler and one trace record. One engine call generates it or, if it is cut or lost,
 * several do. It has exactly one ending. Its request's `deliver` hears of that last, and may free the request.
 */
#pragma once

#include "base/vec.h"
#include "dispatch/request/held.h"
#include "engines/engine.h"
#include "trace/record.h"

struct failure {
    struct rank_state *rank;
    uint64_t at_ns;
};

/* What is known of a stop string that may straddle the last cut. */
struct straddle {
    bool in_doubt;          /* A stop string may have begun before the cut. */
    bool trims;             /* One has ended, so the reply's text ends after `text_bytes`. */
    uint32_t window_tokens; /* SGLang looks at so many of the last tokens; 0 until that has been asked. */
    size_t text_bytes;      /* Until one has ended, so much of the text has been searched. */
};

struct sample {
    struct job job;
    struct request *request;
    uint32_t index;
    struct str prompt; /* This is the prompt's JSON. */
    bool prompt_is_ids;
    bool is_parsed; /* It is a chat whose engines have a parser. */
    uint16_t needs; /* It has a bit for each enum resumption that a cut takes. */
    struct straddle straddle;
    char *whole_because; /* It says why the sample cannot be cut; NULL if it can. */
    char *unjoined;      /* It names a field of the replies that grows with the tokens and could not be joined. */

    struct call *call;                /* It is NULL unless the sample is running. */
    struct joiner *joiner;            /* It is NULL until a call's output may have to be continued. */
    struct held held;                 /* It may have set the joiner's buffers aside: see sample_joiner(). */
    VEC(struct placement) placements; /* Each owns its version. */
    uint32_t first_kept_placement;    /* The tokens of the placements before this one were given up. */
    VEC(struct failure) failures;     /* These have yet to be held against their replicas, or withdrawn. */
    struct prefix_hits hits;          /* The call that made its first tokens reported these. */
    uint32_t faults, redraws, cuts;
    uint32_t thawed_weights;   /* The gate will count this many weights once the last sync that froze it commits. */
    uint32_t fruitless_cuts;   /* So many cuts in a row have kept no token. */
    uint64_t refused_since_ns; /* Since then, it has been refused by replicas that have served nothing else. */
    uint32_t bridge_tokens;    /* This was the limit of the last call, if that began inside a character. */
    uint32_t repeat_seed, repeat_tokens; /* With a limit here, the next call repeats the last, and goes further. */
    bool had_stale_connection, version_observed;
    bool aborted;      /* A trainer has aborted it, so it gets no further call. */
    bool abort_is_due; /* It is in the daemon's `aborts_due`. */
    struct link abort_link;
};

/* What a sample's client is sent when the sample ends. */
struct delivery {
    int status;
    struct str headers; /* These are the engine's, as lines. */
    struct str body;    /* It is absent at the end of a stream. */
    struct buf *owner;  /* This buffer holds the body, unless it is NULL. */
};

/* Whoever has copied the body may free it early, so that no more than two copies exist at once. */
static inline void delivery_free_body(const struct delivery *delivery)
{
    if (delivery->owner)
        buf_free(delivery->owner);
}

/* Where its last call ran; NULL if it had none. */
static inline struct placement *sample_placement(const struct sample *sample)
{
    return sample->placements.count ? &sample->placements.items[sample->placements.count - 1] : NULL;
}

/* The tokens that its earlier calls have made, and that are kept. */
static inline uint32_t sample_held_tokens(const struct sample *sample)
{
    return sample->joiner ? sample->joiner->held_tokens : 0;
}

/* Whether we know the length of its prompt without its running call. Otherwise sample_prompt_tokens() estimates. */
static inline bool sample_prompt_is_counted(const struct sample *sample)
{
    return sample->prompt_is_ids || (sample->joiner && sample->joiner->prompt_counted);
}

static inline uint32_t sample_prompt_tokens(const struct sample *sample)
{
    return sample->joiner ? sample->joiner->prompt_tokens : sample->job.spec.prompt_tokens;
}

/* Returns its joiner, which may be NULL, with all of the buffers in memory until the next sample_settle_joiner(). */
struct joiner *sample_joiner(struct sample *sample);
void sample_settle_joiner(struct sample *sample);

/* Has aborts_sweep() look at it. */
void sample_abort_is_due(struct sample *sample);

/* Its running call has failed, or has succeeded. The second shows that its failures elsewhere were not its own fault.
 */
void sample_call_failed(struct sample *sample, const char *problem);
void sample_call_succeeded(struct sample *sample);

/* Ends the running call, and puts the sample back in the queue. */
void sample_requeue(struct sample *sample, const char *outcome, uint32_t made_tokens, enum requeue_cause cause);

/* Between two calls, gives up all of its tokens, so that it is drawn again from its prompt. */
void sample_forfeit_tokens(struct sample *sample);

/* `tally` covers only the last call. */
void sample_end(struct sample *sample, enum finish finish, struct tally tally, struct delivery delivery);

/* These end it with an error of our own, in any state. The second is for one that found no replica in time. */
void sample_fail(struct sample *sample, int status, const char *code, const char *message);
void sample_give_up(struct sample *sample);

/* Ends it with no delivery, because nobody is waiting for it any more. */
void sample_cancel(struct sample *sample);

/* Frees what a sample that has ended still holds. */
void sample_free(struct sample *sample);
