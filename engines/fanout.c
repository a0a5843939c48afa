#include "engines/fanout.h"

#include "base/json/write.h"
#include "engines/prober.h"
#include "engines/refusal.h"

#include <stdlib.h>

#define MAX_REPLY_BYTES (256 * MIB)
#define VERDICT_BYTES (64 * KIB) /* a longer reply is data, and not {"success": false} */
#define REFUSAL_GRACE_NS (2 * SECOND)

static void give_up_on_the_rest(void *arg);

void fanout_init(struct fanout *fanout, struct event_base *base, void (*done)(void *arg), void *arg)
{
    *fanout = (struct fanout){0};
    timer_init(&fanout->timer, base, done, arg);
    timer_init(&fanout->grace, base, give_up_on_the_rest, fanout);
}

void fanout_clear(struct fanout *fanout)
{
    FOR_EACH_CALL (call, fanout) {
        http_call_cancel(&call->call);
        buf_free(&call->target);
        buf_free(&call->body);
        http_message_free(&call->reply);
        free(call->problem);
    }
    buf_free(&fanout->calls);
    timer_stop(&fanout->timer);
    timer_stop(&fanout->grace);
    fanout->awaited = 0;
}

struct admin_call *fanout_add(struct fanout *fanout, struct engine *engine)
{
    buf_add(&fanout->calls, &(struct admin_call){.fanout = fanout, .engine = engine}, sizeof(struct admin_call));
    return (struct admin_call *)fanout->calls.ptr + fanout_count(fanout) - 1;
}

static char *problem_of(const struct engine *engine, const struct http_result *result)
{
    if (result->outcome != HTTP_REPLIED)
        return mem_strdup(result->problem);
    struct str body = buf_str(&result->reply->body);
    struct str json = body.len < VERDICT_BYTES ? json_parse(body, NULL) : STR_NONE;
    const struct engine_kind *kind = engine->capabilities.kind;
    bool declined = json.ptr && (kind && kind->reports_failure ? kind->reports_failure(json)
                                                               : str_is(json_get(json, "success"), "false"));
    if (result->reply->status / 100 == 2 && !declined)
        return NULL;
    struct error problem;
    refusal_explain(engine, result->reply->status, body, &problem);
    return mem_strdup(problem.text);
}

static void give_up_on_the_rest(void *arg)
{
    struct fanout *fanout = arg;
    struct admin_call *first = (struct admin_call *)fanout->calls.ptr, *cause = first;
    while (!cause->problem)
        cause++;
    FOR_EACH_CALL (call, fanout) {
        if (!call->call)
            continue;
        call->outcome = HTTP_BROKEN;
        call->problem = mem_strdup("it shares its collective with an engine that failed");
        http_call_cancel(&call->call);
    }
    /* The cause goes first. No call points at a leg any more. */
    struct admin_call other = *first;
    *first = *cause;
    *cause = other;
    fanout->awaited = 0;
    timer_stop(&fanout->grace);
    timer_soon(&fanout->timer);
}

static void send_leg(struct admin_call *call);

static void on_leg_done(void *arg, const struct http_result *result)
{
    struct admin_call *call = arg;
    struct fanout *fanout = call->fanout;
    call->call = NULL;
    if (result->outcome == HTTP_STALE && !call->retried) {
        call->retried = true;
        send_leg(call);
        return;
    }
    call->outcome = result->outcome;
    call->problem = problem_of(call->engine, result);
    if (result->outcome == HTTP_REPLIED) {
        call->reply = (struct http_message){.status = result->reply->status, .body = buf_take(&result->reply->body)};
        buf_add_str(&call->reply.head, buf_str(&result->reply->head));
    } else if (result->outcome == HTTP_PORT_CLOSED) {
        prober_suspect(call->engine);
    }
    fanout->awaited--;
    /* The others are likely to refuse too, and a call that is cancelled would leave its engine in doubt. */
    if (fanout->request.collective && admin_call_was_turned_away(call) && fanout->awaited)
        timer_after(&fanout->grace, REFUSAL_GRACE_NS);
    else if (fanout->request.collective && (call->problem || fanout->grace.due_ns))
        give_up_on_the_rest(fanout);
    else if (!fanout->awaited)
        timer_soon(&fanout->timer);
}

static void send_leg(struct admin_call *call)
{
    static const struct http_call_handler handler = {.done = on_leg_done};
    const struct fanout_request *request = &call->fanout->request;
    struct buf headers = {0};
    buf_add_str(&headers, buf_str(&call->engine->fleet->headers));
    if (request->authorization.ptr)
        http_add_header(&headers, STR("Authorization"), request->authorization);
    struct str body = call->body.len ? buf_str(&call->body) : request->body;
    struct http_request http = {.method = call->body.len ? "POST" : request->method,
                                .target = call->target.len ? buf_str(&call->target) : request->target,
                                .headers = buf_str(&headers),
                                .body = &body,
                                .body_parts = body.ptr != NULL,
                                .timeout_ns = request->timeout_ns,
                                .max_body = MAX_REPLY_BYTES,
                                .fresh = !request->repeatable};
    call->call = http_call_start(call->engine->origin, &http, &handler, call);
    buf_free(&headers);
}

void fanout_start(struct fanout *fanout, const struct fanout_request *request)
{
    fanout->request = *request;
    fanout->awaited = fanout_count(fanout);
    FOR_EACH_CALL (call, fanout)
        send_leg(call);
    if (!fanout->awaited)
        timer_soon(&fanout->timer);
}

size_t fanout_successes(const struct fanout *fanout)
{
    size_t count = 0;
    FOR_EACH_CALL (call, fanout)
        count += !call->problem;
    return count;
}

bool admin_call_may_have_acted(const struct admin_call *call)
{
    return call->outcome == HTTP_REPLIED ? call->reply.status / 100 != 4 : call->outcome >= HTTP_STALE;
}

bool admin_call_was_turned_away(const struct admin_call *call)
{
    return call->outcome == HTTP_REPLIED &&
           refusal_touched_nothing(call->engine, call->reply.status, buf_str(&call->reply.body));
}

const struct admin_call *fanout_failure(const struct fanout *fanout)
{
    bool all_needed = fanout->request.collective || !fanout_successes(fanout);
    FOR_EACH_CALL (call, fanout)
        if (call->problem && (all_needed || call->outcome != HTTP_PORT_CLOSED))
            return call;
    return NULL;
}

/* /collective_rpc has a result for each worker. False if the replies are not of that form. */
static bool join_results(const struct fanout *fanout, struct buf *json)
{
    buf_add_text(json, "{\"results\":[");
    FOR_EACH_CALL (call, fanout) {
        if (call->problem)
            continue;
        struct str results = json_get(json_parse(buf_str(&call->reply.body), NULL), "results");
        if (json_type_of(results) != JSON_ARRAY)
            return false;
        for (struct str rest = json_elements(results), result; json_next(&rest, NULL, &result);)
            json_put_raw(json, NULL, result);
    }
    buf_add_text(json, "]}");
    return true;
}

static void pass_on(const struct admin_call *call, struct str body, struct http_exchange *exchange)
{
    struct buf headers = {0};
    struct str type = http_header(&call->reply, "content-type");
    if (type.ptr)
        http_add_header(&headers, STR("Content-Type"), type);
    http_reply(exchange, call->reply.status, buf_str(&headers), body);
    buf_free(&headers);
}

void fanout_reply(const struct fanout *fanout, struct http_exchange *exchange)
{
    const struct admin_call *failed = fanout_failure(fanout), *call = (const struct admin_call *)fanout->calls.ptr;
    size_t count = fanout_count(fanout);
    if (failed && failed->outcome == HTTP_REPLIED && failed->reply.status < 500) { /* clients act on these */
        pass_on(failed, buf_str(&failed->reply.body), exchange);
    } else if (failed) {
        http_reply_error(exchange, 502, "engine_failed", "%.*s failed on %zu of %zu engines; %s: %s",
                         STR_ARG(fanout->request.target), count - fanout_successes(fanout), count, failed->engine->url,
                         failed->problem);
    } else {
        struct buf joined = {0};
        while (call->problem)
            call++;
        pass_on(call, buf_str(count > 1 && join_results(fanout, &joined) ? &joined : &call->reply.body), exchange);
        buf_free(&joined);
    }
}
