/* Finds out whether SGLang's admin key lets tailgate in, with calls that change nothing. */
#include "engines/fleet.h"
#include "engines/sglang/sglang.h"

const struct hindrance sglang_no_admin_key = {
    "it has no admin key, and without one this release refuses weight updates, pauses, memory release and LoRA loads; "
    "generation, aborts and flushes need none",
    "start SGLang with --admin-api-key KEY, and set TAILGATE_ENGINE_TOKEN to the same KEY"};
const struct hindrance sglang_other_admin_key = {
    "its admin key is not TAILGATE_ENGINE_TOKEN, so it refuses weight updates, pauses, flushes and aborts",
    "make --admin-api-key, and --api-key if it has one, equal to TAILGATE_ENGINE_TOKEN"};

/* The engine's answer to a harmless admin call decides. Where it lacks the routes for that, its flags do. */
const struct hindrance *sglang_key_hindrance(const struct engine *engine)
{
    const struct capabilities *known = &engine->capabilities;
    bool untried = known->admin == ADMIN_UNTRIED;
    bool needs_key = release_is_known(known->kind, known->release) && !engine_can(engine, CAN_UPDATE_WITHOUT_KEY);
    if (untried ? known->admin_key == KEY_UNSET && needs_key : known->admin == ADMIN_LOCKED)
        return &sglang_no_admin_key;
    if (untried ? known->admin_key == KEY_SET && !engine->fleet->options.engine_token && !engine->key
                : known->admin == ADMIN_OTHER_KEY)
        return &sglang_other_admin_key;
    return NULL;
}

/* A description gathers new capabilities, and a sync corrects those that are in force. */
static struct capabilities *capabilities_for(const struct step_context *context)
{
    return context->task ? &context->engine->capabilities : &context->engine->found;
}

/* Keys are checked before anything else, so a complaint about the call itself shows that it got through. */
enum step_verdict sglang_read_access(const struct step_context *context)
{
    struct capabilities *capabilities = capabilities_for(context);
    int status = context->status;
    capabilities->admin = status == 403                    ? ADMIN_LOCKED
                          : status == 401                  ? ADMIN_OTHER_KEY
                          : status == 404 || status >= 429 ? ADMIN_UNTRIED
                                                           : ADMIN_OPEN;
    capabilities->shown_not_to |= status == 401 && !context->task ? CAN_ABORT : 0;
    return STEP_NEXT;
}

enum step_verdict sglang_read_admin_key(const struct step_context *context)
{
    struct str key = json_get(context->json, "admin_api_key");
    capabilities_for(context)->admin_key = !key.ptr ? KEY_UNTOLD : json_given(key) ? KEY_SET : KEY_UNSET;
    return STEP_NEXT;
}

static bool if_in_doubt(const struct step_context *context)
{
    return context->engine->capabilities.admin == ADMIN_UNTRIED &&
           context->engine->capabilities.admin_key != KEY_UNTOLD;
}

static bool if_call_is_to_tell(const struct step_context *context)
{
    return !context->read_only && if_in_doubt(context);
}

/* The route takes only a POST, but SGLang checks the key before the method, so a GET shows as much. */
static bool if_get_is_to_tell(const struct step_context *context)
{
    return context->read_only && context->engine->capabilities.admin == ADMIN_UNTRIED;
}

/* A server that lacks the guarded page is asked to end a group that does not exist. */
#define GUARDED_CALL .target = "/destroy_weights_update_group", .read_any = sglang_read_access

const struct admin_step sglang_check_steps[] = {
    {SGLANG_TRY_KEY},
    {.target = "/server_info", .when = if_in_doubt, .read = sglang_read_admin_key, .optional = true},
    {GUARDED_CALL, .body = "{\"group_name\":\"tailgate-probe\"}", .when = if_call_is_to_tell},
    {GUARDED_CALL, .when = if_get_is_to_tell},
    {0},
};
