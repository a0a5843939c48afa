/* The ways in which kinds of engine read one generation request differently, as far as cutting and splitting care. */
#pragma once

#include "protocol/body.h"

struct dialect {
    uint32_t default_max_tokens[LANE_COUNT]; /* A body that omits its limit gets this; 0 if it is not fixed. */
    enum body_field experts_start_field;     /* It names the first position whose routed experts are returned. */
    enum body_field chat_ids_field;          /* It gives a chat's prompt as token ids. */
    const char *keep_stop_key;     /* This field keeps a stop string or token in the text. If NULL, either does. */
    bool matches_stops_in_tokens;  /* It looks for stop strings in its last tokens, and not in its text. */
    bool seeds_by_index;           /* Choice i of a seeded request uses the seed plus i. */
    bool penalises_output;         /* Its repetition penalty does not look at the prompt. */
    bool negative_limit_is_none;   /* Others refuse a negative limit. */
    bool hides_default_limit;      /* There is no way to learn its limit for a body that sets none. */
    bool ids_in_nvext;             /* It returns token ids only if the member `nvext` asks for them. */
    bool hides_partial_characters; /* It leaves an unfinished character out, where others write U+FFFD. */
    bool nulls_absent_fields;      /* A reply has null for a field that was not asked for. */
};

/*
 * The most that each sequence may generate; NO_TOKEN_LIMIT for the rest of the context. `configured` is the default
 * that the engine was started with, or 0.
 */
static inline uint32_t dialect_token_limit(const struct dialect *dialect, const struct body *body, uint32_t configured)
{
    if (body->max_tokens != NO_TOKEN_LIMIT)
        return body->max_tokens;
    bool omitted = !body->at[BODY_MAX_TOKENS].end || body->route == ROUTE_COMPLETIONS; /* Elsewhere null lifts it. */
    if (omitted && dialect->default_max_tokens[body->route])
        return dialect->default_max_tokens[body->route];
    return configured ? configured : NO_TOKEN_LIMIT;
}

/* A body may have the other engine's field, or both. */
static inline bool dialect_keeps_stop(const struct dialect *dialect, const struct body *body)
{
    if (body->at[BODY_KEEP_STOP].end && dialect->keep_stop_key)
        return json_is_true(json_get(body_get(body, BODY_PARAMS), dialect->keep_stop_key));
    return json_is_true(body_get(body, BODY_KEEP_STOP));
}
