/* A generation request's body: where the few fields that we need lie, found as its bytes arrive. */
#pragma once

#include "base/json/json.h"
#include "scheduler/job.h"

/* Each is a lane of the scheduler. */
enum route { ROUTE_VLLM_GENERATE, ROUTE_SGLANG_GENERATE, ROUTE_COMPLETIONS, ROUTE_CHAT };

/* The path of each route, and NULL past the last. */
const char *route_path(int route);

enum body_field {
    BODY_NONE,
    BODY_ROOT,
    BODY_PARAMS, /* the object that holds the sampling fields: `sampling_params`, or the root */
    BODY_MODEL,
    BODY_PROMPT,
    BODY_TEXT,        /* SGLang's alternative to the prompt's ids */
    BODY_OTHER_INPUT, /* embeddings and the like, which stand in for a prompt */
    BODY_STREAM,
    BODY_RID,
    BODY_REQUEST_ID,
    BODY_RANK,
    BODY_RETURN_IDS,
    BODY_RETURN_EXPERTS,
    BODY_EXPERTS_START, /* SGLang's */
    BODY_NVEXT,         /* Dynamo's */

    BODY_N, /* from here on, members of BODY_PARAMS */
    BODY_MAX_TOKENS,
    BODY_MAX_TOKENS_ALIAS,
    BODY_MIN_TOKENS,
    BODY_SEED,
    BODY_LOGPROBS,
    BODY_SKIP_SPECIAL,
    BODY_KEEP_STOP,
    BODY_EXPERTS_PROMPT_START, /* vLLM's */
    BODY_FIELDS,
};

/* Members, by their values' spans, that limit what may be done with the request. */
struct cut_rules {
    struct json_span to_cutting, to_cutting_on_sglang, to_splitting;
};

struct body {
    enum route route;
    struct json_scanner scanner;
    struct json_span at[BODY_FIELDS];
    struct cut_rules cut_rules;

    /* After body_finish(). */
    struct str text; /* borrowed */
    bool streamed;
    bool batched;        /* the prompt is a list of prompts */
    uint32_t prompts, n; /* both at least 1 */
    uint32_t max_tokens; /* NO_TOKEN_LIMIT if it sets none */
};

/* The struct must not move until body_finish(). */
void body_start(struct body *body, enum route route);
void body_scan(struct body *body, struct str so_far);

/* Checks what we read, and no more: the engine judges the rest. The error names the field or the byte offset. */
bool body_finish(struct body *body, struct str text, struct error *error);

static inline struct str body_get(const struct body *body, enum body_field field)
{
    return json_at(body->text, body->at[field]);
}

/* The field's key on this route. NULL if the route has no such field. */
const char *body_key(enum route route, enum body_field field);

/* BODY_PROMPT or BODY_TEXT, whichever holds the prompt. */
enum body_field body_prompt_field(const struct body *body);

/* What the scheduler needs to know about one prompt. */
struct prompt {
    struct str value;     /* its JSON */
    struct str canonical; /* may borrow from `scratch` */
    uint32_t tokens;      /* estimated, unless it is ids */
    bool is_ids;
};

struct prompt prompt_read(struct str value, struct buf *scratch);
