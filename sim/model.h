/*
 * One continuous-batching replica in simulated seconds, without I/O. A decode step gives each running sequence one
 * token and costs a fixed part, a part for each sequence and a part for each token of context. Admitting a sequence
 * stalls the batch for its prefill. When KV memory runs out, the newest sequence goes back to the queue and is
 * prefilled again, but for what is still in the prefix cache, which lives in the memory that the batch leaves free.
 *
 * Under speculation a step checks a draft for each sequence, at the price of prefilling it, and gives each the same
 * mean number of tokens. The model still goes one token at a time, and each takes its share of a step's time.
 */
#pragma once

#include "base/heap.h"
#include "base/list.h"
#include "base/map.h"
#include "base/vec.h"

struct hardware {
    double step_seconds, sequence_seconds, context_token_seconds, prefill_token_seconds;
    uint32_t kv_tokens, slots;
    struct drafting {
        double depth, accepted; /* A step checks so many draft tokens for each sequence, and keeps so many. */
    } drafting;
};

/* A depth of 0 leaves the cost of drafts out, or to the other constants. Fails for figures that cannot be. */
bool drafting_set(struct drafting *drafting, double tokens_per_step, double depth, struct error *error);

/* The time of `steps` tokens for each sequence, which come to `tokens` in all and read `context_area` between them. */
double hardware_decode_seconds(const struct hardware *hardware, double steps, double tokens, double context_area);

typedef VEC(struct hardware) hardware_vec;

/* The name of each preset, and NULL past the last. */
const char *hardware_preset_name(int index);
struct hardware hardware_preset(int index);

enum sequence_state { SEQUENCE_OUTSIDE, SEQUENCE_WAITING, SEQUENCE_RUNNING, SEQUENCE_FINISHED };

/* The caller owns it, zeroes it, and sets the first two fields. */
struct sequence {
    uint32_t prompt_tokens, wanted_tokens;

    /* For the prefix cache; 0 for none. No key is used in both roles. */
    uint64_t own_key;       /* the same in each call that continues this one's tokens */
    uint64_t shared_key;    /* the same in all sequences that begin with the same `shared_tokens` */
    uint32_t shared_tokens; /* these are computed and stored once */

    enum sequence_state state;
    uint32_t made_tokens;   /* While it runs, this is the count as of `joined_step`. */
    uint32_t cached_tokens; /* So much of its prompt was found in the cache. */
    uint64_t joined_step;
    struct link link;
    struct heap_node by_end;
};

struct model {
    struct hardware hardware;
    double now;
    bool frozen; /* time passes and nothing runs */
    uint64_t steps, kv_used;
    uint64_t context_tokens; /* like kv_used, but with a shared prefix counted for each sequence */
    uint64_t generated_tokens, prefilled_tokens, preemptions;
    double idle_seconds; /* the time that it has spent empty or frozen, up to `now` */
    struct list waiting, running, finished;
    struct heap by_end;

    struct map prefixes;    /* It finds each prefix by its key. */
    struct list unused;     /* prefixes that no running sequence holds, the next to go first */
    uint64_t unused_tokens; /* the tokens in those prefixes */
};

void model_init(struct model *model, struct hardware hardware);
void model_free(struct model *model);

/* These two act at the model's present: advance it first. */
void model_add(struct model *model, struct sequence *sequence);
void model_remove(struct model *model, struct sequence *sequence);

/* Moves the end of a sequence that has not finished to a token that it has yet to make. */
void model_move_end(struct model *model, struct sequence *sequence, uint32_t wanted_tokens);

/* Empties the prefix cache. Running sequences go back to the queue, to be prefilled again. */
void model_flush(struct model *model);

/* Runs every whole step that ends by `until`. */
void model_advance(struct model *model, double until);

/* The drafts that an engine's counter would show. Its count of accepted tokens is the rest of `generated_tokens`. */
double model_drafts(const struct model *model);

/* A sequence that has made all its tokens, now outside the model; or NULL. */
struct sequence *model_take_finished(struct model *model);

/* When a sequence next ends or is preempted; INFINITY if nothing runs. */
double model_next_event(const struct model *model);
uint32_t model_made(const struct model *model, const struct sequence *sequence);

/* The time that it has spent empty or frozen by `until`, which is not past its next event. */
double model_idle_seconds(const struct model *model, double until);
