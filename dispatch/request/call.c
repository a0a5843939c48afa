#include "dispatch/request/call.h"

#include "base/hash.h"
#include "engines/aborts.h"
#include "engines/weights.h"
#include "protocol/llama_native.h"
#include "protocol/nvext.h"
#include "protocol/rewrite.h"

#include <inttypes.h>
#include <stdlib.h>

/* SGLang refuses a prompt within a few tokens of the context's end, so no cut is made near it. */
#define CONTEXT_MARGIN_TOKENS 16
#define ABORT_MARGIN_TOKENS 512 /* progress is only an estimate */
#define FIRST_BRIDGE_TOKENS 4
#define CUT_AGAIN_NS (500 * MILLISECOND)
#define ABORT_MISSED_NS (2 * SECOND)
#define ABORT_IGNORED_NS (5 * SECOND)
#define MOST_DOUBLINGS 16

static const struct capabilities *facts_of(const struct call *call)
{
    return &call->rank->engine->capabilities;
}

static uint32_t held_tokens(const struct sample *sample)
{
    return sample->joiner ? sample->joiner->held_tokens : 0;
}

/* Whether a call that ends after so many output tokens in all could be continued. */
static bool may_cut_at(const struct call *call, uint64_t output_tokens)
{
    const struct sample *sample = call->sample;
    const struct capabilities *capabilities = facts_of(call);
    uint64_t prompt = sample->job.spec.prompt_tokens, context = capabilities->context_tokens;
    uint32_t most = body_token_limit(&sample->request->body, capabilities);
    const struct route_support *support = &sample->request->daemon->fleet->support[sample->request->body.route];
    if (!sample->job.spec.resumable || support->uncuttable || sample->unjoined || output_tokens >= most)
        return false;
    if (!context)
        return most != NO_TOKEN_LIMIT;
    /* A request that cannot fit is mostly refused, and the client should hear that. */
    bool ends_with_context =
        capabilities->kind->ids_only_natively || sample->request->body.route == ROUTE_VLLM_GENERATE;
    if (most != NO_TOKEN_LIMIT && prompt + most > context && !ends_with_context)
        return false;
    return prompt + output_tokens + CONTEXT_MARGIN_TOKENS < context;
}

static uint32_t choose_limit(struct call *call, uint32_t chunk_tokens)
{
    struct sample *sample = call->sample;
    uint32_t forced = sample->request->daemon->options.cut_every;
    uint32_t limit = forced && chunk_tokens ? MIN(forced, chunk_tokens) : MAX(forced, chunk_tokens);
    bool open = sample->joiner && sample->joiner->text_join.open;
    sample->bridge_tokens = open ? MAX(2 * sample->bridge_tokens, FIRST_BRIDGE_TOKENS) : 0;
    if (open || sample->repeat_tokens) /* the text of a call across an open seam is held back, so keep it short */
        limit = open ? sample->bridge_tokens : sample->repeat_tokens;
    if (limit && !engine_can(call->rank->engine, CAN_SEE_END_AT_LIMIT))
        limit++; /* The last token will be drawn again. */
    return limit && may_cut_at(call, (uint64_t)held_tokens(sample) + limit) ? limit : 0;
}

static bool reply_carries_ids(const struct call *call)
{
    const struct body *body = &call->sample->request->body;
    if (facts_of(call)->kind->behind_dynamo)
        return nvext_asks_for_ids(body);
    return body->route != ROUTE_COMPLETIONS ||
           (json_is_true(body_get(body, BODY_RETURN_IDS)) && !facts_of(call)->kind->ids_only_natively);
}

void call_begin_joining(struct call *call)
{
    struct sample *sample = call->sample;
    const struct body *body = &sample->request->body;
    const struct capabilities *capabilities = facts_of(call);
    if (!sample->joiner)
        sample->joiner = joiner_new(sample->job.spec.prompt_tokens);
    sample->joiner->style = (struct join_style){
        .cumulative = !body->streamed || (body->route == ROUTE_SGLANG_GENERATE && !capabilities->streams_deltas),
        .strip_ids = !reply_carries_ids(call),
        .hides_partial_characters = capabilities->kind->hides_partial_characters,
        .offsets_by_text = body->streamed && !engine_can(call->rank->engine, CAN_OFFSET_BY_TOKENS),
        .nulls_absent = capabilities->kind->nulls_absent_fields,
        .experts_from = engine_can(call->rank->engine, CAN_SKIP_EXPERT_ROWS)
                            ? json_count_or(body_get(body, capabilities->kind->experts_start_field), 0)
                            : 0,
    };
}

/* A call that may have to be made again needs a seed that we know: see repeat_longer() in conclude.c. */
static void plan_llama_seed(struct call *call, struct rewrite *rewrite)
{
    struct sample *sample = call->sample;
    uint32_t fixed = sample->request->daemon->options.cut_seed;
    uint64_t place[] = {sample->job.serial, sample->joiner->held_tokens};
    if (!sample->repeat_tokens)
        sample->repeat_seed =
            (uint32_t)hash_str(fixed ? (struct str){(const char *)place, sizeof place} : str_from(call->id), fixed) >>
            1;
    rewrite->has_seed = call->llama_native || sample->repeat_tokens || fixed;
    rewrite->seed = sample->repeat_seed;
}

/* What has to change for the call to be a piece of the generation. */
static void plan_piece(struct call *call, struct rewrite *rewrite)
{
    struct sample *sample = call->sample;
    const struct body *body = &sample->request->body;
    const struct capabilities *capabilities = facts_of(call);
    bool has_ids = reply_carries_ids(call);
    /* A stream's ids are kept as they pass, so that it can go on if its engine dies. */
    if (!sample->joiner && !call->limit && !(body->streamed && has_ids && may_cut_at(call, 0)))
        return;
    call_begin_joining(call);
    const struct joiner *joiner = sample->joiner;
    uint32_t most = body_token_limit(body, capabilities);
    rewrite->held_ids = buf_str(&joiner->ids);
    rewrite->held_tokens = joiner->held_tokens;
    rewrite->max_tokens = call->limit              ? call->limit
                          : most == NO_TOKEN_LIMIT ? 0
                                                   : MAX(most, joiner->held_tokens + 1) - joiner->held_tokens;
    rewrite->want_ids = !has_ids && !capabilities->kind->ids_only_natively;
    if (joiner->experts.until) {
        rewrite->experts_field = capabilities->kind->experts_start_field;
        rewrite->experts_start = joiner->experts.until;
    }
    call->llama_native = rewrite->llama_native = capabilities->kind->ids_only_natively && call->limit;
    if (capabilities->kind->ids_only_natively)
        plan_llama_seed(call, rewrite);
}

static bool may_span_versions(const struct sample *sample)
{
    return gate_may_span(&sample->request->daemon->sched->gate, &sample->job);
}

/* Held tokens cannot be continued in another dialect; nor on other weights, unless a sync has carried them. */
static bool may_continue_here(const struct call *call)
{
    const struct sample *sample = call->sample;
    const struct placement *last = sample_placement(sample);
    const struct engine *engine = call->rank->engine;
    if (!held_tokens(sample))
        return true;
    bool same_weights = may_span_versions(sample) || sample->version_observed || engine->weights->observed ||
                        strcmp(last->version, engine_version(engine)) == 0;
    return same_weights &&
           engine_kinds_generate_alike(fleet_rank(engine->fleet, last->replica)->engine->capabilities.kind,
                                       engine->capabilities.kind);
}

static bool is_ours(struct str name)
{
    return str_starts_nocase(name, "x-tailgate-") || str_is_nocase(name, "content-type") ||
           str_is_nocase(name, "accept-encoding") || str_is_nocase(name, "authorization") ||
           str_is_nocase(name, "x-data-parallel-rank");
}

/* These, with their older spellings, would choose a worker or a rank at Dynamo's frontend. */
static bool is_ours_or_a_pin(struct str name)
{
    if (!str_starts_nocase(name, "x-") || is_ours(name))
        return is_ours(name);
    name = str_slice(name, strlen(str_starts_nocase(name, "x-dynamo-") ? "x-dynamo-" : "x-"), name.len);
    return str_is_nocase(name, "worker-instance-id") || str_is_nocase(name, "prefill-instance-id") ||
           str_is_nocase(name, "dp-rank") || str_is_nocase(name, "prefill-dp-rank");
}

static void add_headers(const struct call *call, struct buf *lines)
{
    const struct request *request = call->sample->request;
    const struct daemon_options *options = &request->daemon->options;
    buf_add_str(lines, buf_str(&request->daemon->fleet->headers));
    const struct capabilities *capabilities = facts_of(call);
    http_copy_headers(request->message, capabilities->kind->behind_dynamo ? is_ours_or_a_pin : is_ours, lines);
    struct str authorization = http_header(request->message, "authorization");
    if (authorization.ptr && !options->token && !options->fleet.engine_token)
        http_add_header(lines, STR("Authorization"), authorization);
    if (capabilities->kind->behind_dynamo)
        buf_printf(lines, "X-Dynamo-Worker-Instance-Id: %" PRIu64 "\r\n", call->worker_id);
    if (capabilities->kind->behind_dynamo && (capabilities->ranks > 1 || capabilities->first_rank_label))
        buf_printf(lines, "X-Dynamo-Dp-Rank: %u\r\n", capabilities->first_rank_label + call->rank->index);
    if (capabilities->kind->carries_id != ID_IN_HEADER)
        return;
    if (call->own_id)
        http_add_header(lines, STR("X-Request-Id"), str_from(call->id));
    uint32_t first_rank = capabilities->takes_global_ranks ? capabilities->first_rank_label : 0;
    if (capabilities->ranks > 1)
        buf_printf(lines, "X-data-parallel-rank: %u\r\n", first_rank + call->rank->index);
}

static void plan_identity(struct call *call, struct rewrite *rewrite)
{
    const struct sample *sample = call->sample;
    const struct request *request = sample->request;
    const struct body *body = &request->body;
    const struct capabilities *capabilities = facts_of(call);
    if (capabilities->kind->behind_dynamo) {
        call->worker_id = call->rank->engine->worker->id;
        rewrite->name_worker = true;
    } else if (capabilities->kind->carries_id == ID_IN_HEADER) {
        call->own_id = !request_has_client_id(request);
    } else if (capabilities->kind->carries_id == ID_IN_BODY) {
        /* SGLang gives the sequences of a batch ids of its own, and must never see the same one twice. */
        bool first = !sample->placements.len && !sample->index;
        call->own_id = sample->job.spec.width == 1 && (request->split || !body->batched) &&
                       !(first && json_given(body_get(body, BODY_RID)));
        rewrite->rid = call->own_id ? call->id : NULL;
        rewrite->has_rank = capabilities->ranks > 1;
        rewrite->rank = call->rank->index;
    }
}

static void send_call(struct call *call, struct rewrite *rewrite)
{
    const struct sample *sample = call->sample;
    const struct request *request = sample->request;
    rewrite->single = request->split;
    rewrite->prompt = request->split && request->body.batched ? sample->prompt : STR_NONE;
    rewrite->seed_offset = sample->index % request->choices_per_prompt;
    rewrite_body(&request->body, rewrite, &call->splice);

    struct buf *headers = &request->daemon->headers;
    headers->len = 0;
    add_headers(call, headers);
    struct str parts[HTTP_MAX_BODY_PARTS];
    struct http_request http = {
        .method = "POST",
        .target = call->llama_native ? STR(LLAMA_NATIVE_PATH) : request->target,
        .headers = buf_str(headers),
        .body = parts,
        .body_parts = splice_parts(&call->splice, request->body.text, parts, COUNT_OF(parts)),
    };
    call->http = http_call_start(engine_generation_origin(call->rank->engine), &http, &call_handler, call);
}

static void abort_by_id(const struct call *call)
{
    if (call->own_id && facts_of(call)->kind->abort)
        engine_abort(call->rank->engine, call->sample->request->body.route, call->id);
}

void call_abort_again(struct call *call)
{
    struct engine *engine = call->rank->engine;
    uint64_t now = clock_now();
    if (!call->abort_sent_ns || engine->health != HEALTH_ALIVE) /* A paused engine may rightly take no step. */
        call->abort_sent_ns = now;
    if (now - call->abort_sent_ns >= ABORT_MISSED_NS)
        engine_abort_missed(engine);
    call->abort_ignored = call->sample->aborted && now - call->abort_sent_ns >= ABORT_IGNORED_NS;
    if (engine->errands.count <= engine_in_flight(engine) || now == call->abort_sent_ns) /* It keeps up. */
        abort_by_id(call);
}

/* An abort does nothing if it overtakes its call, or reaches another API process. Only a sync is worth many tries. */
static void cut_again(struct call *call)
{
    if (!call->http || call->status || !engine_can(call->rank->engine, CAN_ABORT))
        return;
    if (call->sample->request->daemon->sched->gate.closed || clock_now() < call->abort_sent_ns + ABORT_IGNORED_NS)
        call_abort_again(call);
    timer_after(&call->timer, CUT_AGAIN_NS);
}

static void on_timer(void *arg)
{
    struct call *call = arg;
    if (!call->evicted_because) {
        (call->cut_asked ? cut_again : call_cut)(call);
        return;
    }
    call_stop(call);
    call_end_lost(call, HTTP_TIMED_OUT, call->evicted_because);
}

void call_start(struct sample *sample, uint32_t chunk_tokens)
{
    struct daemon *daemon = sample->request->daemon;
    struct call *call = sample->call = mem_zalloc(sizeof *call);
    call->sample = sample;
    call->rank = fleet_rank(daemon->fleet, sample->job.replica);
    daemon_new_id(daemon, call->id);
    timer_init(&call->timer, daemon->base, on_timer, call);

    const struct engine *engine = call->rank->engine;
    const char *siblings = sample->request->version;
    bool stranded = !may_continue_here(call);
    if (stranded && !sample->request->body.streamed) {
        sample_forfeit_tokens(sample);
        stranded = false;
    }
    stranded |= siblings && !may_span_versions(sample) && !engine->weights->observed &&
                strcmp(siblings, engine_version(engine)) != 0;
    struct rewrite rewrite = {0};
    plan_identity(call, &rewrite);
    sample_call_began(sample, call->rank);
    if (stranded) {
        sample_fail(sample, 502, "weights_lost",
                    "the engines that held the weights of this reply's earlier tokens are gone");
        return;
    }
    call->limit = choose_limit(call, chunk_tokens);
    plan_piece(call, &rewrite);
    send_call(call, &rewrite);
    if (daemon->options.cut_after_ns)
        timer_after(&call->timer, daemon->options.cut_after_ns << MIN(sample->fruitless_cuts, MOST_DOUBLINGS));
}

void call_free(struct call *call)
{
    http_call_cancel(&call->http);
    prober_cancel(&call->probe);
    discovery_cancel(&call->listing);
    timer_stop(&call->timer);
    splice_free(&call->splice);
    buf_free(&call->headers);
    buf_free(&call->last);
    buf_free(&call->trimmed);
    buf_free(&call->engine_spans);
    free(call);
}

void call_stop(struct call *call)
{
    if (!call->http)
        return;
    http_call_cancel(&call->http);
    call->rank->engine->cancelled_ns = clock_now();
    abort_by_id(call);
}

void call_cut(struct call *call)
{
    const struct sample *sample = call->sample;
    uint64_t reach = (uint64_t)job_progress(&sample->job, clock_now()) + ABORT_MARGIN_TOKENS;
    uint32_t context = facts_of(call)->context_tokens;
    bool near_the_end = context && sample->job.spec.prompt_tokens + reach >= context;
    if (!sample->job.spec.abortable || capabilities_why_no_cut_by_abort(facts_of(call)) || !call->own_id ||
        !call->http || call->status || call->cut_asked || near_the_end || !may_cut_at(call, held_tokens(sample)))
        return;
    call->cut_asked = true;
    call_abort_again(call);
    if (!call->evicted_because)
        timer_after(&call->timer, CUT_AGAIN_NS);
}

void call_evict(struct call *call, const char *why)
{
    call->evicted_because = why;
    timer_soon(&call->timer);
}
