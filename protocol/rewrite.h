/* The few changes that turn a client's body into one engine call's. */
#pragma once

#include "base/json/splice.h"
#include "protocol/body.h"

/* A struct of zeros changes nothing. */
struct rewrite {
    /* These make it one choice of a request that was split. */
    bool single;
    struct str prompt; /* This prompt replaces the list of prompts, unless it is absent. */
    uint32_t seed_offset;

    /* These make it a piece of a generation. */
    struct str held_ids; /* These are added to the prompt. They are the inside of a JSON array. */
    uint32_t held_tokens;
    struct str prompt_ids;          /* Unless they are absent, these stand for a prompt of text, in the same form. */
    enum body_field chat_ids_field; /* A chat's ids go here. */
    bool without_stops;
    uint32_t max_tokens; /* 0 leaves the body's own limit. */
    bool want_ids;
    enum body_field experts_field; /* It is set to `experts_start`, unless it is BODY_NONE. */
    uint32_t experts_start;
    bool has_seed;
    uint32_t seed;
};

void rewrite_body(const struct body *body, const struct rewrite *rewrite, struct splice *splice);

/* Returns a buffer to append the field's new value to, until the next edit. */
struct buf *rewrite_field(const struct body *body, enum body_field field, struct splice *splice);
