/* The few changes that turn a client's body into one engine call's. */
#pragma once

#include "base/json/splice.h"
#include "engines/fleet.h"

/* All zeros changes nothing. */
struct rewrite {
    const char *rid;
    bool has_rank;
    uint32_t rank;
    bool name_worker; /* Dynamo's frontend is to say who answered */

    /* For one choice of a request that was split. */
    bool single;
    struct str prompt; /* one prompt of a batch */
    uint32_t seed_offset;

    /* For a piece of a generation. */
    struct str held_ids; /* the inside of an array */
    uint32_t held_tokens;
    uint32_t max_tokens; /* 0 leaves it */
    bool want_ids;
    enum body_field experts_field; /* set to `experts_start`, unless BODY_NONE */
    uint32_t experts_start;
    bool has_seed;
    uint32_t seed;
    bool llama_native; /* it goes to /completion, and is not streamed */
};

void rewrite_body(const struct body *body, const struct rewrite *rewrite, struct splice *splice);

/* Returns a buffer to append the field's new value to, until the next edit. */
struct buf *rewrite_field(const struct body *body, enum body_field field, struct splice *splice);

/* -1 is how vLLM and llama-server spell none. */
bool body_is_seeded(const struct body *body);

/* The most that each sequence may generate on this engine; NO_TOKEN_LIMIT for the rest of the context. */
uint32_t body_token_limit(const struct body *body, const struct capabilities *capabilities);

/* These return false and, for the trace, name what is in the way.  */
bool body_can_split(const struct body *body, const struct route_support *support, struct buf *why_not);
bool body_can_cut(const struct body *body, const struct prompt *prompt, const struct route_support *support,
                  struct buf *why_not);
