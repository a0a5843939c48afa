#include "dispatch/request/call_end.h"

#include "base/log.h"
#include "protocol/sse.h"

/* The call is freed before the delivery, which therefore takes over the buffers that it needs. */
void call_end_sample(struct call *call, enum finish finish, struct buf *body)
{
    struct buf headers = buf_take(&call->headers), taken = buf_take(body);
    struct delivery delivery = {call->status, buf_str(&headers), call->streaming ? STR_NONE : buf_str(&taken), &taken};
    sample_end(call->sample, finish, call->tally, delivery);
    buf_free(&headers);
    buf_free(&taken);
}

void call_end_as_it_is(struct call *call)
{
    struct str frames = buf_str(&call->last);
    for (size_t length; call->streaming && frames.len; frames = str_slice(frames, length, frames.len)) {
        length = sse_frame_length(frames, 0);
        length = length ? length : frames.len;
        call->sample->request->frame(call->sample, str_slice(frames, 0, length));
    }
    call_end_sample(call, call->status == 200 ? call->tally.finish : FINISH_ERROR, &call->last);
}

/* Tokens that the client has been given cannot be drawn again, so a stream goes on only from their ids. */
static bool can_go_on(const struct call *call)
{
    return !call->relayed || (call->sample->joiner && (call->tally.has_ids || call->tally.has_meta));
}

/* A trial is our risk, and is not held against the request. */
static bool has_retries_left(const struct call *call)
{
    return call->is_trial || call->sample->faults < call->sample->request->daemon->options.retries;
}

static void place_again(struct call *call, enum requeue_cause cause, const char *problem)
{
    struct sample *sample = call->sample;
    bool stale = cause == REQUEUE_REFUSED;
    log_write(stale ? LOG_DEBUG : LOG_INFO, "request %s is placed again: %s: %s", sample->request->id, call->rank->name,
              problem);
    sample->faults += !stale && !call->is_trial;
    sample->redraws++;
    sample_requeue(sample, stale ? "stale_connection" : "lost",
                   sample->joiner ? joiner_break(sample_joiner(sample)) : 0, cause);
}

static void place_again_or_fail(struct call *call, enum requeue_cause cause, const char *problem)
{
    struct error error;
    if (!can_go_on(call)) {
        error_set(&error, "%s failed in the middle of the stream: %s", call->rank->name, problem);
    } else if (cause != REQUEUE_REFUSED && !has_retries_left(call)) {
        error_set(&error, "%u engine calls failed, which is more than TAILGATE_RETRIES; the last, on %s: %s",
                  call->sample->faults + 1, call->rank->name, problem);
    } else {
        place_again(call, cause, problem);
        return;
    }
    sample_fail(call->sample, 502, "engine_failed", error.text);
}

void call_end_lost(struct call *call, enum http_outcome outcome, const char *problem)
{
    struct sample *sample = call->sample;
    struct rank_state *rank = call->rank;
    if (outcome != HTTP_STARVED)
        prober_suspect(rank->engine);
    if (outcome != HTTP_STALE && outcome != HTTP_BROKEN && outcome != HTTP_TIMED_OUT) { /* Nothing was sent. */
        rank_push_back(rank, 0);
        sample_requeue(sample, "refused", 0, REQUEUE_REFUSED);
        return;
    }
    /* Closing just as a pooled connection is reused is ordinary, and one such race is not held against the request. */
    bool stale = outcome == HTTP_STALE && !sample->had_stale_connection;
    sample->had_stale_connection |= stale;
    if (!stale && (!call->evicted_because || rank->stall.found))
        sample_call_failed(sample, problem);
    place_again_or_fail(call, stale ? REQUEUE_REFUSED : rank->stall.found ? REQUEUE_FAILED : REQUEUE_LOST, problem);
}

void call_end_broken(struct call *call, const char *flaw)
{
    struct error problem;
    struct str excerpt = call->streaming ? STR_NONE : str_trim(buf_str(&call->last));
    error_set(&problem, "status 200, but %s%s%.*s", flaw, excerpt.len ? ": " : "", STR_ARG(excerpt));
    sample_call_failed(call->sample, problem.text);
    place_again_or_fail(call, REQUEUE_FAILED, problem.text);
}

static bool mentions(const struct call *call, const char *text)
{
    return text && memmem(buf_str(&call->last).ptr, call->last.len, text, strlen(text));
}

static uint64_t retry_after_ns(const struct http_message *reply)
{
    uint64_t seconds;
    return str_to_u64(http_header(reply, "retry-after"), &seconds) ? MIN(seconds, 3600) * SECOND : 0;
}

static void end_refused(struct call *call, const struct http_message *reply)
{
    /* Drawing again until a sample fits in the engine's time would favour short samples. */
    if (mentions(call, call->api->timed_out_text)) {
        call_end_as_it_is(call);
        return;
    }
    if (mentions(call, call->api->out_of_memory_text)) {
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
        call_end_as_it_is(call);
        return;
    }
    daemon->counters.refusals++;
    rank_push_back(call->rank, retry_after_ns(reply));
    sample_requeue(sample, "refused", 0, REQUEUE_REFUSED);
}

/* A dying engine may answer all its requests with a plain 500. Only its health tells that from a fault of the request.
 */
static void on_probed(void *arg)
{
    struct call *call = arg;
    struct sample *sample = call->sample;
    call_take_back(call);
    if (!call->rank->engine->prober.answered) {
        call_end_lost(call, HTTP_BROKEN, "it answered with a server error, and then failed a probe");
        return;
    }
    struct error problem;
    error_set(&problem, "status %d: %.*s", call->status, STR_ARG(str_trim(buf_str(&call->last))));
    bool has_another = sched_has_untried_replica(sample->request->daemon->sched, &sample->job);
    sample_call_failed(sample, problem.text);
    if (can_go_on(call) && has_retries_left(call) && has_another)
        place_again(call, REQUEUE_FAILED, problem.text);
    else /* The request may well be the cause, so its client gets the engine's own error. */
        call_end_as_it_is(call);
}

static void await_probe(struct call *call)
{
    call_set_aside(call);
    prober_await(&call->probe, call->rank->engine, on_probed, call);
}

static void on_cause_found(struct generation_call *generation, enum error_cause cause)
{
    struct call *call = CONTAINER_OF(generation, struct call, generation);
    struct sample *sample = call->sample;
    if (cause == CAUSE_LOST) {
        call_end_lost(call, HTTP_BROKEN, "the worker has gone");
    } else if (cause == CAUSE_ENGINE) {
        await_probe(call);
    } else if (cause == CAUSE_UNROUTED ||
               (cause == CAUSE_MAYBE_UNROUTED && sample->faults++ < sample->request->daemon->options.retries)) {
        rank_push_back(call->rank, 0);
        sample_requeue(sample, "refused", 0, REQUEUE_REFUSED);
    } else {
        call_end_as_it_is(call);
    }
}

bool call_end_on_error(struct call *call, int status, const struct http_message *reply)
{
    const struct generation_api *api = call->api;
    if ((status == 429 || status == 503 || status == api->overloaded_status) && !call->relayed) {
        end_refused(call, reply);
        return true;
    }
    if (api->inquire && api->inquire(&call->generation, status, call->streaming, buf_str(&call->last), on_cause_found))
        return true;
    if (status >= 500)
        await_probe(call);
    return status >= 500;
}
