/* What an engine sends back: a whole reply is scanned as it comes, and a stream is passed on frame by frame. */
#include "dispatch/request/call.h"
#include "dispatch/request/spans.h"
#include "protocol/nvext.h"
#include "protocol/sse.h"

#define DYNAMO_OVERLOADED 529

static bool is_stamped_by_us(struct str name)
{
    return str_starts_nocase(name, "x-tailgate-");
}

static void on_head(void *arg, const struct http_message *reply)
{
    struct call *call = arg;
    call->status = reply->status;
    call->streaming =
        reply->status == 200 && str_starts_nocase(http_header(reply, "content-type"), "text/event-stream");
    http_copy_headers(reply, is_stamped_by_us, &call->headers);
    reply_start(&call->reply, &call->tally, false);
}

/* The frame with its data changed by the joiner. */
static void pass_joined(struct call *call, struct str frame, struct str data)
{
    struct sample *sample = call->sample;
    struct buf *joined = &sample->request->daemon->scratch;
    joined->len = 0;
    buf_add(joined, frame.ptr, (size_t)(data.ptr - frame.ptr));
    joiner_frame(sample->joiner, &call->reply, joined);
    buf_add_str(joined, str_slice(frame, (size_t)(data.ptr - frame.ptr) + data.len, frame.len));
    sample->request->frame(sample, buf_str(joined));
}

/* A frame that holds no output, such as a chat's role, need not name its maker. */
bool relay_is_from_pinned_worker(struct call *call)
{
    const struct reply *reply = &call->reply;
    if (!call->rank->engine->worker)
        return true;
    enum maker maker = nvext_maker(reply, call->worker_id);
    bool has_output = !call->streaming || reply_get(reply, REPLY_TEXT).len > 2 ||
                      reply_get(reply, REPLY_DELTA).len > 2 || reply->at[REPLY_NVEXT_IDS].count ||
                      (reply->finish && reply->finish != FINISH_ERROR);
    call->worker_named |= maker == MAKER_PINNED;
    if (maker == MAKER_OTHER)
        call->strayed = "Dynamo's frontend gave it to another worker than the one that it was pinned to";
    else if (has_output && !call->worker_named)
        call->strayed = "Dynamo's frontend does not say which worker answered; DYN_DISABLE_FRONTEND_NVEXT must be off";
    return !call->strayed;
}

static void relay_frame(struct call *call, struct str frame)
{
    struct sample *sample = call->sample;
    struct str data = sse_data(frame);
    bool done = str_is(data, "[DONE]");
    bool json = !done && data.len && reply_read(&call->reply, data, &call->tally, true);
    if (call->strayed || (json && !relay_is_from_pinned_worker(call)))
        return;
    int status = json ? reply_error_status(&call->reply) : 0;
    call->saw_done |= done;
    if (json && (!call->relayed || call->reply.finish || call->reply.at[REPLY_VERSION_SPANS].count))
        spans_read_labels(sample, &call->reply);

    /* What these mean for the client is not known until the call is over. */
    bool ending = status >= 500 || status == 429 || (sample->joiner && (done || (json && call->reply.finish)));
    if (ending || call->last.len) {
        buf_add_str(&call->last, frame);
        return;
    }
    call->relayed = true;
    if (sample->joiner && json)
        pass_joined(call, frame, data);
    else
        sample->request->frame(sample, frame);
}

void relay_frames(struct call *call, struct buf *frames)
{
    struct str rest = buf_str(frames);
    for (size_t length; (length = sse_frame_length(rest, call->searched)); call->searched = 0) {
        relay_frame(call, str_slice(rest, 0, length));
        rest = str_slice(rest, length, rest.len);
    }
    call->searched = rest.len;
    buf_drop_front(frames, frames->len - rest.len);
}

static void on_data(void *arg, struct buf *body)
{
    struct call *call = arg;
    call->rank->engine->heard_ns = clock_now();
    if (!call->streaming) {
        if (call->status == 200 && !call->llama_native)
            reply_scan(&call->reply, buf_str(body));
        return;
    }
    relay_frames(call, body);
    if (call->strayed)
        call_evict(call, call->strayed);
    if (!call->sample->request->flush(call->sample, buf_str(&call->headers)))
        http_call_set_paused(call->http, true);
}

/* With neither a length nor chunks, an engine that dies looks like one that has finished. */
static bool was_cut_short(const struct call *call, const struct http_message *reply)
{
    if (call->status != 200 || reply->keep_alive || http_header(reply, "content-length").ptr ||
        http_header(reply, "transfer-encoding").ptr)
        return false;
    return call->streaming ? !call->saw_done && !call->tally.finish : !json_parse(buf_str(&reply->body), NULL).ptr;
}

static uint64_t retry_after_ns(const struct http_message *reply)
{
    uint64_t seconds;
    return str_to_u64(http_header(reply, "retry-after"), &seconds) ? MIN(seconds, 3600) * SECOND : 0;
}

/* The status of the reply, or of the error that its stream ended in. */
static int effective_status(struct call *call)
{
    if (!call->streaming)
        return call->status;
    struct str frames = buf_str(&call->last), data = sse_data(str_slice(frames, 0, sse_frame_length(frames, 0)));
    int status = data.len && reply_read(&call->reply, data, NULL, true) ? reply_error_status(&call->reply) : 0;
    return status ? status : 200;
}

static void on_done(void *arg, const struct http_result *result)
{
    struct call *call = arg;
    struct http_message *reply = result->reply;
    call->http = NULL;
    if (call->streaming)
        relay_frames(call, &reply->body);
    if (call->strayed) {
        call_end_lost(call, HTTP_BROKEN, call->strayed);
        return;
    }
    bool whole = result->outcome == HTTP_REPLIED && !was_cut_short(call, reply);
    bool finished =
        call->sample->job.spec.width == 1 && (call->tally.finish == FINISH_STOP || call->tally.finish == FINISH_LENGTH);
    if (!whole && call->streaming && finished && !call->saw_done) { /* every token has come */
        reply->body.len = call->searched = 0;
        buf_add_text(&reply->body, "data: [DONE]\n\n");
        relay_frames(call, &reply->body);
    }
    if (!whole && !call->saw_done) {
        call_end_lost(call, result->outcome == HTTP_REPLIED ? HTTP_BROKEN : result->outcome,
                      result->problem ? result->problem : "the connection closed before the reply was whole");
        return;
    }
    if (call->streaming)
        buf_add_str(&call->last, buf_str(&reply->body)); /* bytes that no blank line ended */
    else
        call->last = buf_take(&reply->body);
    int status = effective_status(call);
    bool through_dynamo = call->rank->engine->worker;
    if ((status == 429 || status == 503 || (through_dynamo && status == DYNAMO_OVERLOADED)) && !call->relayed)
        call_end_refused(call, retry_after_ns(reply));
    else if (through_dynamo && (status == 400 || status == 404 || status >= 500))
        call_end_with_frontend_error(call);
    else if (status >= 500)
        call_end_with_server_error(call);
    else
        call_end_with_reply(call);
}

const struct http_call_handler call_handler = {on_head, on_data, on_done};
