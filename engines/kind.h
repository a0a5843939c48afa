/* What differs between kinds of engine. Each kind's file fills in one of these. */
#pragma once

#include "engines/call_sequence.h"
#include "protocol/body.h"

#define CALL_ID_BYTES 33 /* fixed in width, because SGLang aborts by prefix */

/* What an engine is told in each phase of a sync. Any may be NULL. */
struct sync_calls {
    const struct admin_step *check;
    const struct admin_step *measure;                          /* before a collective: fills in its parallelism */
    const struct admin_step *pause, *reload;                   /* `reload` is from disk */
    const struct admin_step *const *native, *const *extension; /* by enum collective_call */
    const struct admin_step *flush, *verify;
    const struct admin_step *resume; /* its first step undoes the pause, as it stands */
    const char *group_kind;          /* engines of one such kind can share a collective */
    bool pauses_only_to_freeze;
};

/* Whose releases an engine's own release is one of. */
enum project { PROJECT_OTHER, PROJECT_VLLM, PROJECT_SGLANG };

struct engine_kind {
    const char *name;
    enum project project;
    const char *owned_by; /* as /v1/models gives it */
    uint32_t routes;      /* a bit for each that it speaks */

    const struct admin_step *describe; /* at first contact, and after it has been dead */
    const struct admin_step *poll;
    const struct sync_calls *sync; /* NULL if it takes no weights */
    bool stamp_is_label;           /* its stamp is a version that someone gave it, and not just a sign of a reload */

    bool behind_dynamo; /* its URL takes only admin calls: generations go to the frontend, which is told who is meant */
    enum { ID_NONE, ID_IN_HEADER, ID_IN_BODY } carries_id; /* and the data-parallel rank goes the same way */
    void (*abort)(const struct engine *engine, enum route route, const char *call_id, struct admin_message *call);
    bool aborts_in_batches;        /* `abort` adds to a call that already names others */
    const char *queued_abort_text; /* is in the message of a call that was aborted while it waited, and ran no more */
    const char *paused_text;

    /* What a 503 that mentions this stands for, if not back-pressure: tokens were sampled, and thrown away. */
    const char *timed_out_text, *lost_text;

    uint32_t default_max_tokens[LANE_COUNT]; /* by route, where a body omits it; 0 if it is not fixed */
    enum body_field experts_start_field;
    bool seeds_by_index;           /* choice i of a seeded request uses seed + i */
    bool penalises_output;         /* its repetition penalty does not look at the prompt */
    bool hides_partial_characters; /* it leaves an unfinished character out, where the others write U+FFFD */
    bool nulls_absent_fields;
    bool ids_only_natively; /* complete ids come only from llama-server's /completion */
};

extern const struct engine_kind kind_vllm, kind_sglang, kind_llama, kind_generic;

/* These are discovered, and no URL can name them. */
extern const struct engine_kind kind_dynamo, kind_dynamo_vllm;

/* Whether they take the same generation requests, and answer them in the same way. */
static inline bool engine_kinds_generate_alike(const struct engine_kind *a, const struct engine_kind *b)
{
    return a == b || (a && b && a->behind_dynamo && b->behind_dynamo);
}

/* The name of each kind, and NULL past the last. */
const char *engine_kind_name(int index);
const struct engine_kind *engine_kind_at(int index);

/* Finds the engine's kind, and reads its list of models. */
extern const struct admin_step identify_steps[];
