#include "dispatch/request/call.h"

#include "dispatch/request/background.h"
#include "engines/aborts.h"
#include "net/limits.h"
#include "protocol/stop_strings.h"

#include <stdlib.h>

/* SGLang refuses a prompt within a few tokens of the context's end, so no cut is made near it. */
#define CONTEXT_MARGIN_TOKENS 16
#define BRIDGE_MARGIN_TOKENS 8
#define TEMPLATE_TOKENS 256     /* A template may add so many tokens to a prompt of text. */
#define ABORT_MARGIN_TOKENS 512 /* The progress of a call is only an estimate. */
#define CUT_AGAIN_NS (500 * MILLISECOND)
#define ABORT_MISSED_NS (2 * SECOND)
#define ABORT_IGNORED_NS (5 * SECOND)

uint32_t call_token_limit(const struct call *call)
{
    return dialect_token_limit(&call->api->dialect, call->generation.body,
                               call->rank->engine->capabilities.default_max_tokens);
}

/* An engine that stops by itself at the context's end says in a whole reply how long the prompt was. */
static bool stops_text_at_context_end(const struct call *call)
{
    return !call->sample->prompt_is_ids && !call->generation.body->streamed &&
           engine_can(call->rank->engine, CAN_SHORTEN_LIMIT) &&
           (call_token_limit(call) == NO_TOKEN_LIMIT ||
            call_token_limit(call) <= call->rank->engine->capabilities.context_tokens);
}

/* Until an engine has counted a prompt of text, each of its bytes may be a token. */
static uint64_t prompt_at_most(const struct call *call)
{
    const struct sample *sample = call->sample;
    const struct body *body = call->generation.body;
    if (sample_prompt_is_counted(sample) || stops_text_at_context_end(call))
        return sample_prompt_tokens(sample);
    return (body->route == ROUTE_CHAT ? body->text.len : sample->prompt.len) + TEMPLATE_TOKENS;
}

bool call_may_cut_at(const struct call *call, uint64_t output_tokens)
{
    const struct sample *sample = call->sample;
    uint64_t prompt = prompt_at_most(call), context = call->rank->engine->capabilities.context_tokens;
    uint32_t most = call_token_limit(call);
    const struct route_support *support = &sample->request->daemon->fleet->support[sample->request->body.route];
    if (!sample->job.spec.resumable || support->uncuttable || sample->unjoined || output_tokens >= most ||
        route_why_not_resumed(support, sample->needs))
        return false;
    if (!context)
        return most != NO_TOKEN_LIMIT;
    /* A request that cannot fit is mostly refused, and the client should hear that. */
    bool ends_with_context = call->api->stops_at_context_end || sample->request->body.route == ROUTE_VLLM_GENERATE ||
                             stops_text_at_context_end(call);
    if (most != NO_TOKEN_LIMIT && prompt + most > context && !ends_with_context)
        return false;
    uint64_t bridges = stop_strings_longest(body_get(call->generation.body, BODY_STOP));
    return prompt + output_tokens + bridges + CONTEXT_MARGIN_TOKENS < context;
}

bool call_may_bridge(const struct call *call)
{
    uint64_t context = call->rank->engine->capabilities.context_tokens, held = sample_held_tokens(call->sample);
    return !context || engine_can(call->rank->engine, CAN_SHORTEN_LIMIT) || held + 1 >= call_token_limit(call) ||
           sample_prompt_tokens(call->sample) + held + BRIDGE_MARGIN_TOKENS < context;
}

bool call_returns_ids(const struct call *call)
{
    const struct body *body = call->generation.body;
    if (call->api->returns_ids)
        return call->api->returns_ids(body);
    return (body->route < ROUTE_COMPLETIONS && call->sample->prompt_is_ids) ||
           json_is_true(body_get(body, BODY_RETURN_IDS));
}

struct joiner *call_begin_joining(struct call *call)
{
    struct sample *sample = call->sample;
    const struct body *body = &sample->request->body;
    const struct dialect *dialect = &call->api->dialect;
    if (!sample->joiner)
        sample->joiner = joiner_new(sample->job.spec.prompt_tokens);
    sample->joiner->style = (struct join_style){
        .cumulative = !body->streamed ||
                      (body->route == ROUTE_SGLANG_GENERATE && !call->rank->engine->capabilities.streams_deltas),
        .strip_ids = !call_returns_ids(call),
        .keep_prompt_ids = body->cut_rules.wants_prompt_ids && dialect->chat_ids_field == BODY_CHAT_IDS,
        .prompt_is_text = !sample->prompt_is_ids,
        .joins_content = body->route == ROUTE_CHAT && !sample->is_parsed,
        .is_parsed = sample->is_parsed,
        .hides_partial_characters = dialect->hides_partial_characters,
        .offsets_by_text = body->streamed && !engine_can(call->rank->engine, CAN_OFFSET_BY_TOKENS),
        .nulls_absent = dialect->nulls_absent_fields,
        .experts_from = engine_can(call->rank->engine, CAN_SKIP_EXPERT_ROWS)
                            ? json_count_or(body_get(body, dialect->experts_start_field), 0)
                            : 0,
    };
    return sample->joiner;
}

static void abort_by_id(const struct call *call)
{
    if (call->generation.own_id && call->rank->engine->capabilities.kind->abort)
        engine_abort(call->rank->engine, call->sample->request->body.route, call->generation.id);
}

void call_abort_again(struct call *call)
{
    struct engine *engine = call->rank->engine;
    uint64_t now = clock_now();
    if (!call->abort_sent_ns || engine->health != HEALTH_ALIVE) /* A paused engine may rightly take no step. */
        call->abort_sent_ns = now;
    bool takes_ids = call->generation.body->route <= ROUTE_CHAT;
    /* An engine that is only behind with its requests has not answered the later aborts either. */
    if (takes_ids && engine->aborts.answered_ns >= call->abort_sent_ns + ABORT_MISSED_NS)
        engine_abort_missed(engine);
    call->abort_ignored = call->sample->aborted && now - call->abort_sent_ns >= ABORT_IGNORED_NS;
    if (engine->unawaited.count <= engine_in_flight(engine) ||
        now == call->abort_sent_ns) /* Aborts are not piling up. */
        abort_by_id(call);
}

/* An abort does nothing if it overtakes its call, or reaches another API process. Only a sync is worth many tries. */
void call_cut_again(struct call *call)
{
    if (!call->http || call->status || !engine_can(call->rank->engine, CAN_ABORT))
        return;
    if (call->sample->request->daemon->sched->gate.closed || clock_now() < call->abort_sent_ns + ABORT_IGNORED_NS)
        call_abort_again(call);
    timer_after(&call->timer, CUT_AGAIN_NS);
}

void call_free(struct call *call)
{
    list_remove(&call->sample->request->daemon->calls, &call->link);
    if (call->unread)
        list_remove(&call->sample->request->unread, &call->unread_link);
    usage.buffer_bytes -= CALL_BYTES;
    if (call->is_trial)
        bench_on_trial_over(call->rank);
    if (background_cancel(call))
        abort_by_id(call);
    if (call->poll_ns)
        timer_stop(&call->poll_timer);
    free(call->response_id);
    http_call_cancel(&call->http);
    prober_cancel(&call->probe);
    if (call->generation.inquiry)
        call->api->cancel_inquiry(&call->generation);
    timer_stop(&call->timer);
    splice_free(&call->splice);
    buf_free(&call->headers);
    buf_free(&call->last);
    buf_free(&call->trimmed);
    buf_free(&call->detokenised);
    buf_free(&call->engine_spans);
    spool_free(&call->arriving);
    spool_free(&call->last_spool);
    spool_free(&call->trimmed_spool);
    free(call);
}

struct tally call_stop(struct call *call)
{
    if (call && call->http) {
        http_call_cancel(&call->http);
        call->rank->engine->cancelled_ns = clock_now();
        abort_by_id(call);
    }
    return call && call->streaming ? call->tally : (struct tally){0};
}

void call_cut(struct call *call)
{
    const struct sample *sample = call->sample;
    uint64_t reach = (uint64_t)job_progress(&sample->job, clock_now()) + ABORT_MARGIN_TOKENS;
    uint32_t context = call->rank->engine->capabilities.context_tokens;
    bool near_the_end = context && prompt_at_most(call) + reach >= context;
    bool gives_ids = sample->joiner || call_returns_ids(call);
    if (!sample->job.spec.abortable || capabilities_why_no_cut_by_abort(&call->rank->engine->capabilities) ||
        !call->generation.own_id || !call->http || call->status || call->cut_asked || near_the_end || !gives_ids ||
        !call_may_cut_at(call, sample_held_tokens(sample)))
        return;
    call->cut_asked = true;
    call_abort_again(call);
    if (!call->evicted_because)
        timer_after(&call->timer, CUT_AGAIN_NS);
}

void call_set_aside(struct call *call)
{
    spool_settle(&call->last_spool, &call->last);
    spool_settle(&call->trimmed_spool, &call->trimmed);
    sample_settle_joiner(call->sample);
}

void call_take_back(struct call *call)
{
    spool_restore(&call->last_spool, &call->last);
    spool_restore(&call->trimmed_spool, &call->trimmed);
}

void call_set_unread(struct call *call, bool unread)
{
    if (call->unread != unread)
        (unread ? list_append : list_remove)(&call->sample->request->unread, &call->unread_link);
    call->unread = unread;
    if (call->http)
        http_call_set_paused(call->http, unread);
}

void call_evict(struct call *call, const char *why)
{
    call->evicted_because = why;
    timer_soon(&call->timer);
}
