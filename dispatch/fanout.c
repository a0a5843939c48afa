#include "dispatch/fanout.h"

#include "base/json_write.h"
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
    FOR_EACH_LEG (leg, fanout) {
        http_call_cancel(&leg->call);
        buf_free(&leg->target);
        buf_free(&leg->body);
        http_message_free(&leg->reply);
        free(leg->problem);
    }
    buf_free(&fanout->legs);
    timer_stop(&fanout->timer);
    timer_stop(&fanout->grace);
    fanout->awaited = 0;
}

struct leg *fanout_add(struct fanout *fanout, struct engine *engine)
{
    buf_add(&fanout->legs, &(struct leg){.fanout = fanout, .engine = engine}, sizeof(struct leg));
    return (struct leg *)fanout->legs.ptr + fanout_count(fanout) - 1;
}

static char *problem_of(const struct engine *engine, const struct http_result *result)
{
    if (result->outcome != HTTP_REPLIED)
        return mem_strdup(result->problem);
    struct str body = buf_str(&result->reply->body);
    bool declined = body.len < VERDICT_BYTES && str_is(json_get(json_parse(body, NULL), "success"), "false");
    if (result->reply->status / 100 == 2 && !declined)
        return NULL;
    struct error problem;
    refusal_explain(engine, result->reply->status, body, &problem);
    return mem_strdup(problem.text);
}

static void give_up_on_the_rest(void *arg)
{
    struct fanout *fanout = arg;
    struct leg *first = (struct leg *)fanout->legs.ptr, *cause = first;
    while (!cause->problem)
        cause++;
    FOR_EACH_LEG (leg, fanout) {
        if (!leg->call)
            continue;
        leg->outcome = HTTP_BROKEN;
        leg->problem = mem_strdup("it shares its collective with an engine that failed");
        http_call_cancel(&leg->call);
    }
    /* The cause goes first. No call points at a leg any more. */
    struct leg other = *first;
    *first = *cause;
    *cause = other;
    fanout->awaited = 0;
    timer_stop(&fanout->grace);
    timer_soon(&fanout->timer);
}

static void send_leg(struct leg *leg);

static void on_leg_done(void *arg, const struct http_result *result)
{
    struct leg *leg = arg;
    struct fanout *fanout = leg->fanout;
    leg->call = NULL;
    if (result->outcome == HTTP_STALE && !leg->retried) {
        leg->retried = true;
        send_leg(leg);
        return;
    }
    leg->outcome = result->outcome;
    leg->problem = problem_of(leg->engine, result);
    if (result->outcome == HTTP_REPLIED) {
        leg->reply = (struct http_message){.status = result->reply->status, .body = buf_take(&result->reply->body)};
        buf_add_str(&leg->reply.head, buf_str(&result->reply->head));
    } else if (result->outcome == HTTP_PORT_CLOSED) {
        prober_suspect(leg->engine);
    }
    fanout->awaited--;
    /* The others are likely to refuse too, and a call that is cancelled would leave its engine in doubt. */
    if (fanout->request.collective && leg_was_turned_away(leg) && fanout->awaited)
        timer_after(&fanout->grace, REFUSAL_GRACE_NS);
    else if (fanout->request.collective && (leg->problem || fanout->grace.due_ns))
        give_up_on_the_rest(fanout);
    else if (!fanout->awaited)
        timer_soon(&fanout->timer);
}

static void send_leg(struct leg *leg)
{
    static const struct http_call_handler handler = {.done = on_leg_done};
    const struct fanout_request *request = &leg->fanout->request;
    struct buf headers = {0};
    buf_add_str(&headers, buf_str(&leg->engine->fleet->headers));
    if (request->authorization.ptr)
        http_add_header(&headers, STR("Authorization"), request->authorization);
    struct str body = leg->body.len ? buf_str(&leg->body) : request->body;
    struct http_request http = {.method = request->method,
                                .target = leg->target.len ? buf_str(&leg->target) : request->target,
                                .headers = buf_str(&headers),
                                .body = &body,
                                .body_parts = body.ptr != NULL,
                                .timeout_ns = request->timeout_ns,
                                .max_body = MAX_REPLY_BYTES,
                                .fresh = !request->repeatable};
    leg->call = http_call_start(leg->engine->origin, &http, &handler, leg);
    buf_free(&headers);
}

void fanout_start(struct fanout *fanout, const struct fanout_request *request)
{
    fanout->request = *request;
    fanout->awaited = fanout_count(fanout);
    FOR_EACH_LEG (leg, fanout)
        send_leg(leg);
    if (!fanout->awaited)
        timer_soon(&fanout->timer);
}

size_t fanout_successes(const struct fanout *fanout)
{
    size_t count = 0;
    FOR_EACH_LEG (leg, fanout)
        count += !leg->problem;
    return count;
}

bool leg_may_have_acted(const struct leg *leg)
{
    return leg->outcome == HTTP_REPLIED ? leg->reply.status / 100 != 4 : leg->outcome >= HTTP_STALE;
}

bool leg_was_turned_away(const struct leg *leg)
{
    return leg->outcome == HTTP_REPLIED &&
           refusal_touched_nothing(leg->engine, leg->reply.status, buf_str(&leg->reply.body));
}

const struct leg *fanout_failure(const struct fanout *fanout)
{
    bool all_needed = fanout->request.collective || !fanout_successes(fanout);
    FOR_EACH_LEG (leg, fanout)
        if (leg->problem && (all_needed || leg->outcome != HTTP_PORT_CLOSED))
            return leg;
    return NULL;
}

/* /collective_rpc has a result for each worker. False if the replies are not of that form. */
static bool join_results(const struct fanout *fanout, struct buf *json)
{
    buf_add_text(json, "{\"results\":[");
    FOR_EACH_LEG (leg, fanout) {
        if (leg->problem)
            continue;
        struct str results = json_get(json_parse(buf_str(&leg->reply.body), NULL), "results");
        if (json_type_of(results) != JSON_ARRAY)
            return false;
        for (struct str rest = json_elements(results), result; json_next(&rest, NULL, &result);)
            json_put_raw(json, NULL, result);
    }
    buf_add_text(json, "]}");
    return true;
}

static void pass_on(const struct leg *leg, struct str body, struct http_exchange *exchange)
{
    struct buf headers = {0};
    struct str type = http_header(&leg->reply, "content-type");
    if (type.ptr)
        http_add_header(&headers, STR("Content-Type"), type);
    http_reply(exchange, leg->reply.status, buf_str(&headers), body);
    buf_free(&headers);
}

void fanout_reply(const struct fanout *fanout, struct http_exchange *exchange)
{
    const struct leg *failed = fanout_failure(fanout), *leg = (const struct leg *)fanout->legs.ptr;
    size_t count = fanout_count(fanout);
    if (failed && failed->outcome == HTTP_REPLIED && failed->reply.status < 500) { /* clients act on these */
        pass_on(failed, buf_str(&failed->reply.body), exchange);
    } else if (failed) {
        http_reply_error(exchange, 502, "engine_failed", "%.*s failed on %zu of %zu engines; %s: %s",
                         STR_ARG(fanout->request.target), count - fanout_successes(fanout), count, failed->engine->url,
                         failed->problem);
    } else {
        struct buf joined = {0};
        while (leg->problem)
            leg++;
        pass_on(leg, buf_str(count > 1 && join_results(fanout, &joined) ? &joined : &leg->reply.body), exchange);
        buf_free(&joined);
    }
}
