/* Tells the kinds of engine apart, and defines the kind that stands for any other server. */
#include "engines/kind.h"

#include "engines/engine.h"
#include "engines/generation.h"

#define ADDRESS_OF(name) &kind_##name,
static const struct engine_kind *const kinds[] = {ENGINE_KINDS(ADDRESS_OF)};

const char *engine_kind_name(int index)
{
    return (size_t)index < COUNT_OF(kinds) ? kinds[index]->name : NULL;
}

const struct engine_kind *engine_kind_at(int index)
{
    return kinds[index];
}

static const struct engine_kind *kind_owned_by(struct str owner)
{
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        for (size_t j = 0; j < COUNT_OF(kinds[i]->owned_by); j++)
            if (kinds[i]->owned_by[j] && json_string_is(owner, kinds[i]->owned_by[j]))
                return kinds[i];
    return NULL;
}

static enum step_verdict read_models(const struct step_context *context)
{
    struct engine *engine = context->engine;
    if (context->status == 401) {
        error_set(context->error,
                  engine->key ? "it refuses the api_key that it was registered with"
                              : "it wants an API key: set TAILGATE_ENGINE_TOKEN, or register it with its api_key");
        return STEP_FAILED;
    }
    if (context->status != 200)
        return context->status == 404 ? STEP_NEXT : step_refused(context);
    struct str first = json_first(json_get(context->json, "data"));
    if (!engine->found.kind)
        engine->found.kind = kind_owned_by(json_get(first, "owned_by"));
    engine->found.context_tokens = json_count_or(json_get(first, "max_model_len"), 0);
    engine->models.len = 0;
    buf_add_str(&engine->models, context->json);
    return STEP_NEXT;
}

static bool if_not_discovered(const struct step_context *context)
{
    return !context->engine->worker;
}

/* After the first step there is one for each kind, in the order of the list. */
static const struct engine_kind *kind_looked_for(const struct step_context *context)
{
    return kinds[context->step - identify_steps - 1];
}

static bool if_still_unknown(const struct step_context *context)
{
    return !context->engine->found.kind && kind_looked_for(context)->sign_route;
}

static void add_sign_route(const struct step_context *context, struct buf *target)
{
    buf_add_text(target, kind_looked_for(context)->sign_route);
}

static enum step_verdict read_sign(const struct step_context *context)
{
    if (json_get(context->json, kind_looked_for(context)->sign_member).ptr)
        context->engine->found.kind = kind_looked_for(context);
    return STEP_NEXT;
}

#define LOOK_FOR_SIGN(name) \
    {.target = "", .when = if_still_unknown, .query = add_sign_route, .read = read_sign, .optional = true},

const struct admin_step identify_steps[] = {
    {.target = "/v1/models", .when = if_not_discovered, .read_any = read_models},
    ENGINE_KINDS(LOOK_FOR_SIGN){0},
};

/* Any answer short of a server error shows life, since the route may not exist. */
static enum step_verdict read_health(const struct step_context *context)
{
    return context->status < 500 ? STEP_NEXT : step_refused(context);
}

const struct generation_api generation_generic = {0};

const struct engine_kind kind_generic = {
    .name = "generic",
    .routes = (1U << LANE_COUNT) - 1,
    .generation = &generation_generic,
    .is_unknown = true,
    .poll = STEPS({.target = "/health", .read_any = read_health}),
};
