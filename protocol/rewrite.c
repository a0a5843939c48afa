#include "protocol/rewrite.h"

#include "protocol/nvext.h"

#define MAX_CHOICES 131072
#define NAME_BYTES_SHOWN 64

struct buf *rewrite_field(const struct body *body, enum body_field field, struct splice *splice)
{
    struct json_span object = body->at[field >= BODY_N ? BODY_PARAMS : BODY_ROOT];
    return splice_set(splice, object, body_key(body->route, field), body->at[field]);
}

static void rewrite_prompt(const struct body *body, const struct rewrite *rewrite, struct splice *splice)
{
    struct json_span span = body->at[body_prompt_field(body)];
    struct str prompt = rewrite->prompt;
    if (!prompt.ptr && !rewrite->held_tokens)
        return;
    struct buf *out = prompt.ptr ? splice_replace(splice, span) : splice_insert(splice, span.end - 1);
    if (prompt.ptr) /* all but its closing bracket or quote */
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

/* /completion reads the rest of an OpenAI body as it is. */
static void rewrite_for_llama(const struct body *body, struct splice *splice)
{
    const struct json_span root = body->at[BODY_ROOT], absent = {0};
    if (body->streamed)
        buf_add_text(rewrite_field(body, BODY_STREAM, splice), "false");
    buf_add_text(splice_set(splice, root, "return_tokens", absent), "true");
    buf_add_u64(splice_set(splice, root, "n_probs", absent), json_count_or(body_get(body, BODY_LOGPROBS), 0));
    buf_add_text(splice_set(splice, root, "response_fields", absent),
                 "[\"tokens\",\"content\",\"stop_type\",\"model\",\"completion_probabilities\",\"tokens_evaluated\","
                 "\"timings\"]");
}

void rewrite_body(const struct body *body, const struct rewrite *rewrite, struct splice *splice)
{
    rewrite_prompt(body, rewrite, splice);
    rewrite_lengths(body, rewrite, splice);
    if (rewrite->single && body->n > 1)
        buf_add_char(rewrite_field(body, BODY_N, splice), '1');
    int64_t seed;
    if (rewrite->has_seed)
        buf_add_u64(rewrite_field(body, BODY_SEED, splice), rewrite->seed);
    else if (rewrite->seed_offset && body_is_seeded(body) && json_to_i64(body_get(body, BODY_SEED), &seed))
        buf_add_i64(rewrite_field(body, BODY_SEED, splice), (int64_t)((uint64_t)seed + rewrite->seed_offset));
    if (rewrite->want_ids)
        buf_add_text(rewrite_field(body, BODY_RETURN_IDS, splice), "true");
    if (rewrite->experts_field && body_key(body->route, rewrite->experts_field))
        buf_add_u64(rewrite_field(body, rewrite->experts_field, splice), rewrite->experts_start);
    if (rewrite->llama_native)
        rewrite_for_llama(body, splice);
    if (rewrite->rid) {
        struct buf *out = rewrite_field(body, BODY_RID, splice);
        buf_add_char(out, '"');
        buf_add_text(out, rewrite->rid);
        buf_add_char(out, '"');
    }
    if (rewrite->name_worker)
        nvext_ask_for_worker(body, splice);
    if (rewrite->has_rank)
        buf_add_u64(rewrite_field(body, BODY_RANK, splice), rewrite->rank);
}

bool body_is_seeded(const struct body *body)
{
    struct str seed = body_get(body, BODY_SEED);
    return json_given(seed) && (body->route == ROUTE_SGLANG_GENERATE || !str_is(seed, "-1"));
}

uint32_t body_token_limit(const struct body *body, const struct capabilities *capabilities)
{
    if (body->max_tokens != NO_TOKEN_LIMIT)
        return body->max_tokens;
    bool omitted = !body->at[BODY_MAX_TOKENS].end || body->route == ROUTE_COMPLETIONS; /* elsewhere null lifts it */
    if (omitted && capabilities->kind->default_max_tokens[body->route])
        return capabilities->kind->default_max_tokens[body->route];
    return capabilities->default_max_tokens ? capabilities->default_max_tokens : NO_TOKEN_LIMIT;
}

static bool because(struct buf *why_not, const char *reason)
{
    buf_add_text(why_not, reason);
    return false;
}

static bool because_of(struct buf *why_not, const struct body *body, struct json_span member)
{
    struct str key = json_key_at(body->text, member);
    buf_add_text(why_not, "field ");
    buf_add_printable(why_not, str_slice(key, 1, MIN(key.len - 1, NAME_BYTES_SHOWN)));
    return false;
}

static bool prompts_are_alike(const struct body *body)
{
    struct str rest = json_elements(body_get(body, body_prompt_field(body))), prompt;
    for (enum json_type type = json_type_of(rest); json_next(&rest, NULL, &prompt);)
        if (json_type_of(prompt) != type || (type == JSON_ARRAY && json_type_of(json_elements(prompt)) != JSON_NUMBER))
            return false;
    return true;
}

bool body_can_split(const struct body *body, const struct route_support *support, struct buf *why_not)
{
    const struct engine_kind *kind = support->kind;
    int64_t seed;
    if (!kind)
        return because(why_not, "the engines are unknown, or of different kinds");
    if (body->cut_rules.to_splitting.end)
        return because_of(why_not, body, body->cut_rules.to_splitting);
    if (body->n > 1 && body_is_seeded(body) && !(kind->seeds_by_index && json_to_i64(body_get(body, BODY_SEED), &seed)))
        return because_of(why_not, body, body->at[BODY_SEED]);
    if (!nvext_is_plain(body) || nvext_asks_for_ids(body)) /* it describes the whole reply */
        return because_of(why_not, body, body->at[BODY_NVEXT]);
    const enum body_field tying[] = {BODY_RID, BODY_OTHER_INPUT};
    for (size_t i = 0; i < COUNT_OF(tying); i++)
        if (json_given(body_get(body, tying[i])))
            return because_of(why_not, body, body->at[tying[i]]);
    if (json_type_of(body_get(body, BODY_PARAMS)) == JSON_ARRAY)
        return because_of(why_not, body, body->at[BODY_PARAMS]);
    if (body->batched && !prompts_are_alike(body))
        return because(why_not, "prompts of different types");
    return body->prompts * body->n <= MAX_CHOICES || because(why_not, "too many choices");
}

bool body_can_cut(const struct body *body, const struct prompt *prompt, const struct route_support *support,
                  struct buf *why_not)
{
    const struct engine_kind *kind = support->kind;
    if (support->uncuttable)
        return because(why_not, support->uncuttable);
    if (support->default_limit_unknown && body->route == ROUTE_VLLM_GENERATE && body->max_tokens == NO_TOKEN_LIMIT)
        return because(why_not, "no max_tokens, and the engine's default is unknown");
    if (body->route == ROUTE_CHAT)
        return because(why_not, "chat");
    if (!prompt->is_ids)
        return because(why_not, "the prompt is not token ids");
    if (body->cut_rules.to_cutting.end)
        return because_of(why_not, body, body->cut_rules.to_cutting);
    if (kind->behind_dynamo ? !nvext_is_plain(body) : json_members(body_get(body, BODY_NVEXT)).len > 0)
        return because_of(why_not, body, body->at[BODY_NVEXT]);
    if (kind->behind_dynamo && !nvext_asks_for_ids(body)) /* its text alone cannot be joined */
        return because(why_not, "nvext.extra_fields lacks completion_token_ids");
    if (kind->behind_dynamo && body->max_tokens == NO_TOKEN_LIMIT)
        return because(why_not, "no max_tokens, and the engine's default is unknown");
    if (kind->penalises_output && body->cut_rules.to_cutting_on_sglang.end)
        return because_of(why_not, body, body->cut_rules.to_cutting_on_sglang);
    if (body_is_seeded(body))
        return because_of(why_not, body, body->at[BODY_SEED]);
    if (json_given(body_get(body, BODY_OTHER_INPUT)))
        return because_of(why_not, body, body->at[BODY_OTHER_INPUT]);
    if (json_type_of(body_get(body, BODY_PARAMS)) != JSON_OBJECT)
        return because(why_not, "no sampling_params");

    /* A limit that the engine would refuse has to reach it as it is. */
    struct str most = body_get(body, BODY_MAX_TOKENS), least = body_get(body, BODY_MIN_TOKENS);
    if (json_given(most) && body->max_tokens == NO_TOKEN_LIMIT && !kind->ids_only_natively)
        return because_of(why_not, body, body->at[BODY_MAX_TOKENS]);
    if (json_given(least) && json_count_or(least, UINT32_MAX) >= MIN(body->max_tokens, INT32_MAX) + 1)
        return because_of(why_not, body, body->at[BODY_MIN_TOKENS]);
    return true;
}
