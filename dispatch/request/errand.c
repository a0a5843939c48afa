#include "dispatch/request/errand.h"

#include "engines/worker_key.h"

#define ERRAND_TIMEOUT_NS (30 * SECOND)

static const char *last_message_home(const struct call *call)
{
    return call->trimmed.len ? call->trimmed.ptr : call->last.ptr;
}

static void on_done(void *arg, const struct http_result *result)
{
    struct call *call = arg;
    call->http = NULL;
    sample_joiner(call->sample);
    call_take_back(call);
    call->reply.text.ptr = last_message_home(call) + call->reply_offset;
    int status = result->outcome == HTTP_REPLIED ? result->reply->status : 0;
    call->errand_heard(call, status, status == 200 ? json_parse(buf_str(&result->reply->body), NULL) : STR_NONE);
}

/* The body borrows the memory of the call's splice, which lives as long as the call. */
struct buf *errand_body(struct call *call)
{
    splice_reset(&call->splice);
    return &call->splice.added;
}

void errand_start(struct call *call, const char *path, void (*heard)(struct call *call, int status, struct str json))
{
    static const struct http_call_handler handler = {.done = on_done};
    const struct engine *engine = call->rank->engine;
    struct str body = buf_str(&call->splice.added);
    struct http_request request = {.method = "POST",
                                   .target = str_from(path),
                                   .headers = engine_headers(engine),
                                   .body = &body,
                                   .body_parts = 1,
                                   .timeout_ns = ERRAND_TIMEOUT_NS,
                                   .max_body = call->sample->request->daemon->options.max_reply,
                                   .copies_body = body.len > KEPT_SPLICE_BYTES,
                                   .retry_stale = true};
    call->generation.own_id = false; /* There is nothing left to abort. */
    call->errand_heard = heard;
    call->http = http_call_start(engine->origin, &request, &handler, call);
    if (request.copies_body)
        splice_free(&call->splice);
    call->reply_offset = (size_t)(call->reply.text.ptr - last_message_home(call));
    call_set_aside(call);
}
