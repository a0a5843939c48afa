/*
 * No engine is told that part of a prompt was generated, so whatever looks only at the output starts again after a cut:
 * penalties, budgets, grammars. Only fields that are known to keep no such state allow cutting. Any other does so
 * only while it is switched off, which also covers the fields of later engine releases.
 */
#include "protocol/cut_rules.h"

#include "protocol/nvext.h"
#include "protocol/stop_strings.h"
#include "protocol/whole_reasons.h"

#include <math.h>
#include <stdlib.h>

#define MAX_CHOICES 131072
#define NAME_BYTES_SHOWN 64

/* These keep no state; only beam search reads length_penalty. Both tables are sorted by name. */
static const char *const stateless[] = {
    "add_generation_prompt",
    "add_special_tokens",
    "allowed_token_ids",
    "cache_prompt",
    "cache_salt",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "custom_labels",
    "detokenize",
    "documents",
    "extra_key",
    "ignore_eos",
    "include_reasoning",
    "length_penalty",
    "log_metrics",
    "logit_bias",
    "logprob_token_ids",
    "logprobs",
    "lora_path",
    "min_p",
    "output_kind",
    "parallel_tool_calls",
    "priority",
    "reasoning_effort",
    "repeat_penalty",
    "return_logprob",
    "return_prompt_token_ids",
    "return_text_in_logprobs",
    "return_token_ids",
    "return_tokens_as_token_ids",
    "return_weight_versions",
    "routing_key",
    "separate_reasoning",
    "skip_clone",
    "spaces_between_special_tokens",
    "stop_token_ids",
    "stream_interval",
    "stream_options",
    "stream_reasoning",
    "temperature",
    "token_ids_logprob",
    "tool_choice",
    "top_k",
    "top_logprobs",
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

/* Returns true for a field that is in the way: one that hides the ids, or holds the tool calls to a grammar. */
static bool note_chat_field(struct cut_rules *cut_rules, struct str name, struct str value, struct json_span span)
{
    bool chooses = str_is(name, "tool_choice") && json_given(value);
    if (chooses)
        cut_rules->declines_tools = json_string_is(value, "none");
    if (str_is(name, "repetition_penalty"))
        cut_rules->names_penalty = json_given(value);
    if (str_is(name, "return_prompt_token_ids"))
        cut_rules->wants_prompt_ids = json_is_true(value);
    bool must_be_true = str_is(name, "include_reasoning") || str_is(name, "parallel_tool_calls");
    if (chooses ? cut_rules->declines_tools || json_string_is(value, "auto")
                : !must_be_true || !json_given(value) || json_is_true(value))
        return false;
    cut_rules->against_cutting = span;
    return true;
}

void cut_rules_note(struct cut_rules *cut_rules, enum route route, struct str text, struct json_span span)
{
    struct str value = json_at(text, span), name = json_unquoted(json_key_at(text, span));
    if (route == ROUTE_CHAT && note_chat_field(cut_rules, name, value, span))
        return;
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
    buf_add_text(why_not, WHOLE_FIELD);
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
        return because(why_not, WHOLE_MIXED_KINDS);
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

static bool offers_tools(const struct body *body)
{
    return json_first(body_get(body, BODY_TOOLS)).ptr && !body->cut_rules.declines_tools;
}

uint32_t body_needs(const struct body *body, const struct prompt *prompt)
{
    if (body->route > ROUTE_CHAT)
        return 0;
    bool chat = body->route == ROUTE_CHAT, stops = stop_strings_of(body_get(body, BODY_STOP)).len;
    bool skips = !offers_tools(body) && !str_is(body_get(body, BODY_SKIP_SPECIAL), "false");
    const bool needed[RESUMPTIONS] = {
        [RESUME_CHAT] = chat,
        [RESUME_TOOLS] = chat && offers_tools(body),
        [RESUME_SKIPPED_SPECIALS] = chat && skips,
        [RESUME_DEFAULT_PENALTY] = chat && !body->cut_rules.names_penalty,
        [RESUME_TEXT] = !chat && !prompt->is_ids,
        [RESUME_SEED] = body_is_seeded(body),
        [RESUME_STOPS] = stops,
        [RESUME_STOPS_IN_IDS] = stops && body->route == ROUTE_VLLM_GENERATE,
    };
    uint32_t needs = 0;
    for (int what = 0; what < RESUMPTIONS; what++)
        needs |= (uint32_t)needed[what] << what;
    return needs;
}

/* The ids of a prompt do not stand for its images, nor for tools that a message brings. */
static bool is_only_text(struct str messages)
{
    for (struct str rest = json_elements(messages), message; json_next(&rest, NULL, &message);) {
        for (struct str members = json_members(message), key, value; json_next(&members, &key, &value);) {
            if (json_string_is(key, "tools") && json_given(value))
                return false;
            struct str parts = json_string_is(key, "content") ? json_elements(value) : STR_NONE;
            for (struct str part; json_next(&parts, NULL, &part);)
                if (!json_string_is(json_get(part, "type"), "text"))
                    return false;
        }
    }
    return true;
}

static bool chat_can_cut(const struct body *body, struct buf *why_not)
{
    if (body->streamed)
        return because(why_not, WHOLE_CHAT_STREAMED);
    const enum body_field ours[] = {BODY_CHAT_IDS, BODY_KV_TRANSFER};
    for (size_t i = 0; i < COUNT_OF(ours); i++)
        if (json_given(body_get(body, ours[i])))
            return because_of(why_not, body, body->at[ours[i]]);
    if (json_given(body_get(body, BODY_MAX_TOKENS_ALIAS)) && body->max_tokens == NO_TOKEN_LIMIT)
        return because_of(why_not, body, body->at[BODY_MAX_TOKENS_ALIAS]);
    for (struct str rest = json_elements(body_get(body, BODY_TOOLS)), tool; json_next(&rest, NULL, &tool);)
        if (offers_tools(body) && json_is_true(json_get(json_get(tool, "function"), "strict")))
            return because(why_not, WHOLE_FIELD "strict");
    return is_only_text(body_get(body, BODY_PROMPT)) || because(why_not, WHOLE_CHAT_MEDIA);
}

/* A stream has passed on the beginning of a stop string by the time that its end is found. */
static bool stops_can_cut(const struct body *body, struct buf *why_not)
{
    struct str stops = body_get(body, BODY_STOP);
    if (stop_strings_of(stops).len && body->streamed)
        return because(why_not, WHOLE_STOPS_STREAMED);
    return stop_strings_are_plain(stops) || because(why_not, WHOLE_STOPS_ODD);
}

bool body_can_cut(const struct body *body, const struct dialect *dialect, struct buf *why_not)
{
    if (body->route > ROUTE_CHAT)
        return because(why_not, WHOLE_OTHER_ROUTE);
    if (body->route == ROUTE_CHAT && !chat_can_cut(body, why_not))
        return false;
    if (body->cut_rules.against_cutting.end)
        return because_of(why_not, body, body->cut_rules.against_cutting);
    if (dialect->ids_in_nvext ? !nvext_is_plain(body) : json_members(body_get(body, BODY_NVEXT)).len > 0)
        return because_of(why_not, body, body->at[BODY_NVEXT]);
    if (dialect->ids_in_nvext && !nvext_asks_for_ids(body)) /* Its text alone cannot be joined. */
        return because(why_not, "nvext.extra_fields lacks completion_token_ids");
    if (dialect->hides_default_limit && body->max_tokens == NO_TOKEN_LIMIT)
        return because(why_not, WHOLE_DEFAULT_LIMIT);
    if (dialect->penalises_output && body->cut_rules.output_penalty.end)
        return because_of(why_not, body, body->cut_rules.output_penalty);
    if (!stops_can_cut(body, why_not))
        return false;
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
