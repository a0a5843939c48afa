#include "dispatch/request/background.h"

#include "base/backoff.h"
#include "engines/worker_key.h"

#define FIRST_POLL_NS (10 * MILLISECOND)
#define LAST_POLL_NS (250 * MILLISECOND)

static void add_target(const struct call *call, const char *action, struct buf *target)
{
    buf_printf(target, "%s/", route_path(ROUTE_RESPONSES));
    url_encode(str_from(call->response_id), target);
    buf_add_text(target, action);
}

static void ask_for_response(void *arg)
{
    struct call *call = arg;
    struct buf target = {0};
    add_target(call, "", &target);
    struct http_request request = {.method = "GET",
                                   .target = buf_str(&target),
                                   .headers = engine_headers(call->rank->engine),
                                   .retry_stale = true};
    call->http = http_call_start(engine_generation_origin(call->rank->engine), &request, &relay_handler, call);
    buf_free(&target);
}

void background_follow(struct call *call)
{
    http_call_cancel(&call->http);
    call_set_unread(call, false);
    call_take_back(call);
    spool_free(&call->arriving);
    buf_free(&call->last);
    call->headers.len = call->searched = call->relayed_bytes = 0;
    call->status = 0;
    call->streaming = false;
    call->relayed = true;
    if (!call->poll_ns)
        timer_init(&call->poll_timer, call->sample->request->daemon->base, ask_for_response, call);
    call->poll_ns = backoff_next(call->poll_ns, FIRST_POLL_NS, LAST_POLL_NS);
    timer_after(&call->poll_timer, call->poll_ns);
}

bool background_goes_on(struct call *call)
{
    const struct request *request = call->sample->request;
    if (!request->body.background || !call->response_id || !call->reply.at[REPLY_FINISH].end || call->reply.finish)
        return false;
    if (!call->poll_ns)
        request->answer_early(call->sample,
                              &(struct delivery){200, buf_str(&call->headers), buf_str(&call->last), NULL});
    background_follow(call);
    return true;
}

bool background_cancel(const struct call *call)
{
    if (!call->sample->request->body.background || !call->response_id || call->tally.finish)
        return false;
    struct buf target = {0};
    add_target(call, "/cancel", &target);
    admin_call_unawaited(call->rank->engine, buf_str(&target), STR("{}"), RESEND_FREELY, NULL);
    buf_free(&target);
    return true;
}
