#include "protocol/whole_reasons.h"

#define SEND_IDS "send token ids to the engine's own generate route"

static const struct {
    const char *reason, *remedy;
} remedies[] = {
    {WHOLE_CUTTING_OFF, "unset TAILGATE_CUT"},
    {WHOLE_SPLITTING_OFF, "unset TAILGATE_SPLIT"},
    {WHOLE_MIXED_KINDS, "put only one kind of engine behind this route"},
    {WHOLE_OTHER_ROUTE, "use /v1/chat/completions, or " SEND_IDS},
    {WHOLE_DEFAULT_LIMIT, "set max_tokens"},
    {WHOLE_SEED_RUNNER, "start vLLM with VLLM_USE_V2_MODEL_RUNNER=1 and VLLM_SERVER_DEV_MODE=1, or use vLLM 0.35"},
    {WHOLE_SEED_RELEASE, "leave the seed out, or use vLLM 0.35 or SGLang 1.0.1"},
    {WHOLE_SEED_SPECULATION, "leave the seed out: under speculation, the tokens depend on the drafts as well"},
    {WHOLE_SEED_MIXED, "run one release on all engines, or leave the seed out"},
    {WHOLE_STOPS_RELEASE, "use stop_token_ids, vLLM 0.32 to 0.35 or SGLang 1.0.1"},
    {WHOLE_STOPS_NO_TEXT, "start vLLM with --enable-scale-out, or use stop_token_ids"},
    {WHOLE_STOPS_STREAMED, "ask for a whole reply, or use stop_token_ids"},
    {WHOLE_STOPS_ODD, "change that stop string, or use stop_token_ids"},
    {WHOLE_TEXT, "send the prompt as token ids"},
    {WHOLE_CHAT, "apply the chat template in the client, and send the prompt as token ids"},
    {WHOLE_CHAT_STREAMED, "ask for a whole reply"},
    {WHOLE_CHAT_RELEASE, "use vLLM 0.32 to 0.35 or SGLang 1.0.1"},
    {WHOLE_CHAT_NO_ROUTES, "start vLLM with --enable-scale-out"},
    {WHOLE_CHAT_OLD_PARSER, "use vLLM 0.35, or start it without its tool and reasoning parsers"},
    {WHOLE_CHAT_MODEL, SEND_IDS},
    {WHOLE_CHAT_STATE, "start vLLM without that parser or default, or " SEND_IDS},
    {WHOLE_CHAT_SPECIALS, "set skip_special_tokens to false in the request"},
    {WHOLE_CHAT_MIXED, "start all engines with the same parsers"},
    {WHOLE_CHAT_SGLANG_PARSER, "parse in the client, and send token ids to /generate"},
    {WHOLE_CHAT_PENALTY, "set repetition_penalty to 1 in the request, or start SGLang with --sampling-defaults openai"},
    {WHOLE_CHAT_TOOLS, "start vLLM with --enable-auto-tool-choice and a --tool-call-parser that adds no grammar"},
};

const char *whole_reason_remedy(struct str reason)
{
    for (size_t i = 0; i < COUNT_OF(remedies); i++)
        if (str_is(reason, remedies[i].reason))
            return remedies[i].remedy;
    return str_starts(reason, WHOLE_FIELD) ? "leave that field out, if the run can do without it" : NULL;
}
