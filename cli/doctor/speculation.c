/* Suggests speculation to an engine that has none, and warns of the flags that make it lossy or slow. */
#include "cli/doctor/checks.h"
#include "engines/speculation_advice.h"

#define SGLANG_LOWERED_SLOTS 48
#define DEEPEST_USEFUL_DRAFT 8

static void suggest(struct findings *findings, const struct capabilities *found)
{
    struct buf fix = {0};
    buf_add_text(&fix, "see what the report expects of it, and try ");
    const char *caveat = found->kind->suggest_speculation(found->can, USUAL_DRAFT_DEPTH, found->slots, &fix);
    findings_add(findings, FINDING_NOTE, buf_text(&fix),
                 "it does not speculate, and speculation often speeds up long outputs%s%s", caveat ? ". " : "",
                 caveat ? caveat : "");
    buf_free(&fix);
}

/* Returns false if the engine does not speculate. */
static bool review_either_way(struct findings *findings, const struct capabilities *found)
{
    if (found->speculates)
        findings_add(findings, FINDING_NOTE, NULL,
                     "it speculates, so a seed fixes the distribution of a sample, but may not fix its tokens");
    else if (!found->config_withheld)
        suggest(findings, found);
    return found->speculates;
}

void doctor_check_vllm_speculation(struct findings *findings, const struct engine *engine, struct str info)
{
    if (!review_either_way(findings, &engine->capabilities))
        return;
    struct str config = json_get(json_get(info, "vllm_config"), "speculative_config");
    struct str method = json_get(config, "method"), sampling = json_get(config, "rejection_sample_method");
    bool drafts_from_text = json_string_is(method, "suffix") || json_string_is(method, "ngram");
    bool trims_drafts = json_is_true(json_get(config, "enable_adaptive_verification")) ||
                        json_given(json_get(config, "num_speculative_tokens_per_batch_size"));
    uint32_t depth = json_count_or(json_get(config, "num_speculative_tokens"), 0);
    if (json_string_is(sampling, "fly") || json_string_is(sampling, "synthetic"))
        findings_add(findings, FINDING_WARN,
                     "in --speculative-config, set rejection_sample_method to standard or block",
                     "its rejection_sample_method %.*s changes the distribution of the samples", STR_ARG(sampling));
    if (engine_can(engine, CAN_DRAFT_ON_DEVICE)) {
        if (drafts_from_text && !trims_drafts && depth > DEEPEST_USEFUL_DRAFT)
            findings_add(findings, FINDING_NOTE,
                         "lower num_speculative_tokens, or set num_speculative_tokens_per_batch_size",
                         "each step checks %u draft tokens for each request, even if nothing matched", depth);
        return;
    }
    findings_add(findings, FINDING_NOTE, "send neither, or use vLLM 0.35 or later",
                 "while it speculates, its release refuses requests with min_p or logit_bias");
    if (str_is(json_get(json_get(json_get(info, "vllm_config"), "scheduler_config"), "async_scheduling"), "false"))
        findings_add(findings, FINDING_WARN, "time a wave without speculation, or use vLLM 0.35 or later",
                     "it speculates without async scheduling, which can cost more than the drafts gain");
}

void doctor_check_sglang_speculation(struct findings *findings, const struct engine *engine, struct str info)
{
    static const char *const thresholds[] = {"speculative_accept_threshold_single", "speculative_accept_threshold_acc"};
    if (!review_either_way(findings, &engine->capabilities))
        return;
    for (size_t i = 0; i < COUNT_OF(thresholds); i++)
        if (json_number_or(json_get(info, thresholds[i]), 1) < 1)
            findings_add(findings, FINDING_WARN, "leave that flag out",
                         "its %s is below 1, which changes the distribution of the samples", thresholds[i]);
    if (json_count_or(json_get(info, "max_running_requests"), 0) == SGLANG_LOWERED_SLOTS)
        findings_add(findings, FINDING_WARN, "add --max-running-requests N, with the number that it ran before",
                     "it runs only %d requests at once, which speculation sets unless it is told otherwise",
                     SGLANG_LOWERED_SLOTS);
}
