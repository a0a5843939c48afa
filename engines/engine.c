#include "engines/engine.h"

#include "base/log.h"
#include "engines/aborts.h"
#include "engines/dynamo/discovery.h"
#include "engines/prober.h"

#include <stdio.h>
#include <stdlib.h>

#define FIRST_BACKOFF_NS (25 * MILLISECOND)
#define LAST_BACKOFF_NS (2 * SECOND)
#define LONGEST_RETRY_AFTER_NS (30 * SECOND)

static void on_rested(void *arg)
{
    engine_publish(((struct rank_state *)arg)->engine);
}

static void add_rank(struct engine *engine)
{
    struct rank_state *rank = mem_zalloc(sizeof *rank);
    *rank = (struct rank_state){.engine = engine, .index = engine->rank_count, .name = mem_strdup(engine->url)};
    timer_init(&rank->rest, engine->fleet->base, on_rested, rank);
    fleet_add_rank(engine->fleet, rank);
    engine->ranks = mem_resize(engine->ranks, ++engine->rank_count * sizeof(struct rank_state *));
    engine->ranks[rank->index] = rank;
}

static void decode_option(struct str value, char **owned)
{
    struct buf text = {0};
    url_decode(value, true, &text);
    mem_replace(owned, value.ptr ? buf_text(&text) : NULL);
    buf_free(&text);
}

void engine_configure(struct engine *engine, struct str entry)
{
    struct error checked_already;
    free(engine->entry);
    engine->entry = str_dup(entry);
    engine_url_parse(str_from(engine->entry), &engine->given, &checked_already);
    if (engine->worker)
        engine->given.kind = engine->worker->kind;
    decode_option(engine->given.model, &engine->model);
    decode_option(engine->given.deployment, &engine->deployment);
    engine->prober.described = false;
}

struct engine *engine_new(struct fleet *fleet, struct str entry)
{
    struct engine *engine = mem_zalloc(sizeof *engine);
    *engine = (struct engine){.fleet = fleet, .capabilities.ranks = 1, .weights = mem_zalloc(sizeof(struct weights))};
    engine_configure(engine, entry);
    engine->url = engine_url_name(&engine->given);
    engine->origin = http_origin_new(fleet->base, &engine->given.http);
    engine->health_since_ns = engine->heard_ns = clock_now();
    engine->weights->lost_contact = engine->weights->was_dead = true;
    add_rank(engine);
    errands_start(engine);
    prober_start(engine);
    return engine;
}

struct http_origin *engine_generation_origin(const struct engine *engine)
{
    return engine->worker ? engine->fleet->discovery->frontend.origin : engine->origin;
}

uint32_t engine_in_flight(const struct engine *engine)
{
    uint32_t in_flight = 0;
    for (uint32_t i = 0; i < engine->rank_count; i++)
        in_flight += engine->ranks[i]->replica->in_flight;
    return in_flight;
}

void engine_free(struct engine *engine)
{
    prober_stop(engine);
    errands_stop(engine);
    http_origin_free(engine->origin);
    for (uint32_t i = 0; i < engine->rank_count; i++) {
        timer_stop(&engine->ranks[i]->rest);
        free(engine->ranks[i]->name);
        free(engine->ranks[i]);
    }
    buf_free(&engine->models);
    void *owned[] = {engine->ranks,
                     engine->url,
                     engine->model,
                     engine->model_file,
                     engine->build,
                     engine->problem,
                     engine->weights->version,
                     engine->weights->stamp,
                     engine->entry,
                     engine->deployment,
                     engine->weights->group.name,
                     engine->weights};
    for (size_t i = 0; i < COUNT_OF(owned); i++)
        free(owned[i]);
    free(engine);
}

const char *rank_state_name(const struct rank_state *rank)
{
    static const char *const by_health[] = {"detecting", "ready", "paused", "asleep", "dead"};
    const struct engine *engine = rank->engine;
    if (engine->weights->updating)
        return "updating";
    if (engine->weights->fence && engine->health != HEALTH_DEAD && engine->health != HEALTH_DETECTING)
        return "fenced";
    if ((engine->draining || engine->retired) && engine->health == HEALTH_ALIVE)
        return "draining";
    if (engine->health == HEALTH_ALIVE && discovery_obstacle(engine))
        return "dead";
    if (engine->health == HEALTH_ALIVE && (engine->suspect || engine->prober.misses || rank->rest.due_ns))
        return "busy";
    return by_health[engine->health];
}

const char *engine_problem(const struct engine *engine)
{
    if (engine->weights->updating)
        return "a sync is updating it";
    if (engine->health == HEALTH_DEAD || engine->health == HEALTH_DETECTING)
        return engine->problem ? engine->problem : "it has not answered yet";
    if (engine->weights->fence)
        return engine->weights->fence;
    if (engine->health != HEALTH_ALIVE)
        return engine->health == HEALTH_PAUSED ? engine->capabilities.kind->paused_text
                                               : "someone else put it to sleep";
    if (engine->retired || engine->draining)
        return engine->retired ? "it is being removed" : "an operator has drained it";
    return discovery_obstacle(engine);
}

void engine_publish(struct engine *engine)
{
    const struct capabilities *capabilities = &engine->capabilities;
    uint64_t now = clock_now();
    bool cuts_by_abort = !capabilities_why_no_cut_by_abort(capabilities);
    for (uint32_t i = 0; i < engine->rank_count; i++) {
        struct rank_state *rank = engine->ranks[i];
        enum availability availability = engine_problem(engine) || i >= capabilities->ranks ? REPLICA_DOWN
                                         : engine->suspect || rank->rest.due_ns             ? REPLICA_RESTING
                                                                                            : REPLICA_OPEN;
        struct replica_spec spec = {.availability = availability,
                                    .lanes = capabilities->kind ? capabilities->kind->routes : 0,
                                    .slots = capabilities->slots ? capabilities->slots : DEFAULT_SLOTS,
                                    .kv_tokens = capabilities->kv_tokens,
                                    .can_abort = cuts_by_abort && !engine_aborts_may_miss(engine),
                                    .can_recall = cuts_by_abort};
        sched_set_replica(engine->fleet->sched, now, rank->replica, spec);
    }
    fleet_changed(engine->fleet);
}

void engine_adopt_capabilities(struct engine *engine)
{
    struct capabilities *capabilities = &engine->capabilities;
    struct capabilities before = *capabilities;
    *capabilities = engine->found;
    capabilities->slots = engine->given.slots ? engine->given.slots : capabilities->slots;
    capabilities->ranks = engine->given.ranks ? engine->given.ranks : capabilities->ranks;
    capabilities->kv_tokens = engine->given.kv_tokens ? engine->given.kv_tokens : capabilities->kv_tokens;
    discovery_complete_capabilities(engine);
    capabilities_settle(capabilities);
    while (engine->rank_count < capabilities->ranks)
        add_rank(engine);
    for (uint32_t i = 0; i < capabilities->ranks; i++) {
        free(engine->ranks[i]->name);
        engine->ranks[i]->name =
            capabilities->ranks > 1 ? mem_printf("%s#%u", engine->url, i) : mem_strdup(engine->url);
    }
    fleet_survey(engine->fleet);
    if (before.kind == capabilities->kind && before.ranks == capabilities->ranks && before.slots == capabilities->slots)
        return;
    log_info("%s is %s: %u replica%s, each with %u slots%s and %llu KV tokens%s", engine->url, capabilities->kind->name,
             capabilities->ranks, capabilities->ranks > 1 ? "s" : "",
             capabilities->slots ? capabilities->slots : DEFAULT_SLOTS,
             capabilities->slots ? "" : " (assumed; add ?slots=N to its URL)",
             (unsigned long long)capabilities->kv_tokens, capabilities->kv_tokens ? "" : " (unknown)");
}

void engine_set_models(struct engine *engine, struct str models)
{
    engine->models.len = 0;
    buf_add_str(&engine->models, models);
}

void stamp_from_json(struct str value, char stamp[STAMP_BYTES])
{
    struct buf decoded = {0}, printable = {0};
    if (!json_decode(value, &decoded) && json_type_of(value) == JSON_NUMBER)
        buf_add_str(&decoded, value);
    buf_add_printable(&printable, buf_str(&decoded));
    snprintf(stamp, STAMP_BYTES, "%s", buf_text(&printable));
    buf_free(&decoded);
    buf_free(&printable);
}

void engine_see_release(struct engine *engine, struct str release)
{
    char text[STAMP_BYTES];
    stamp_from_json(release, text);
    snprintf(engine->found.release, RELEASE_BYTES, "%.*s", RELEASE_BYTES - 1, text);
}

void engine_see_stamp(struct engine *engine, struct str stamp)
{
    stamp_from_json(stamp, engine->seen.stamp);
}

struct http_request engine_admin_request(const struct engine *engine, const struct admin_message *call)
{
    return (struct http_request){.method = call->body.len ? "POST" : "GET",
                                 .target = buf_str(&call->target),
                                 .headers = buf_str(&engine->fleet->headers),
                                 .body_parts = 1};
}

void rank_push_back(struct rank_state *rank, uint64_t retry_after_ns)
{
    if (rank->rest.due_ns) /* the other refusals of the same burst */
        return;
    rank->backoff_ns = MIN(MAX(2 * rank->backoff_ns, FIRST_BACKOFF_NS), LAST_BACKOFF_NS);
    timer_after(&rank->rest, MAX(rank->backoff_ns, MIN(retry_after_ns, LONGEST_RETRY_AFTER_NS)));
    engine_publish(rank->engine);
}

void rank_served(struct rank_state *rank)
{
    rank->backoff_ns = 0;
    rank->engine->heard_ns = rank->served_ns = clock_now();
}
