/* GET /health, and GET /tailgate/v1/status, which says how things stand, and what any wait is for. */
#include "base/json/write.h"
#include "dispatch/request/call.h"
#include "dispatch/request/holdouts.h"
#include "dispatch/routes/route.h"
#include "net/limits.h"
#include "protocol/whole_reasons.h"
#include "scheduler/withholding.h"

#include <math.h>

#define WAVES_LISTED 16

static double seconds_since(uint64_t then_ns)
{
    return ns_to_seconds(clock_now() - then_ns);
}

static void put_explanation(struct daemon *daemon, struct buf *json)
{
    struct buf text = {0};
    const struct sync *sync = daemon->syncs.sync;
    if (daemon->stage != SERVING)
        buf_add_text(&text, "shutting down: ");
    if (sync)
        buf_printf(&text, "a sync to version %s has been in its %s phase for %.1f s, and holds %zu requests: ",
                   sync->request.version, sync_phase_name(sync->machine.phase), seconds_since(sync->phase_began_ns),
                   daemon->sched->held.count);
    if (sync)
        sync_explain(sync, &text);
    else if (!trainer_explain(&daemon->trainer, &text))
        holdouts_explain(daemon, &text);
    if (usage.waiting_requests)
        buf_printf(&text, "; %zu more requests wait for room in TAILGATE_MAX_MEMORY", usage.waiting_requests);
    if (daemon->pools->waiters.count)
        buf_printf(&text, "; calls that wait for an engine to say which model it serves: %zu",
                   daemon->pools->waiters.count);
    json_put_str(json, "waiting_for", buf_str(&text));
    buf_free(&text);
}

static void put_replica(const struct daemon *daemon, const struct rank_state *rank, struct buf *json)
{
    const struct engine *engine = rank->engine;
    const struct replica *replica = rank->replica;
    json_open_object(json, NULL);
    json_put_text(json, "name", rank->name);
    json_put_text(json, "url", engine->url);
    json_put_text(json, "model", engine->sorted_as ? pool_name(daemon) : NULL);
    json_put_int(json, "rank", rank->index);
    json_put_text(json, "kind", engine->capabilities.kind ? engine->capabilities.kind->name : NULL);
    json_put_text(json, "state", rank_state_name(rank));
    json_put_number(json, "state_seconds", seconds_since(engine->health_since_ns));
    json_put_text(json, "problem", rank_problem(rank));
    json_put_text(json, "version", engine_version(engine));
    json_put_bool(json, "version_observed", engine->weights->observed);
    json_put_int(json, "in_flight", replica->in_flight);
    json_put_int(json, "slots", replica->spec.slots);
    json_put_int(json, "max_in_flight", sched_cap(daemon->sched, replica));
    json_put_int(json, "kv_tokens", (int64_t)replica->spec.kv_tokens);
    json_put_number(json, "kv_usage", replica->sample.kv_usage);
    json_put_number(json, "running", replica->sample.running);
    json_put_number(json, "waiting", replica->sample.waiting);
    json_put_number(json, "steps_per_second", replica->steps_per_second > 0 ? replica->steps_per_second : NAN);
    json_close_object(json);
}

/* The longer of its longest sample's time and the time for all of its work, both at the present pace. */
static double seconds_left(const struct sched *sched, const struct wave *wave)
{
    double tokens = 0, longest_seconds = 0, longest_waiting = 0, throughput = 0;
    uint64_t now = clock_now();
    LIST_FOR_EACH (group, &wave->groups, struct group, link) {
        const struct job *waiting = LIST_FIRST_OF(&group->waiting, struct job, sibling_link);
        double each = waiting ? sched_predict(sched, waiting).tokens : 0;
        tokens += each * (double)group->waiting.count;
        longest_waiting = fmax(longest_waiting, each);
        LIST_FOR_EACH (job, &group->running, struct job, sibling_link) {
            /* One that has outrun its prediction is given a quarter as much again. */
            double made = job_progress(job, now), pace = job->replica->steps_per_second;
            double left = fmin(fmax(sched_predict(sched, job).tokens - made, made / 4), job->spec.max_tokens - made);
            tokens += left;
            throughput += pace;
            longest_seconds = pace > 0 ? fmax(longest_seconds, left / pace) : longest_seconds;
        }
    }
    return throughput > 0
               ? fmax(fmax(longest_seconds, tokens / throughput), longest_waiting * sched->running / throughput)
               : NAN;
}

static void put_whole(const struct whole_counts *whole, uint64_t arrived, struct buf *json)
{
    json_put_number(json, "whole_share", (double)whole->samples / (double)MAX(arrived, 1));
    json_open_array(json, "whole");
    VEC_FOR_EACH (reason, &whole->reasons) {
        json_open_object(json, NULL);
        json_put_text(json, "because", reason->because);
        json_put_int(json, "requests", (int64_t)reason->samples);
        json_put_number(json, "share", (double)reason->samples / (double)arrived);
        json_put_text(json, "remedy", whole_reason_remedy(str_from(reason->because)));
        json_close_object(json);
    }
    json_close_array(json);
}

static void put_waves(const struct daemon *daemon, struct buf *json)
{
    size_t count = 0;
    json_open_array(json, "waves");
    LIST_FOR_EACH (wave, &daemon->sched->waves.lists[WAVE_ACTIVE], struct wave, link) {
        if (count++ == WAVES_LISTED)
            break;
        json_open_object(json, NULL);
        json_put_text(json, "wave", wave->name);
        json_put_int(json, "requests", wave->stats.arrived);
        json_put_int(json, "ended", wave->stats.ended);
        json_put_number(json, "seconds", seconds_since(wave->stats.began_ns));
        json_put_number(json, "estimated_seconds_left", seconds_left(daemon->sched, wave));
        put_whole(&wave->stats.whole, wave->stats.arrived, json);
        json_close_object(json);
    }
    json_close_array(json);
}

static void put_episodes(const struct daemon *daemon, struct buf *json)
{
    const struct sched *sched = daemon->sched;
    const struct turn_forecast *turns = &sched->waves.episodes.forecast;
    const struct job *oldest = withholding_oldest(sched);
    struct buf why = {0};
    if (oldest)
        sched->policy->explain_withholding(sched, clock_now(), &why);
    json_open_object(json, "episodes");
    json_put_int(json, "withheld", sched->withheld);
    json_put_text(json, "withheld_because", oldest ? buf_text(&why) : NULL);
    json_put_number(json, "longest_withheld_seconds", oldest ? seconds_since(oldest->arrived_ns) : NAN);
    json_put_number(json, "hold_limit_seconds", ns_to_seconds(sched->options.max_withhold_ns));
    json_put_int(json, "holds_that_met_the_limit", (int64_t)sched->overlong_holds);
    json_put_number(json, "return_share", turns->return_share);
    json_put_number(json, "tool_seconds", turns->return_share > 0 ? turns->tool_seconds : NAN);
    json_close_object(json);
    buf_free(&why);
}

static void put_oldest(const struct daemon *daemon, struct buf *json)
{
    const struct sample *oldest[OLDEST_LISTED];
    json_open_array(json, "oldest_running");
    for (size_t i = 0, count = holdouts_find_oldest(daemon, oldest); i < count; i++) {
        const struct job *job = &oldest[i]->job;
        json_open_object(json, NULL);
        json_put_text(json, "id", oldest[i]->request->id);
        json_put_text(json, "wave", job->group->wave->name);
        json_put_text(json, "group", job->group->name);
        json_put_text(json, "replica", oldest[i]->call->rank->name);
        json_put_number(json, "seconds", seconds_since(job->first_sent_ns));
        json_put_int(json, "estimated_tokens", (int64_t)job_progress(job, clock_now()));
        json_put_int(json, "predicted_tokens", (int64_t)job->prediction.tokens);
        json_close_object(json);
    }
    json_close_array(json);
}

static void put_sync(const struct daemon *daemon, struct buf *json)
{
    const struct sync *sync = daemon->syncs.sync;
    json_put_raw(json, "last_sync", daemon->last_sync.len ? buf_str(&daemon->last_sync) : STR("null"));
    if (!sync) {
        json_put_text(json, "sync", NULL);
        return;
    }
    json_open_object(json, "sync");
    json_put_text(json, "version", sync->request.version);
    json_put_text(json, "method", sync_method_name((int)sync->request.method));
    json_put_text(json, "mode", sync_mode_name((int)sync->request.mode));
    json_put_text(json, "phase", sync_phase_name(sync->machine.phase));
    json_put_number(json, "seconds", seconds_since(sync->began_ns));
    json_put_int(json, "held", (int64_t)daemon->sched->held.count);
    json_open_array(json, "awaiting");
    for (size_t i = 0; i < sync->machine.count; i++)
        if (sync->machine.members[i].awaited)
            json_put_text(json, NULL, sync->participants[i].engine->url);
    buf_add_text(json, "]}");
}

static void put_stores(const struct daemon *daemon, struct buf *json)
{
    const struct store_status *store = &daemon->tracer.store->status;
    json_open_object(json, "traces");
    json_put_text(json, "store", store->kind);
    json_put_int(json, "written", (int64_t)store->written);
    json_put_int(json, "dropped", (int64_t)store->dropped);
    json_put_int(json, "buffered_bytes", (int64_t)store->buffered_bytes);
    json_put_text(json, "problem", store->problem);
    json_close_object(json);
    json_put_int(json, "history_prompts", (int64_t)daemon->pools->all[0]->history.by_age.count);
    json_put_text(json, "state_problem", daemon->fleet->saving.problem);
    json_put_text(json, "discovery_problem", fleet_discovery_problem(daemon->fleet));
}

static void put_memory(struct buf *json)
{
    json_open_object(json, "memory");
    json_put_int(json, "limit_bytes", (int64_t)usage.limits.max_memory);
    json_put_int(json, "used_bytes", (int64_t)memory_in_use());
    json_put_int(json, "request_bytes", (int64_t)usage.request_bytes);
    json_put_int(json, "spilled_bytes", (int64_t)usage.spilled_bytes);
    json_put_int(json, "unread_bytes", (int64_t)usage.unread_bytes);
    json_put_int(json, "waiting_requests", (int64_t)usage.waiting_requests);
    json_put_text(json, "problem", memory_is_plentiful(0) ? NULL : usage.spill_problem);
    json_close_object(json);
}

static void health_route(struct daemon *daemon, struct http_exchange *exchange)
{
    if (!daemon_refuses_work(daemon, exchange))
        http_reply(exchange, 200, HTTP_JSON, STR("{\"status\":\"ok\"}"));
}

static void put_headline(struct daemon *daemon, struct buf *json)
{
    const struct sched *sched = daemon->sched;
    json_put_text(json, "model", pool_name(daemon));
    json_put_text(json, "version", daemon->fleet->weights->version);
    json_put_text(json, "admission",
                  (sched->gate.closed && !sched->gate.released) || daemon->stage != SERVING ? "closed" : "open");
    json_put_int(json, "queued", (int64_t)(sched->queued + sched->held.count));
    json_put_int(json, "in_flight", (int64_t)sched->in_flight);
    put_explanation(daemon, json);
}

static void put_models(const struct pools *pools, struct buf *json)
{
    json_open_array(json, "models");
    FOR_EACH_POOL (pool, pools) {
        if (!pool_is_in_use(pool))
            continue;
        json_open_object(json, NULL);
        put_headline(pool, json);
        json_put_bool(json, "trained", pool == pools_trained(pools));
        json_open_array(json, "names");
        VEC_FOR_EACH (name, &pool->fleet->names)
            json_put_text(json, NULL, *name);
        buf_add_text(json, "]}");
    }
    json_close_array(json);
}

static void put_replicas(const struct daemon *daemon, struct buf *json)
{
    FOR_EACH_ENGINE (engine, daemon->fleet)
        for (uint32_t rank = 0; !engine->moved && rank < engine->capabilities.ranks; rank++)
            put_replica(daemon, engine->ranks[rank], json);
}

static void status_route(struct daemon *daemon, struct http_exchange *exchange)
{
    const struct sched *sched = daemon->sched;
    struct buf json = {0};
    char *named = pool_choice_named(http_request_of(exchange));
    json_open_object(&json, NULL);
    put_headline(daemon, &json);
    json_put_text(&json, "policy", sched->policy->name);
    json_put_text(&json, "release", TAILGATE_RELEASE);
    json_put_number(&json, "uptime_seconds", seconds_since(daemon->started_ns));
    json_open_array(&json, "replicas");
    FOR_EACH_POOL (pool, daemon->pools)
        if (!named || pool == daemon)
            put_replicas(pool, &json);
    json_close_array(&json);
    free(named);
    put_models(daemon->pools, &json);
    put_waves(daemon, &json);
    put_whole(&daemon->counters.whole, daemon->counters.arrived, &json);
    put_episodes(daemon, &json);
    put_oldest(daemon, &json);
    put_sync(daemon, &json);
    trainer_describe(&daemon->trainer, &json);
    json_put_number(&json, "clients_leave_after_seconds",
                    daemon->departures.warned_age_ns ? ns_to_seconds(daemon->departures.warned_age_ns) : NAN);
    put_memory(&json);
    put_stores(daemon, &json);
    json_close_object(&json);
    http_reply_json(exchange, 200, &json);
}

const struct route_entry health_routes[] = {{"GET", "/health", .serve = health_route}, {0}};
const struct route_entry status_routes[] = {{"GET", "/tailgate/v1/status", .serve = status_route}, {0}};
