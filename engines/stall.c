#include "engines/stall.h"

#include "base/json/write.h"
#include "base/log.h"
#include "engines/fleet.h"
#include "engines/generation.h"
#include "engines/worker_key.h"

#include <math.h>

#define USUAL_TIMEOUT_NS (120 * SECOND)  /* Stalls are still reported if TAILGATE_ENGINE_TIMEOUT is none. */
#define WARM_UP_TIMEOUTS 2               /* The first token may wait this much longer, for kernels to compile. */
#define PREFILL_NS_PER_TOKEN MILLISECOND /* No GPU is nearly so slow. */
#define LONGEST_RECALL_NS (2 * SECOND)
#define CANARY_REPLY_BYTES MIB

struct canary {
    struct buf text;
    struct http_call *http;
    uint64_t sent_ns;
    uint32_t rises; /* The KV usage has risen so often since. */
};

static void drop_canary(struct stall *stall)
{
    if (!stall->canary)
        return;
    http_call_cancel(&stall->canary->http);
    buf_free(&stall->canary->text);
    free(stall->canary);
    stall->canary = NULL;
}

void stall_reset(struct rank_state *rank)
{
    drop_canary(&rank->stall);
    free(rank->stall.cause);
    rank->stall = (struct stall){.progress_ns = clock_now(), .generated_total = NAN, .kv_usage = NAN};
    rank->engine->frozen = NULL;
}

void stall_stand_down(struct engine *engine)
{
    for (uint32_t i = 0; i < engine->rank_count; i++) {
        drop_canary(&engine->ranks[i]->stall);
        if (!engine->ranks[i]->stall.found)
            engine->ranks[i]->stall.progress_ns = clock_now();
    }
}

/* One rank that hangs keeps every call to the core from being answered, so the whole engine is then of no use. */
static void note_frozen(struct engine *engine, bool core_is_silent)
{
    engine->frozen = NULL;
    for (uint32_t i = 0; core_is_silent && i < engine->capabilities.ranks; i++)
        if (engine->ranks[i]->stall.found)
            engine->frozen = &engine->ranks[i]->stall;
}

static void clear(struct rank_state *rank)
{
    struct stall *stall = &rank->stall;
    stall->progress_ns = clock_now();
    stall->recalled_ns = 0;
    drop_canary(stall);
    if (!stall->found)
        return;
    log_info("%s is no longer stalled", rank->name);
    stall->found = false;
    note_frozen(rank->engine, rank->engine->frozen);
    engine_publish(rank->engine);
}

void stall_on_progress(struct rank_state *rank)
{
    rank->stall.warm = true;
    clear(rank);
}

void stall_on_call_began(struct rank_state *rank)
{
    if (rank->replica->shortest.count == 1 && !rank->stall.canary)
        rank->stall.progress_ns = clock_now();
}

/*
 * A refusal comes from its front end, and says nothing of its core, so that canary counts as unanswered. With any other
 * answer it no longer hangs. If its calls go on failing, the bench sees to that.
 */
static void on_canary_done(void *arg, const struct http_result *result)
{
    struct rank_state *rank = arg;
    rank->stall.canary->http = NULL;
    if (result->outcome != HTTP_REPLIED)
        drop_canary(&rank->stall);
    else if (result->reply->status / 100 != 4)
        clear(rank);
}

static void send_canary(struct rank_state *rank)
{
    static const struct http_call_handler handler = {.done = on_canary_done};
    struct engine *engine = rank->engine;
    struct buf plain = {0}, headers = {0};
    struct str listed = json_get(json_first(json_get(json_parse(buf_str(&engine->models), NULL), "data")), "id");
    buf_add_text(&plain, "{\"prompt\":[1,2],\"max_tokens\":1"); /* SGLang takes [0] for an empty prompt. */
    if (engine->model)
        json_put_text(&plain, "model", engine->model);
    else if (listed.ptr)
        json_put_raw(&plain, "model", listed);
    json_close_object(&plain);

    struct body body;
    body_start(&body, ROUTE_COMPLETIONS);
    body_finish(&body, buf_str(&plain), ERROR_IGNORED);
    struct generation_call call = {.engine = engine, .body = &body, .rank = rank->index, .has_client_id = true};
    struct splice splice = {0};
    buf_add_str(&headers, engine_headers(engine));
    if (engine->capabilities.kind->generation->address)
        engine->capabilities.kind->generation->address(&call, &splice, &headers);

    struct canary *canary = rank->stall.canary = mem_zalloc(sizeof *canary);
    splice_apply(&splice, body.text, &canary->text);
    struct str part = buf_str(&canary->text);
    struct http_request request = {.method = "POST",
                                   .target = str_from(route_path(ROUTE_COMPLETIONS)),
                                   .headers = buf_str(&headers),
                                   .body = &part,
                                   .body_parts = 1,
                                   .max_body = CANARY_REPLY_BYTES,
                                   .fresh = true};
    canary->http = http_call_start(engine_generation_origin(engine), &request, &handler, rank);
    canary->sent_ns = clock_now();
    splice_free(&splice);
    buf_free(&plain);
    buf_free(&headers);
}

/* A stalled engine may still set memory aside for the canary, so with one out, the usage has to rise twice. */
static void read_sample(struct rank_state *rank)
{
    struct stall *stall = &rank->stall;
    const struct replica_sample *sample = &rank->sample;
    bool made_tokens = sample->generated_total > stall->generated_total;
    bool grew = sample->kv_usage > stall->kv_usage && (stall->canary ? ++stall->canary->rises > 1 : !stall->found);
    if (made_tokens)
        stall_on_progress(rank);
    else if (grew)
        clear(rank);
    stall->counts |= made_tokens || (grew && stall->warm);
    stall->generated_total = isnan(sample->generated_total) ? stall->generated_total : sample->generated_total;
    stall->kv_usage = isnan(sample->kv_usage) ? stall->kv_usage : sample->kv_usage;
}

/* No token comes until a prompt has been read whole, nor until a new process has warmed up. */
static uint64_t allowance_ns(const struct rank_state *rank, uint64_t timeout_ns)
{
    uint64_t longest = 0;
    for (size_t i = 0; i < rank->replica->shortest.count; i++) {
        const struct job *job = replica_job(rank->replica, i);
        longest = MAX(longest, (uint64_t)job->spec.prompt_tokens + job->held_tokens);
    }
    return longest * PREFILL_NS_PER_TOKEN + (rank->stall.warm ? 0 : WARM_UP_TIMEOUTS * timeout_ns);
}

static void declare(struct rank_state *rank, const char *evidence)
{
    struct stall *stall = &rank->stall;
    stall->found = true;
    free(stall->cause);
    stall->cause = mem_printf("it makes no progress: %s", evidence);
    log_warn("%s is stalled with %u requests, and has made no progress for %.1f s: %s", rank->name,
             rank->replica->in_flight, ns_to_seconds(clock_now() - stall->progress_ns), evidence);
}

/*
 * Its calls are first asked for the tokens that they have, and then given up. With nowhere else to go they stay for
 * TAILGATE_HOLD_TIMEOUT more, as they would in the queue, since a fleet may be paused in a way that no poll shows.
 */
static void move_work(struct rank_state *rank, uint64_t overdue_ns)
{
    struct fleet *fleet = rank->engine->fleet;
    struct stall *stall = &rank->stall;
    uint64_t now = clock_now(), hold_ns = fleet->sched->options.hold_timeout_ns;
    bool has_refuge = fleet_sound_routes(fleet) & rank->engine->capabilities.kind->routes;
    if (!fleet->options.engine_timeout_ns || !(has_refuge || (hold_ns && overdue_ns >= hold_ns)))
        return;
    if (!stall->recalled_ns) {
        stall->recalled_ns = now;
        fleet->events->recall(fleet->arg, rank, NULL);
    } else if (now >= stall->recalled_ns + MIN(fleet->options.engine_timeout_ns / 4, LONGEST_RECALL_NS)) {
        fleet->events->recall(fleet->arg, rank, "it has stalled");
    }
}

/* The canary goes after a quarter of the timeout, the replica is stalled after half, and its work moves after all. */
static void check(struct rank_state *rank, bool core_is_silent)
{
    struct stall *stall = &rank->stall;
    struct fleet *fleet = rank->engine->fleet;
    const struct replica_sample *sample = &rank->sample;
    uint64_t now = clock_now(), timeout_ns = fleet->options.engine_timeout_ns;
    timeout_ns = timeout_ns ? timeout_ns : USUAL_TIMEOUT_NS;
    bool would_show = !isnan(sample->generated_total) ||
                      (rank->engine->capabilities.kind->usage_shows_progress && !isnan(sample->kv_usage));
    bool refuses_canaries = stall->canary && !stall->canary->http; /* Only requests can show that it has recovered. */
    if ((!stall->found || refuses_canaries) && !core_is_silent && !(rank->replica->in_flight && would_show)) {
        clear(rank);
        return;
    }
    uint64_t quiet_ns = now - stall->progress_ns;
    if (quiet_ns < timeout_ns / 4)
        return;
    if (!stall->found && !core_is_silent && fleet->events->is_unread(fleet->arg, rank)) {
        clear(rank);
        return;
    }
    quiet_ns -= MIN(quiet_ns, allowance_ns(rank, timeout_ns));
    bool has_lost_them = stall->counts && sample->running == 0 && !(sample->waiting > 0) && rank->replica->in_flight;
    if (!stall->canary && !has_lost_them && (stall->found || quiet_ns >= timeout_ns / 4) && !fleet_is_held(fleet))
        send_canary(rank);
    bool canary_is_late = stall->canary && now >= stall->canary->sent_ns + timeout_ns / 4;
    if (!stall->found && quiet_ns >= timeout_ns / 2 && (canary_is_late || has_lost_them))
        declare(rank, core_is_silent  ? "its polls no longer get through to its core"
                      : has_lost_them ? "it says that it runs nothing, and has not answered its calls"
                                      : "it has made no token, not even for a new request");
    if (stall->found && rank->replica->in_flight && quiet_ns >= timeout_ns)
        move_work(rank, quiet_ns - timeout_ns);
}

void stall_on_probed(struct engine *engine, bool core_is_silent)
{
    bool runs = engine->health == HEALTH_ALIVE;
    if (!runs || fleet_is_held(engine->fleet))
        stall_stand_down(engine);
    for (uint32_t i = 0; runs && i < engine->capabilities.ranks; i++) {
        read_sample(engine->ranks[i]);
        check(engine->ranks[i], core_is_silent);
    }
    note_frozen(engine, runs && core_is_silent);
}
