/* Turns a step into a call, and has the functions that the steps of several kinds share. */
#include "engines/steps.h"

#include "engines/engine.h"

void step_fill(const struct step_context *context, struct admin_call *call)
{
    const struct admin_step *step = context->step;
    buf_add_str(&call->target, str_from(step->target));
    if (step->query)
        step->query(context, &call->target);
    buf_add_text(&call->body, step->body ? step->body : step->put ? "{}" : "");
    if (step->put) {
        call->body.len -= strlen("}");
        step->put(context, &call->body);
        buf_add_char(&call->body, '}');
    }
}

enum step_verdict step_refused(const struct step_context *context)
{
    error_set(context->error, "status %d: %.*s", context->status, STR_ARG(context->body));
    return STEP_FAILED;
}

enum step_verdict step_read_success(const struct step_context *context)
{
    return str_is(json_get(context->json, "success"), "false") ? step_refused(context) : STEP_NEXT;
}

enum step_verdict step_read_if_present(const struct step_context *context)
{
    return context->status == 404       ? STEP_NEXT
           : context->status / 100 == 2 ? step_read_success(context)
                                        : step_refused(context);
}

bool step_if_paused_by_us(const struct step_context *context)
{
    return context->engine->weights->paused_by_us;
}

bool step_if_to_pause(const struct step_context *context)
{
    /* A stray pause of ours may be just about to end, so only that of a failed update is relied on. */
    return step_if_paused_by_us(context) && !(context->task->was_in_doubt && context->engine->health == HEALTH_PAUSED);
}

/* If no probe shows whether an engine is paused, a pause that may be ours is ended without asking. */
bool step_if_perhaps_left_paused(const struct step_context *context)
{
    const struct engine *engine = context->engine;
    return !engine_can(engine, CAN_SHOW_PAUSE) && !engine->weights->in_doubt &&
           (engine->weights->paused_by_us || clock_now() < engine->weights->stray_pause_ns);
}

bool step_if_was_in_doubt(const struct step_context *context)
{
    return context->task->was_in_doubt;
}

bool step_if_in_a_group(const struct step_context *context)
{
    return context->engine->weights->group.name != NULL;
}
