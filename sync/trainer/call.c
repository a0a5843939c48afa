#include "sync/trainer/call.h"

#include "base/log.h"
#include "engines/stamp.h"

#include <stdarg.h>
#include <stdio.h>

enum stage_result call_refuse(struct trainer_call *call, int status, const char *code, const char *format, ...)
{
    struct error error;
    va_list arguments;
    va_start(arguments, format);
    text_format(error.text, sizeof error.text, format, arguments);
    va_end(arguments);
    call->status = status;
    http_format_error(&call->answer, status, code, error.text);
    log_warn("a trainer's call is refused: %s", error.text); /* Some trainers do not look at the status. */
    return STAGE_STOP;
}

/* Rewrites the call for an engine that speaks another dialect. Its own target and body go before the trainer's. */
static bool translate(const struct trainer_call *call, const struct engine *engine, struct admin_call *to)
{
    struct buf target = buf_take(&to->target), body = buf_take(&to->body);
    struct str given_body = target.len || body.len ? buf_str(&body) : buf_str(&call->message.body);
    bool done =
        engine->capabilities.kind->translate(engine, target.len ? buf_str(&target) : http_target(&call->message),
                                             given_body, call->trainer->update.label, to);
    buf_free(&target);
    buf_free(&body);
    return done;
}

bool call_suits(const struct trainer_call *call, const struct engine *engine)
{
    struct admin_call trial = {0};
    bool suits = !engine->capabilities.kind->translate || translate(call, engine, &trial);
    buf_free(&trial.target);
    buf_free(&trial.body);
    return suits;
}

static enum stage_result start(struct trainer_call *call, struct fanout *fanout, struct fanout_request request)
{
    const struct trainer_state *trainer = call->trainer;
    FOR_EACH_CALL (sent, fanout)
        if (sent->engine->capabilities.kind->translate)
            translate(call, sent->engine, sent);
    request.authorization = trainer->options.passes_key ? http_header(&call->message, "authorization") : STR_NONE;
    request.timeout_ns = trainer->updater->options.phase_timeout_ns;
    fanout_start(fanout, &request);
    return STAGE_STARTED;
}

enum stage_result call_relay(struct trainer_call *call)
{
    const struct admin_request *request = &call->request;
    bool in_group = request->op == OP_LOAD && request->traits & TRAIT_COLLECTIVE && call->trainer->group.count;
    return start(call, &call->relay,
                 (struct fanout_request){.method = strcmp(call->message.method, "POST") == 0 ? "POST" : "GET",
                                         .target = http_target(&call->message),
                                         .body = buf_str(&call->message.body),
                                         .repeatable = request->op == OP_ASK_ONE,
                                         .collective = request->op == OP_JOIN || in_group});
}

enum stage_result call_aside(struct trainer_call *call)
{
    if (!fanout_count(&call->aside))
        return STAGE_NEXT;
    call->aside_began_ns = clock_now();
    return start(call, &call->aside, (struct fanout_request){.method = "GET", .repeatable = true});
}

/* A silent disk is no reason to fail the trainer's call. */
static void on_journaled(void *arg, bool saved)
{
    if (!saved)
        log_warn("a trainer's call goes on without the state folder's disk; a crash now would leave no engine fenced");
    timer_soon(&((struct trainer_call *)arg)->timer);
}

enum stage_result call_journal(struct trainer_call *call)
{
    updater_journal(call->trainer->updater, on_journaled, call);
    return STAGE_STARTED;
}

void call_add_closing(struct trainer_call *call, struct engine *engine)
{
    struct admin_call *closing = fanout_add(&call->aside, engine);
    buf_add_text(&closing->target, close_update_route(engine));
    buf_add_text(&closing->body, "{}");
}

void call_add_labelling(struct trainer_call *call, struct engine *engine, const char *label)
{
    label_give(fanout_add(&call->aside, engine), label);
}
