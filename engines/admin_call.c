/* Sends an admin call, and sends it again where that is safe. */
#include "engines/admin_call.h"

#include "base/backoff.h"
#include "engines/fleet.h"
#include "engines/worker_key.h"

#include <assert.h>
#include <stdlib.h>

#define FIRST_WAIT_NS (50 * MILLISECOND)
#define LAST_WAIT_NS (800 * MILLISECOND)
#define UNAWAITED_TIMEOUT_NS (30 * SECOND)

struct unawaited {
    struct link link;
    struct admin_call call;
    void (*heard)(const struct admin_call *call);
};

static void send_attempt(void *arg);

/* A closed port is not tried again: whatever opens it next is another process. */
static bool may_resend(enum resend rule, const struct http_result *result)
{
    bool busy = result->outcome == HTTP_REPLIED && (result->reply->status == 429 || result->reply->status == 503);
    return result->outcome == HTTP_UNREACHABLE || result->outcome == HTTP_STARVED || (busy && rule != RESEND_NEVER) ||
           (result->outcome == HTTP_BROKEN && rule == RESEND_FREELY);
}

static void on_attempt_done(void *arg, const struct http_result *result)
{
    struct admin_call *call = arg;
    call->call = NULL;
    call->outcome = result->outcome;
    call->unanswered |= result->retried || result->outcome == HTTP_BROKEN || result->outcome == HTTP_TIMED_OUT;
    call->broke |= result->outcome == HTTP_BROKEN;
    uint64_t wait_ns = backoff_next(2 * call->wait_ns, FIRST_WAIT_NS, LAST_WAIT_NS); /* Each is four times the last. */
    if (call->options.backs_off && may_resend(call->options.resend, result) && wait_ns > call->wait_ns &&
        clock_now() + 2 * wait_ns < call->deadline_ns) {
        call->wait_ns = wait_ns;
        timer_init(&call->timer, call->options.fleet->base, send_attempt, call);
        timer_after(&call->timer, wait_ns);
        return;
    }
    if (result->outcome == HTTP_REPLIED) {
        call->reply = *result->reply;
        *result->reply = (struct http_message){0};
        if (call->engine)
            worker_key_hide(call->engine, call->reply.status, &call->reply.body);
    } else {
        call->problem = mem_strdup(result->problem);
    }
    call->options.done(call->options.arg, call);
}

static void send_attempt(void *arg)
{
    static const struct http_call_handler handler = {.done = on_attempt_done};
    struct admin_call *call = arg;
    const struct call_options *options = &call->options;
    struct buf headers = {0};
    buf_add_str(&headers, call->engine ? engine_headers(call->engine) : buf_str(&options->fleet->headers));
    if (options->authorization.ptr && !(call->engine && call->engine->key))
        http_add_header(&headers, STR("Authorization"), options->authorization);
    struct str body = call->body.len ? buf_str(&call->body) : options->body;
    uint64_t now = clock_now(), left_ns = call->deadline_ns > now ? call->deadline_ns - now : 1;
    const char *method = options->method ? options->method : "GET";
    struct http_request request = {.method = call->body.len ? "POST" : method,
                                   .target = call->target.len ? buf_str(&call->target) : options->target,
                                   .headers = buf_str(&headers),
                                   .body = &body,
                                   .body_parts = body.ptr != NULL,
                                   .timeout_ns = options->timeout_ns ? left_ns : 0,
                                   .max_body = options->max_reply_bytes,
                                   .fresh = options->resend != RESEND_FREELY,
                                   .retry_stale = true};
    call->call = http_call_start(options->origin, &request, &handler, call);
    buf_free(&headers);
}

void admin_call_start(struct admin_call *call, const struct call_options *options)
{
    call->options = *options;
    if (call->engine) {
        call->options.fleet = call->engine->fleet;
        call->options.origin = call->engine->origin;
    }
    assert(call->options.fleet);
    call->deadline_ns = clock_now() + options->timeout_ns;
    send_attempt(call);
}

void admin_call_clear(struct admin_call *call)
{
    http_call_cancel(&call->call);
    if (call->timer.due_ns)
        timer_stop(&call->timer);
    buf_free(&call->target);
    buf_free(&call->body);
    http_message_free(&call->reply);
    free(call->problem);
    *call = (struct admin_call){.engine = call->engine};
}

bool admin_call_may_have_acted(const struct admin_call *call)
{
    return call->outcome == HTTP_REPLIED ? call->reply.status / 100 != 4 : call->outcome >= HTTP_STALE;
}

static void unawaited_free(struct unawaited *unawaited)
{
    list_remove(&unawaited->call.engine->unawaited, &unawaited->link);
    admin_call_clear(&unawaited->call);
    free(unawaited);
}

static void on_unawaited_done(void *arg, struct admin_call *call)
{
    struct unawaited *unawaited = arg;
    if (unawaited->heard)
        unawaited->heard(call);
    unawaited_free(unawaited);
}

void admin_call_unawaited(struct engine *engine, struct str target, struct str body, enum resend resend,
                          void (*heard)(const struct admin_call *call))
{
    struct unawaited *unawaited = mem_zalloc(sizeof *unawaited);
    *unawaited = (struct unawaited){.call.engine = engine, .heard = heard};
    buf_add_str(&unawaited->call.target, target);
    buf_add_str(&unawaited->call.body, body);
    list_append(&engine->unawaited, &unawaited->link);
    admin_call_start(&unawaited->call, &(struct call_options){.timeout_ns = UNAWAITED_TIMEOUT_NS,
                                                              .max_reply_bytes = MIB,
                                                              .resend = resend,
                                                              .done = on_unawaited_done,
                                                              .arg = unawaited});
}

bool admin_call_is_out(const struct engine *engine, const char *target)
{
    LIST_FOR_EACH (unawaited, &engine->unawaited, struct unawaited, link)
        if (str_is(buf_str(&unawaited->call.target), target))
            return true;
    return false;
}

void admin_calls_drop(struct engine *engine)
{
    LIST_FOR_EACH (unawaited, &engine->unawaited, struct unawaited, link)
        unawaited_free(unawaited);
    admin_call_clear(&engine->aborts.gathered);
}
