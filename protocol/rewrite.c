#include "protocol/rewrite.h"

struct buf *rewrite_field(const struct body *body, enum body_field field, struct splice *splice)
{
    struct json_span object = body->at[field >= BODY_N ? BODY_PARAMS : BODY_ROOT];
    return splice_set(splice, object, body_key(body->route, field), body->at[field]);
}

static void put_ids_for_text(const struct body *body, const struct rewrite *rewrite, struct splice *splice)
{
    enum body_field field = body->route == ROUTE_CHAT ? rewrite->chat_ids_field : BODY_PROMPT;
    if (body_prompt_field(body) == BODY_TEXT)
        buf_add_text(rewrite_field(body, BODY_TEXT, splice), "null");
    struct buf *out = rewrite_field(body, field, splice);
    buf_add_text(out, field == BODY_KV_TRANSFER ? "{\"prompt_token_ids\":[" : "[");
    buf_add_str(out, rewrite->prompt_ids);
    buf_add_char(out, ',');
    buf_add_str(out, rewrite->held_ids);
    buf_add_text(out, field == BODY_KV_TRANSFER ? "]}" : "]");
}

static void rewrite_prompt(const struct body *body, const struct rewrite *rewrite, struct splice *splice)
{
    struct json_span span = body->at[body_prompt_field(body)];
    struct str prompt = rewrite->prompt;
    if (!prompt.ptr && !rewrite->held_tokens)
        return;
    struct buf *out = prompt.ptr ? splice_replace(splice, span) : splice_insert(splice, span.end - 1);
    if (prompt.ptr) /* Its closing bracket or quote comes after the held ids. */
        buf_add_str(out, str_slice(prompt, 0, prompt.len - 1));
    if (rewrite->held_tokens) {
        buf_add_char(out, ',');
        buf_add_str(out, rewrite->held_ids);
    }
    if (prompt.ptr)
        buf_add_char(out, prompt.ptr[prompt.len - 1]);
}

static void rewrite_lengths(const struct body *body, const struct rewrite *rewrite, struct splice *splice)
{
    if (rewrite->max_tokens)
        buf_add_u64(rewrite_field(body, BODY_MAX_TOKENS, splice), rewrite->max_tokens);
    uint32_t least = json_count_or(body_get(body, BODY_MIN_TOKENS), 0);
    uint32_t left = least - MIN(least, rewrite->held_tokens);
    left = rewrite->max_tokens ? MIN(left, rewrite->max_tokens) : left;
    if (left != least)
        buf_add_u64(rewrite_field(body, BODY_MIN_TOKENS, splice), left);
}

void rewrite_body(const struct body *body, const struct rewrite *rewrite, struct splice *splice)
{
    (rewrite->prompt_ids.ptr ? put_ids_for_text : rewrite_prompt)(body, rewrite, splice);
    rewrite_lengths(body, rewrite, splice);
    if (rewrite->single && body->n > 1)
        buf_add_char(rewrite_field(body, BODY_N, splice), '1');
    int64_t seed;
    if (rewrite->has_seed)
        buf_add_u64(rewrite_field(body, BODY_SEED, splice), rewrite->seed);
    else if (rewrite->seed_offset && body_is_seeded(body) && json_to_i64(body_get(body, BODY_SEED), &seed))
        buf_add_i64(rewrite_field(body, BODY_SEED, splice), (int64_t)((uint64_t)seed + rewrite->seed_offset));
    if (rewrite->without_stops)
        buf_add_text(rewrite_field(body, BODY_STOP, splice), "[]");
    if (rewrite->want_ids)
        buf_add_text(rewrite_field(body, BODY_RETURN_IDS, splice), "true");
    if (rewrite->experts_field && body_key(body->route, rewrite->experts_field))
        buf_add_u64(rewrite_field(body, rewrite->experts_field, splice), rewrite->experts_start);
}
