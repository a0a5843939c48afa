/* Runs the calls of a fan-out side by side, and turns their replies into one. */
#include "engines/fanout.h"

#include "base/json/write.h"
#include "engines/prober.h"
#include "engines/refusal.h"

#define MAX_REPLY_BYTES (256 * MIB)
#define VERDICT_BYTES (64 * KIB) /* A longer reply is data, and not {"success": false}. */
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
        admin_call_clear(call);
        engine_unref(call->engine);
    }
    VEC_FREE(&fanout->calls);
    timer_stop(&fanout->timer);
    timer_stop(&fanout->grace);
    fanout->awaited = 0;
}

struct admin_call *fanout_add(struct fanout *fanout, struct engine *engine)
{
    return VEC_ADD(&fanout->calls, (struct admin_call){.engine = engine_ref(engine)});
}

void admin_call_note_refusal(struct admin_call *call)
{
    const struct engine_kind *kind = call->engine->capabilities.kind;
    struct str body = buf_str(&call->reply.body), json = body.len < VERDICT_BYTES ? json_parse(body, NULL) : STR_NONE;
    bool declined =
        kind && kind->reports_failure ? kind->reports_failure(json) : str_is(json_get(json, "success"), "false");
    if (call->reply.status / 100 == 2 && !(declined && json.ptr))
        return;
    struct error problem;
    refusal_explain(call->engine, call->reply.status, body, &problem);
    call->problem = mem_strdup(problem.text);
}

static void give_up_on_the_rest(void *arg)
{
    struct fanout *fanout = arg;
    struct admin_call *first = fanout->calls.items, *cause = first;
    while (!cause->problem)
        cause++;
    FOR_EACH_CALL (call, fanout) {
        if (!call->call)
            continue;
        call->outcome = HTTP_BROKEN;
        call->problem = mem_strdup("it shares its collective with an engine that failed");
        http_call_cancel(&call->call);
    }
    /* The cause goes first. All calls have ended, so they can be moved. */
    struct admin_call other = *first;
    *first = *cause;
    *cause = other;
    fanout->awaited = 0;
    timer_stop(&fanout->grace);
    timer_soon(&fanout->timer);
}

static void on_call_done(void *arg, struct admin_call *call)
{
    struct fanout *fanout = arg;
    if (call->outcome == HTTP_REPLIED)
        admin_call_note_refusal(call);
    else if (call->outcome == HTTP_PORT_CLOSED)
        prober_suspect(call->engine);
    fanout->awaited--;
    /* The others are likely to refuse too, and a call that is cancelled would leave its engine in doubt. */
    if (fanout->request.collective && admin_call_was_turned_away(call) && fanout->awaited)
        timer_after(&fanout->grace, REFUSAL_GRACE_NS);
    else if (fanout->request.collective && (call->problem || fanout->grace.due_ns))
        give_up_on_the_rest(fanout);
    else if (!fanout->awaited)
        timer_soon(&fanout->timer);
}

void fanout_start(struct fanout *fanout, const struct fanout_request *request)
{
    struct call_options options = {.method = request->method,
                                   .target = request->target,
                                   .body = request->body,
                                   .authorization = request->authorization,
                                   .timeout_ns = request->timeout_ns,
                                   .max_reply_bytes =
                                       request->max_reply_bytes ? request->max_reply_bytes : MAX_REPLY_BYTES,
                                   .resend = request->repeatable ? RESEND_FREELY : RESEND_NEVER,
                                   .done = on_call_done,
                                   .arg = fanout};
    fanout->request = *request;
    fanout->awaited = fanout_count(fanout);
    FOR_EACH_CALL (call, fanout)
        admin_call_start(call, &options);
    if (!fanout->awaited)
        timer_soon(&fanout->timer);
}

static size_t count_successes(const struct fanout *fanout)
{
    size_t count = 0;
    FOR_EACH_CALL (call, fanout)
        count += !call->problem;
    return count;
}

bool admin_call_was_turned_away(const struct admin_call *call)
{
    return call->outcome == HTTP_REPLIED &&
           refusal_touched_nothing(call->engine, call->reply.status, buf_str(&call->reply.body));
}

const struct admin_call *fanout_failure(const struct fanout *fanout)
{
    bool all_needed = fanout->request.collective || !count_successes(fanout);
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

bool fanout_reply_success(const struct fanout *fanout, struct http_exchange *exchange)
{
    FOR_EACH_CALL (call, fanout) {
        if (!call->problem) {
            pass_on(call, buf_str(&call->reply.body), exchange);
            return true;
        }
    }
    return false;
}

void fanout_reply(const struct fanout *fanout, struct http_exchange *exchange)
{
    const struct admin_call *failed = fanout_failure(fanout), *call = fanout->calls.items;
    size_t count = fanout_count(fanout);
    if (failed && failed->outcome == HTTP_REPLIED && failed->reply.status < 500) { /* Clients act on these statuses. */
        pass_on(failed, buf_str(&failed->reply.body), exchange);
    } else if (failed) {
        http_reply_error(exchange, 502, "engine_failed", "%.*s failed on %zu of %zu engines; %s: %s",
                         STR_ARG(fanout->request.target), count - count_successes(fanout), count, failed->engine->url,
                         failed->problem);
    } else {
        struct buf joined = {0};
        while (call->problem)
            call++;
        pass_on(call, buf_str(count > 1 && join_results(fanout, &joined) ? &joined : &call->reply.body), exchange);
        buf_free(&joined);
    }
}
