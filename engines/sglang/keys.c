#include "engines/sglang/keys.h"

#include "engines/engine.h"

/* A description gathers facts, and a sync corrects those in force. */
static struct capabilities *facts_for(const struct step_context *context)
{
    return context->task ? &context->engine->capabilities : &context->engine->found;
}

/* Keys are checked before anything else, so a complaint about the call itself shows that it got through. */
enum step_verdict sglang_read_access(const struct step_context *context)
{
    struct capabilities *capabilities = facts_for(context);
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
    facts_for(context)->admin_key = !key.ptr ? KEY_UNTOLD : json_given(key) ? KEY_SET : KEY_UNSET;
    return STEP_NEXT;
}

static bool if_in_doubt(const struct step_context *context, struct admin_message *call)
{
    (void)call;
    return context->engine->capabilities.admin == ADMIN_UNTRIED &&
           context->engine->capabilities.admin_key != KEY_UNTOLD;
}

const struct admin_step sglang_check_steps[] = {
    {.target = SGLANG_GUARDED_PAGE, .read = sglang_read_access, .any_status = true},
    {.target = "/server_info", .ask = if_in_doubt, .read = sglang_read_admin_key, .optional = true},
    {.target = SGLANG_GUARDED_CALL,
     .body = "{\"group_name\":\"tailgate-probe\"}",
     .ask = if_in_doubt,
     .read = sglang_read_access,
     .any_status = true},
    {0},
};
