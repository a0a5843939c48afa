/*
 * No engine is told that part of a prompt was generated, so whatever looks only at the output starts again after a cut:
 * penalties, stop strings, grammars. Only fields that are known to keep no such state allow cutting. Any other does so
 * only while it is switched off, which also covers the fields of later engine releases.
 */
#include "protocol/cut_rules.h"

#include "protocol/nvext.h"

#include <math.h>
#include <stdlib.h>

#define MAX_CHOICES 131072
#define NAME_BYTES_SHOWN 64

/* These keep no state; only beam search reads length_penalty. Both tables are sorted by name. */
static const char *const stateless[] = {
    "add_special_tokens",
    "allowed_token_ids",
    "cache_prompt",
    "cache_salt",
    "custom_labels",
    "detokenize",
    "extra_key",
    "ignore_eos",
    "include_stop_str_in_output",
    "length_penalty",
    "log_metrics",
    "logit_bias",
    "logprob_token_ids",
    "logprobs",
    "lora_path",
    "min_p",
    "output_kind",
    "priority",
    "repeat_penalty",
    "return_logprob",
    "return_prompt_token_ids",
    "return_text_in_logprobs",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "return_weight_versions",
    "routing_key",
    "skip_clone",
    "spaces_between_special_tokens",
    "stop_token_ids",
    "stream_interval",
    "stream_options",
    "temperature",
    "token_ids_logprob",
    "top_k",
    "top_logprobs_num",
    "top_p",
    "user",
};

/* A penalty on the output alone keeps state only in some dialects. What ties sequences also rules out splitting. */
enum effect { KEEPS_STATE, PENALISES_OUTPUT, TIES_SEQUENCES };

static const struct field {
    const char *name;
    double off_at;
    enum effect effect;
} fields[] = {
    {"beam_width", 1, TIES_SEQUENCES},       {"best_of", 1, TIES_SEQUENCES},
    {"frequency_penalty", 0, KEEPS_STATE},   {"logprob_start_len", -1, KEEPS_STATE},
    {"presence_penalty", 0, KEEPS_STATE},    {"repetition_penalty", 1, PENALISES_OUTPUT},
    {"session_params", NAN, TIES_SEQUENCES}, {"use_beam_search", NAN, TIES_SEQUENCES},
};

/* An entry of either table begins with its name. */
static int compare_name(const void *key, const void *entry)
{
    const struct str *name = key;
    const char *other = *(const char *const *)entry;
    int order = strncmp(name->ptr, other, name->len);
    return order ? order : -(other[name->len] != '\0');
}

static bool is_switched_off(struct str value)
{
    if (value.len && json_type_of(value) >= JSON_STRING)
        return !str_trim(str_slice(value, 1, value.len - 1)).len && (value.ptr[0] != '"' || value.len == 2);
    return !json_given(value) || str_is(value, "false");
}

/* The plugin's forced tokens are tied to positions of the whole sequence, so a resumed call goes on with them. */
static bool only_forces_tokens(struct str name, struct str value)
{
    if (!(str_is(name, "vllm_xargs") || str_is(name, "extra_args")) || !json_given(json_get(value, "tailgate_start")))
        return false;
    for (struct str rest = json_members(value), key, member; json_next(&rest, &key, &member);)
        if (!json_string_is(key, "tailgate_start") && !json_string_is(key, "tailgate_tokens"))
            return false;
    return true;
}

void cut_rules_note(struct cut_rules *cut_rules, enum route route, struct str text, struct json_span span)
{
    struct str value = json_at(text, span), name = json_unquoted(json_key_at(text, span));
    if (!name.ptr || is_switched_off(value) || only_forces_tokens(name, value))
        return;

    /* SGLang takes a list, with an entry for each prompt, for most members of the root. */
    if (route == ROUTE_SGLANG_GENERATE && json_type_of(value) == JSON_ARRAY && !str_starts(name, "stop"))
        cut_rules->against_splitting = span;
    if (bsearch(&name, stateless, COUNT_OF(stateless), sizeof *stateless, compare_name))
        return;
    const struct field *field = bsearch(&name, fields, COUNT_OF(fields), sizeof *fields, compare_name);
    if (field && json_number_or(value, NAN) == field->off_at)
        return;
    if (field && field->effect == PENALISES_OUTPUT)
        cut_rules->output_penalty = span;
    else
        cut_rules->against_cutting = span;
    if (field && field->effect == TIES_SEQUENCES)
        cut_rules->against_splitting = span;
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
    buf_add_printable(why_not, str_shorten(str_slice(key, 1, key.len - 1), NAME_BYTES_SHOWN - 1));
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

bool body_can_split(const struct body *body, const struct dialect *dialect, struct buf *why_not)
{
    int64_t seed;
    if (!dialect)
        return because(why_not, "the engines are unknown, or of different kinds");
    if (body->cut_rules.against_splitting.end)
        return because_of(why_not, body, body->cut_rules.against_splitting);
    if (body->n > 1 && body_is_seeded(body) &&
        !(dialect->seeds_by_index && json_to_i64(body_get(body, BODY_SEED), &seed)))
        return because_of(why_not, body, body->at[BODY_SEED]);
    if (!nvext_is_plain(body) || nvext_asks_for_ids(body)) /* These ids describe the whole reply. */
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

bool body_can_cut(const struct body *body, const struct prompt *prompt, const struct dialect *dialect,
                  struct buf *why_not)
{
    if (body->route == ROUTE_CHAT)
        return because(why_not, "chat");
    if (body->route > ROUTE_CHAT)
        return because(why_not, "its route is passed whole");
    if (!prompt->is_ids)
        return because(why_not, "the prompt is not token ids");
    if (body->cut_rules.against_cutting.end)
        return because_of(why_not, body, body->cut_rules.against_cutting);
    if (dialect->ids_in_nvext ? !nvext_is_plain(body) : json_members(body_get(body, BODY_NVEXT)).len > 0)
        return because_of(why_not, body, body->at[BODY_NVEXT]);
    if (dialect->ids_in_nvext && !nvext_asks_for_ids(body)) /* Its text alone cannot be joined. */
        return because(why_not, "nvext.extra_fields lacks completion_token_ids");
    if (dialect->hides_default_limit && body->max_tokens == NO_TOKEN_LIMIT)
        return because(why_not, UNKNOWN_DEFAULT_LIMIT);
    if (dialect->penalises_output && body->cut_rules.output_penalty.end)
        return because_of(why_not, body, body->cut_rules.output_penalty);
    if (body_is_seeded(body))
        return because_of(why_not, body, body->at[BODY_SEED]);
    if (json_given(body_get(body, BODY_OTHER_INPUT)))
        return because_of(why_not, body, body->at[BODY_OTHER_INPUT]);
    if (json_type_of(body_get(body, BODY_PARAMS)) != JSON_OBJECT)
        return because(why_not, "no sampling_params");

    /* A limit that the engine would refuse has to reach it as it is. */
    struct str most = body_get(body, BODY_MAX_TOKENS), least = body_get(body, BODY_MIN_TOKENS);
    if (json_given(most) && body->max_tokens == NO_TOKEN_LIMIT && !dialect->negative_limit_is_none)
        return because_of(why_not, body, body->at[BODY_MAX_TOKENS]);
    if (json_given(least) && json_count_or(least, UINT32_MAX) >= MIN(body->max_tokens, INT32_MAX) + 1)
        return because_of(why_not, body, body->at[BODY_MIN_TOKENS]);
    return true;
}
