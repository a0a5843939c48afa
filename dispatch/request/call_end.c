/* What the end of a call means for its sample: the end, a cut, or another try. */
#include "base/log.h"
#include "dispatch/request/call.h"
#include "dispatch/request/spans.h"
#include "protocol/llama_native.h"
#include "protocol/sse.h"

#define REPEAT_EXTRA_TOKENS 4

/* The sample outlives its call by a moment, so the delivery takes what it needs. */
void call_end_sample(struct call *call, enum finish finish, struct buf *body)
{
    struct buf headers = buf_take(&call->headers), taken = buf_take(body);
    struct delivery delivery = {call->status, buf_str(&headers), call->streaming ? STR_NONE : buf_str(&taken)};
    sample_end(call->sample, &(struct sample_ending){finish, call->tally, delivery});
    buf_free(&headers);
    buf_free(&taken);
}

/* The client gets what the engine sent. */
static void pass_as_it_is(struct call *call)
{
    struct str frames = buf_str(&call->last);
    for (size_t length; call->streaming && frames.len; frames = str_slice(frames, length, frames.len)) {
        length = sse_frame_length(frames, 0);
        length = length ? length : frames.len;
        call->sample->request->frame(call->sample, str_slice(frames, 0, length));
    }
    call_end_sample(call, call->status == 200 ? call->tally.finish : FINISH_ERROR, &call->last);
}

void call_end_lost(struct call *call, enum http_outcome outcome, const char *problem)
{
    struct sample *sample = call->sample;
    struct rank_state *rank = call->rank;
    bool sent = outcome == HTTP_STALE || outcome == HTTP_BROKEN || outcome == HTTP_TIMED_OUT;
    if (!sent)
        rank_push_back(rank, 0);
    if (outcome != HTTP_STARVED)
        prober_suspect(rank->engine);
    if (!sent) {
        sample_requeue(sample, "refused", 0, REQUEUE_FAULT);
        return;
    }
    /* Closing just as a pooled connection is reused is ordinary, and one such race is not held against the request. */
    bool stale = outcome == HTTP_STALE && !sample->had_stale_connection;
    sample->had_stale_connection |= stale;
    sample->faults += !stale;
    bool ids_kept = sample->joiner && (call->tally.has_ids || call->tally.has_meta);
    struct error error;
    if (call->relayed && !ids_kept) {
        error_set(&error, "%s failed in the middle of the stream: %s", rank->name, problem);
    } else if (sample->faults > sample->request->daemon->options.retries) {
        error_set(&error, "%u engine calls failed, which is more than TAILGATE_RETRIES; the last, on %s: %s",
                  sample->faults, rank->name, problem);
    } else {
        log_write(stale ? LOG_DEBUG : LOG_INFO, "request %s is placed again: %s: %s", sample->request->id, rank->name,
                  problem);
        sample->redraws++;
        sample_requeue(sample, stale ? "stale_connection" : "lost", sample->joiner ? joiner_break(sample->joiner) : 0,
                       REQUEUE_FAULT);
        return;
    }
    sample_fail(sample, 502, "engine_failed", error.text);
}

static bool mentions(const struct call *call, const char *text)
{
    return text && memmem(buf_str(&call->last).ptr, call->last.len, text, strlen(text));
}

void call_end_refused(struct call *call, uint64_t retry_after_ns)
{
    const struct engine_kind *kind = call->rank->engine->capabilities.kind;
    if (mentions(call,
                 kind->timed_out_text)) { /* drawing again until one fits in the time would favour short samples */
        pass_as_it_is(call);
        return;
    }
    if (mentions(call, kind->lost_text)) {
        call_end_lost(call, HTTP_BROKEN, "it ran out of memory, and dropped the request");
        return;
    }
    struct sample *sample = call->sample;
    struct daemon *daemon = sample->request->daemon;
    uint64_t now = clock_now(), timeout_ns = daemon->options.sched.hold_timeout_ns;

    /* A replica that has served nothing for all that time is not busy, but broken. */
    if (!sample->refused_since_ns || daemon->sched->gate.closed || call->rank->served_ns > sample->refused_since_ns)
        sample->refused_since_ns = now;
    if (timeout_ns && now - sample->refused_since_ns >= timeout_ns) {
        pass_as_it_is(call);
        return;
    }
    daemon->counters.refusals++;
    rank_push_back(call->rank, retry_after_ns);
    sample_requeue(sample, "refused", 0, REQUEUE_FAULT);
}

static void on_probed(void *arg)
{
    struct call *call = arg;
    if (call->rank->engine->prober.answered)
        pass_as_it_is(call);
    else
        call_end_lost(call, HTTP_BROKEN, "it answered with a server error, and then failed a probe");
}

/* A dying vLLM answers all its requests with a plain 500. Only its health tells that from a fault of the request. */
void call_end_with_server_error(struct call *call)
{
    prober_await(&call->probe, call->rank->engine, on_probed, call);
}

/* This is all that the frontend says of a pin to a worker that it does not have. A fault of the body is spelled out. */
static bool may_lack_the_worker(const struct call *call)
{
    return call->status == 400 &&
           json_string_is(json_get(json_parse(buf_str(&call->last), NULL), "message"), "Invalid request");
}

static void on_listed(void *arg)
{
    struct call *call = arg;
    struct sample *sample = call->sample;
    const struct dynamo_worker *worker = call->rank->engine->worker;
    bool gone = worker->standing != STANDING_LISTED || worker->id != call->worker_id;
    bool refused = call->status == 400 || call->status == 404;
    if (gone && !refused) {
        call_end_lost(call, HTTP_BROKEN, "the worker has gone");
    } else if (!refused) {
        call_end_with_server_error(call);
    } else if ((gone && worker->standing != STANDING_UNPROBED) ||
               (may_lack_the_worker(call) && sample->faults++ < sample->request->daemon->options.retries)) {
        rank_push_back(call->rank, 0); /* the router's view can lag behind the list */
        sample_requeue(sample, "refused", 0, REQUEUE_FAULT);
    } else {
        pass_as_it_is(call);
    }
}

/* Dynamo's frontend answers for a worker that has gone with 400, 404 or 500. Only its list tells. */
void call_end_with_frontend_error(struct call *call)
{
    if (call->status == 400 && !may_lack_the_worker(call))
        pass_as_it_is(call);
    else
        discovery_await(&call->listing, call->rank->engine->fleet->discovery, on_listed, call);
}

/*
 * llama-server cannot begin inside a character, and stepping back to redraw would favour short characters. So the call
 * is made again with the same seed, which draws the same tokens, and a few more.
 */
static void repeat_longer(struct call *call)
{
    call->sample->repeat_tokens = call->limit + REPEAT_EXTRA_TOKENS + call->limit % 3;
    sample_requeue(call->sample, "repeated", 0, REQUEUE_CUT);
}

/* Replaces call->last with what /v1/completions would have sent. False if that has ended the call. */
static bool translate_from_llama(struct call *call)
{
    struct llama_reply native;
    if (!llama_reply_read(buf_str(&call->last), &native)) {
        call_end_lost(call, HTTP_BROKEN, "its reply to " LLAMA_NATIVE_PATH " could not be read");
        return false;
    }
    if (native.hit_limit && native.token_count >= call->limit && native.ends_inside_character) {
        repeat_longer(call);
        return false;
    }
    call->sample->repeat_tokens = 0;
    struct buf source = buf_take(&call->last), frames = {0};
    const char *build = call->rank->engine->build;
    int64_t created = (int64_t)clock_to_unix(clock_now());
    if (call->sample->request->body.streamed) {
        for (unsigned part = LLAMA_TOKENS; part <= LLAMA_ENDING; part++) {
            buf_add_text(&frames, "data: ");
            llama_reply_write(&native, part, call->id, build, created, &frames);
            buf_add_text(&frames, "\n\n");
        }
        buf_add_text(&frames, "data: [DONE]\n\n");
        call->streaming = true;
        call->headers.len = 0;
        buf_add_text(&call->headers, "Content-Type: text/event-stream\r\n");
        relay_frames(call, &frames);
    } else {
        llama_reply_write(&native, LLAMA_TOKENS | LLAMA_ENDING, call->id, build, created, &call->last);
    }
    buf_free(&source);
    buf_free(&frames);
    return true;
}

/* Sets call->reply to the whole reply, or to the frame that finishes. */
static bool read_last_message(struct call *call)
{
    struct str last = buf_str(&call->last);
    if (!call->streaming)
        return reply_finish(&call->reply, last);
    struct str data = sse_data(str_slice(last, 0, sse_frame_length(last, 0)));
    return json_type_of(data) == JSON_OBJECT && reply_read(&call->reply, data, NULL, true);
}

void call_end_with_reply(struct call *call)
{
    struct sample *sample = call->sample;
    sample->refused_since_ns = 0;
    if (call->status == 200)
        rank_served(call->rank);
    if (call->status == 200 && call->llama_native && !translate_from_llama(call))
        return;
    bool readable = call->status == 200 && read_last_message(call);
    if (readable && !call->streaming && !relay_is_from_pinned_worker(call)) {
        call_end_lost(call, HTTP_BROKEN, call->strayed);
        return;
    }
    if (readable)
        spans_read_labels(sample, &call->reply);
    if (readable && call->reply.finish != FINISH_ERROR && (sample->joiner || piece_is_cut(call)))
        piece_end(call);
    else
        pass_as_it_is(call);
}
