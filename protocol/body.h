/* A generation request's body: where the few fields that we need lie, found as its bytes arrive. */
#pragma once

#include "base/json/json.h"
#include "protocol/route.h"

enum body_field {
    BODY_NONE,
    BODY_ROOT,
    BODY_PARAMS, /* This object holds the sampling fields: `sampling_params`, or the root. */
    BODY_MODEL,
    BODY_PROMPT,
    BODY_TEXT,        /* SGLang takes this in place of the prompt's ids. */
    BODY_OTHER_INPUT, /* Embeddings and the like stand in for a prompt. */
    BODY_PREAMBLE,    /* This is the system prompt of an agent's route. */
    BODY_TOOLS,
    BODY_PREVIOUS, /* This and the next two are only in the Responses API. */
    BODY_STORE,
    BODY_BACKGROUND,
    BODY_STREAM,
    BODY_RID,
    BODY_REQUEST_ID,
    BODY_RANK,
    BODY_PRIORITY,
    BODY_SESSION,
    BODY_RETURN_IDS,
    BODY_RETURN_EXPERTS,
    BODY_EXPERTS_START, /* Only SGLang has this. */
    BODY_NVEXT,         /* Only Dynamo has this. */
    BODY_CHAT_IDS,      /* SGLang takes these ids in place of a chat's messages. */
    BODY_KV_TRANSFER,   /* vLLM takes them as a member of this object. */

    BODY_N, /* This and the fields after it are members of BODY_PARAMS. */
    BODY_MAX_TOKENS,
    BODY_MAX_TOKENS_ALIAS,
    BODY_MIN_TOKENS,
    BODY_SEED,
    BODY_STOP,
    BODY_LOGPROBS,
    BODY_SKIP_SPECIAL,
    BODY_KEEP_STOP,
    BODY_EXPERTS_PROMPT_START, /* Only vLLM has this. */
    BODY_FIELDS,
};

/* The spans of the values that rule out cutting or splitting. A penalty does so only in some dialects. */
struct cut_rules {
    struct json_span against_cutting, output_penalty, against_splitting;
    bool declines_tools, names_penalty, wants_prompt_ids; /* These are noted only for a chat. */
};

struct body {
    enum route route;
    struct json_scanner scanner;
    struct json_span at[BODY_FIELDS];
    struct cut_rules cut_rules;

    /* body_finish() sets these. */
    struct str text;  /* It is borrowed. */
    int64_t priority; /* Its sense is the engine's. */
    bool has_priority, streamed;
    bool background;     /* The engine answers at once, and goes on generating. */
    bool batched;        /* The prompt is a list of prompts. */
    uint32_t prompts, n; /* Both are at least 1. */
    uint32_t max_tokens; /* It is NO_TOKEN_LIMIT if the body sets none. */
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
static inline enum body_field body_prompt_field(const struct body *body)
{
    return json_given(body_get(body, BODY_PROMPT)) ? BODY_PROMPT : BODY_TEXT;
}

/* Outside SGLang's own route, a seed of -1 means none. */
static inline bool body_is_seeded(const struct body *body)
{
    struct str seed = body_get(body, BODY_SEED);
    return json_given(seed) && (body->route == ROUTE_SGLANG_GENERATE || !str_is(seed, "-1"));
}

/* What the scheduler needs to know about one prompt. */
struct prompt {
    struct str canonical; /* Equal prompts have the same text here. It may borrow from `scratch`. */
    uint32_t tokens;      /* It is an estimate, unless the prompt is ids. */
    bool is_ids;
};

/* `value` is the body's prompt, or one of its batch. */
struct prompt prompt_read(const struct body *body, struct str value, struct buf *scratch);
