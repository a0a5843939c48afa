/*
 * No engine is told that part of a prompt was generated, so whatever looks only at the output starts again after a cut:
 * penalties, stop strings, grammars. Only fields that are known to keep no such state allow cutting. Any other does so
 * only while it is switched off, which also covers the fields of later engine releases.
 */
#include "protocol/cut_rules.h"

#include <math.h>
#include <stdlib.h>

enum rule {
    STATELESS,
    STATELESS_BUT_ON_SGLANG, /* there it looks at the output alone, unless it is 1 */
    OFF_AT_ZERO,
    OFF_AT_MINUS_ONE,
    ONE_SEQUENCE_AT_ONE, /* any other value also ties the sequences together */
    TIES_SEQUENCES,
};

/* Sorted by name. */
static const struct field {
    const char *name;
    enum rule rule;
} fields[] = {
    {"add_special_tokens", STATELESS},
    {"allowed_token_ids", STATELESS},
    {"beam_width", ONE_SEQUENCE_AT_ONE},
    {"best_of", ONE_SEQUENCE_AT_ONE},
    {"cache_prompt", STATELESS},
    {"cache_salt", STATELESS},
    {"custom_labels", STATELESS},
    {"detokenize", STATELESS},
    {"extra_key", STATELESS},
    {"frequency_penalty", OFF_AT_ZERO},
    {"ignore_eos", STATELESS},
    {"include_stop_str_in_output", STATELESS},
    {"length_penalty", STATELESS}, /* only beam search reads it */
    {"log_metrics", STATELESS},
    {"logit_bias", STATELESS},
    {"logprob_start_len", OFF_AT_MINUS_ONE},
    {"logprob_token_ids", STATELESS},
    {"logprobs", STATELESS},
    {"lora_path", STATELESS},
    {"min_p", STATELESS},
    {"output_kind", STATELESS},
    {"presence_penalty", OFF_AT_ZERO},
    {"priority", STATELESS},
    {"repeat_penalty", STATELESS},
    {"repetition_penalty", STATELESS_BUT_ON_SGLANG},
    {"return_logprob", STATELESS},
    {"return_prompt_token_ids", STATELESS},
    {"return_text_in_logprobs", STATELESS},
    {"return_token_ids", STATELESS},
    {"return_tokens_as_token_ids", STATELESS},
    {"return_weight_versions", STATELESS},
    {"routing_key", STATELESS},
    {"session_params", TIES_SEQUENCES},
    {"skip_clone", STATELESS},
    {"spaces_between_special_tokens", STATELESS},
    {"stop_token_ids", STATELESS},
    {"stream_interval", STATELESS},
    {"stream_options", STATELESS},
    {"temperature", STATELESS},
    {"token_ids_logprob", STATELESS},
    {"top_k", STATELESS},
    {"top_logprobs_num", STATELESS},
    {"top_p", STATELESS},
    {"use_beam_search", TIES_SEQUENCES},
    {"user", STATELESS},
};

static int compare_name(const void *key, const void *entry)
{
    const struct str *name = key;
    const char *other = ((const struct field *)entry)->name;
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
    struct str value = json_at(text, span), key = json_key_at(text, span), name = str_slice(key, 1, key.len - 1);
    if (is_switched_off(value) || only_forces_tokens(name, value))
        return;
    const struct field *field = bsearch(&name, fields, COUNT_OF(fields), sizeof *fields, compare_name);

    /* SGLang takes a list, with an entry for each prompt, for most members of the root. */
    if (route == ROUTE_SGLANG_GENERATE && json_type_of(value) == JSON_ARRAY && !str_starts(name, "stop"))
        cut_rules->to_splitting = span;
    if (field && field->rule == STATELESS)
        return;
    static const double off_at[] = {[STATELESS_BUT_ON_SGLANG] = 1,
                                    [OFF_AT_ZERO] = 0,
                                    [OFF_AT_MINUS_ONE] = -1,
                                    [ONE_SEQUENCE_AT_ONE] = 1,
                                    [TIES_SEQUENCES] = NAN};
    if (field && json_number_or(value, NAN) == off_at[field->rule])
        return;
    if (field && field->rule == STATELESS_BUT_ON_SGLANG)
        cut_rules->to_cutting_on_sglang = span;
    else
        cut_rules->to_cutting = span;
    if (field && field->rule >= ONE_SEQUENCE_AT_ONE)
        cut_rules->to_splitting = span;
}
