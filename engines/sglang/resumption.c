/* Which kinds of request SGLang can continue after a cut. It cannot be asked to parse a chat's joined output. */
#include "engines/sglang/sglang.h"
#include "protocol/whole_reasons.h"

/* For other models it may have a template with stop strings, or an encoding that rewrites the output. */
static const char *const plainly_written[] = {"llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"};

void sglang_read_chat_flags(struct capabilities *capabilities, struct str info)
{
    struct rendering *rendering = &capabilities->rendering;
    struct str template = json_get(info, "chat_template"), name = json_unquoted(template);
    rendering->parses =
        json_given(json_get(info, "reasoning_parser")) || json_given(json_get(info, "tool_call_parser"));
    rendering->has_no_defaults = json_string_is(json_get(info, "sampling_defaults"), "openai");
    rendering->renders = !json_given(template) || str_skip_end(&name, ".jinja");
    if (json_is_true(json_get(info, "skip_tokenizer_init")))
        capabilities->shown_not_to |= CAN_RESUME_STOPS;
}

bool sglang_if_chats_may_resume(const struct step_context *context)
{
    const struct capabilities *capabilities = &context->engine->found;
    return capabilities->rendering.renders && !capabilities->rendering.parses &&
           capabilities_of(capabilities->kind, capabilities->release) & CAN_RESUME_CHATS;
}

enum step_verdict sglang_read_model_type(const struct step_context *context)
{
    for (size_t i = 0; i < COUNT_OF(plainly_written); i++)
        if (json_string_is(json_get(context->json, "model_type"), plainly_written[i]))
            context->engine->found.rendering.plain = CHAT_RESUMES;
    return STEP_NEXT;
}

const char *sglang_why_not_resumed(const struct capabilities *capabilities, enum resumption what)
{
    const struct rendering *rendering = &capabilities->rendering;
    switch (what) {
    case RESUME_SEED:
        return capabilities->can & CAN_RESUME_SEEDS ? NULL : WHOLE_SEED_RELEASE;
    case RESUME_STOPS:
        return capabilities->can & CAN_RESUME_STOPS ? NULL : WHOLE_STOPS_RELEASE;
    case RESUME_TEXT:
        return capabilities->can & CAN_RETURN_PROMPT_IDS ? NULL : WHOLE_TEXT;
    case RESUME_CHAT:
        return !(capabilities->can & CAN_RESUME_CHATS) ? WHOLE_CHAT_RELEASE
               : rendering->parses                     ? WHOLE_CHAT_SGLANG_PARSER
               : rendering->plain != CHAT_RESUMES      ? WHOLE_CHAT_MODEL
                                                       : NULL;
    case RESUME_TOOLS:
        return WHOLE_CHAT_SGLANG_PARSER;
    case RESUME_DEFAULT_PENALTY:
        return rendering->has_no_defaults ? NULL : WHOLE_CHAT_PENALTY;
    default:
        return NULL;
    }
}
