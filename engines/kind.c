/* The list of kinds, how they are told apart, and the kind that stands for any other server. */
#include "engines/kind.h"

#include "engines/engine.h"

#include <stdlib.h>

static const struct engine_kind *const kinds[] = {&kind_vllm, &kind_sglang, &kind_llama, &kind_generic};

const char *engine_kind_name(int index)
{
    return (size_t)index < COUNT_OF(kinds) ? kinds[index]->name : NULL;
}

const struct engine_kind *engine_kind_at(int index)
{
    return kinds[index];
}

static enum step_verdict read_models(const struct step_context *context)
{
    struct capabilities *capabilities = &context->engine->found;
    if (context->status == 401) {
        error_set(context->error, "it wants an API key: set TAILGATE_ENGINE_TOKEN");
        return STEP_FAILED;
    }
    if (context->status != 200)
        return context->status == 404 ? STEP_NEXT : step_refused(context);
    struct str first = json_first(json_get(context->json, "data"));
    struct str owner = json_get(first, "owned_by");
    capabilities->takes_global_ranks = json_string_is(owner, "vllm-frontend-rs"); /* vLLM's front end in Rust */
    if (!capabilities->kind && capabilities->takes_global_ranks)
        capabilities->kind = &kind_vllm;
    for (size_t i = 0; !capabilities->kind && i < COUNT_OF(kinds); i++)
        if (kinds[i]->owned_by && json_string_is(owner, kinds[i]->owned_by))
            capabilities->kind = kinds[i];
    capabilities->context_tokens = json_count_or(json_get(first, "max_model_len"), 0);
    engine_set_models(context->engine, context->json);
    return STEP_NEXT;
}

static bool if_not_discovered(const struct step_context *context, struct admin_message *call)
{
    (void)call;
    return !context->engine->worker;
}

static bool if_unknown(const struct step_context *context, struct admin_message *call)
{
    (void)call;
    return !context->engine->found.kind;
}

static enum step_verdict recognise(const struct step_context *context, const char *key, const struct engine_kind *kind)
{
    if (json_get(context->json, key).ptr)
        context->engine->found.kind = kind;
    return STEP_NEXT;
}

static enum step_verdict read_sglang_sign(const struct step_context *context)
{
    return recognise(context, "model_path", &kind_sglang);
}

static enum step_verdict read_llama_sign(const struct step_context *context)
{
    return recognise(context, "default_generation_settings", &kind_llama);
}

static enum step_verdict read_vllm_sign(const struct step_context *context)
{
    return recognise(context, "version", &kind_vllm);
}

const struct admin_step identify_steps[] = {
    {.target = "/v1/models", .ask = if_not_discovered, .read = read_models, .any_status = true},
    {.target = "/model_info", .ask = if_unknown, .read = read_sglang_sign, .optional = true},
    {.target = "/props", .ask = if_unknown, .read = read_llama_sign, .optional = true},
    {.target = "/version", .ask = if_unknown, .read = read_vllm_sign, .optional = true},
    {0},
};

/* Any answer short of a server error shows life, since the route may not exist. */
static enum step_verdict read_health(const struct step_context *context)
{
    return context->status < 500 ? STEP_NEXT : step_refused(context);
}

const struct engine_kind kind_generic = {
    .name = "generic",
    .routes = (1U << LANE_COUNT) - 1,
    .poll = (const struct admin_step[]){{.target = "/health", .read = read_health, .any_status = true}, {0}},
};
