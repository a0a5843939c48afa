#include "engines/fleet.h"

#include "base/log.h"
#include "engines/allowlist.h"
#include "engines/dynamo/discovery.h"
#include "engines/fleet_state.h"
#include "engines/prober.h"
#include "engines/weights.h"

#include <stdlib.h>
#include <unistd.h>

#define ENGINES_EXPLAINED 4

static void enlist(struct fleet *fleet, struct engine *engine)
{
    fleet->engines = mem_resize(fleet->engines, (fleet->engine_count + 1) * sizeof(struct engine *));
    fleet->engines[fleet->engine_count++] = engine;
}

static void add_engines(struct fleet *fleet)
{
    for (struct str rest = str_from(fleet->options.urls), entry; engine_urls_next(&rest, &entry);)
        enlist(fleet, engine_new(fleet, entry));
    if (fleet->options.dynamo.url)
        fleet->discovery = discovery_new(fleet);
    else if (!fleet->engine_count)
        log_warn("there are no engines yet: set TAILGATE_ENGINES, or add them through a route");
}

static size_t index_of(struct engine *const *engines, size_t count, struct str url)
{
    size_t i = 0;
    while (i < count && !str_is(url, engines[i]->url))
        i++;
    return i;
}

struct engine *fleet_find(const struct fleet *fleet, struct str url)
{
    struct engine_url parsed;
    struct error ignored;
    if (!engine_url_parse(url, &parsed, &ignored))
        return NULL;
    char *name = engine_url_name(&parsed);
    size_t i = index_of(fleet->engines, fleet->engine_count, str_from(name));
    free(name);
    return i < fleet->engine_count && !fleet->engines[i]->retired ? fleet->engines[i] : NULL;
}

bool fleet_allows(const struct fleet *fleet, const char *host, struct error *error)
{
    bool allowed = host_is_loopback(host) || allowlist_has(fleet->options.allowed_hosts, host);
    for (struct str rest = str_from(fleet->options.urls), entry; !allowed && engine_urls_next(&rest, &entry);) {
        struct engine_url url;
        allowed = engine_url_parse(entry, &url, error) && strcasecmp(url.http.endpoint.host, host) == 0;
    }
    return allowed || FAIL(error, "the host %s is not allowed: add it, or its range, to TAILGATE_ALLOWED_HOSTS", host);
}

/* The same URL may come back many times in a long run. */
static struct engine *revive(struct fleet *fleet, const char *url)
{
    struct engine **departed = (struct engine **)fleet->departed.ptr;
    size_t count = fleet->departed.len / sizeof(struct engine *), i = index_of(departed, count, str_from(url));
    if (i == count)
        return NULL;
    struct engine *engine = departed[i];
    departed[i] = departed[count - 1];
    fleet->departed.len -= sizeof(struct engine *);
    engine->health = HEALTH_DETECTING;
    engine->heard_ns = clock_now();
    engine->prober.described = false;
    weights_on_death(engine, false); /* nobody has been watching it */
    prober_start(engine);
    return engine;
}

struct engine *fleet_add(struct fleet *fleet, struct str entry)
{
    struct engine_url parsed;
    struct error checked_already;
    engine_url_parse(entry, &parsed, &checked_already);
    char *url = engine_url_name(&parsed);
    size_t i = index_of(fleet->engines, fleet->engine_count, str_from(url));
    struct engine *engine = i < fleet->engine_count ? fleet->engines[i] : revive(fleet, url);
    free(url);
    if (!engine) {
        engine = engine_new(fleet, entry);
        engine->source = ENGINE_ADDED;
    } else if (parsed.http.query.len && !engine->weights->updating) {
        prober_interrupt(engine);
        engine_configure(engine, entry);
    }
    if (i == fleet->engine_count)
        enlist(fleet, engine);
    engine->draining = engine->retired = false;
    weights_judge(engine);
    engine_publish(engine);
    return engine;
}

void fleet_retire(struct engine *engine)
{
    engine->retired = true;
    engine_publish(engine);
    fleet_save(engine->fleet);
}

void fleet_drop(struct engine *engine)
{
    struct fleet *fleet = engine->fleet;
    size_t i = index_of(fleet->engines, fleet->engine_count, str_from(engine->url));
    memmove(&fleet->engines[i], &fleet->engines[i + 1], (--fleet->engine_count - i) * sizeof(struct engine *));
    buf_add(&fleet->departed, &engine, sizeof(struct engine *));
    prober_stop(engine);
    fleet_survey(fleet);
    log_info("%s has left the fleet", engine->url);
}

static void release(struct fleet *fleet)
{
    worker_free(fleet->disk);
    discovery_free(fleet->discovery);
    for (size_t i = 0; i < fleet->engine_count; i++)
        engine_free(fleet->engines[i]);
    for (size_t i = 0; i < fleet->departed.len / sizeof(struct engine *); i++)
        engine_free(((struct engine **)fleet->departed.ptr)[i]);
    buf_free(&fleet->departed);
    if (fleet->lock_fd >= 0)
        close(fleet->lock_fd);
    buf_free(&fleet->headers);
    void *owned[] = {fleet->engines,    fleet->ranks,          fleet->weights->version, fleet->weights->path,
                     fleet->state_path, fleet->saving.problem, fleet->weights};
    for (size_t i = 0; i < COUNT_OF(owned); i++)
        free(owned[i]);
    free(fleet);
}

void fleet_put_headers(const struct fleet_options *options, struct buf *lines)
{
    buf_add_text(lines, "Content-Type: application/json\r\n");
    if (options->engine_token)
        buf_printf(lines, "Authorization: Bearer %s\r\n", options->engine_token);
}

struct fleet *fleet_new(struct event_base *base, struct sched *sched, const struct fleet_options *options,
                        const char *state_dir, const struct fleet_events *events, void *arg, struct error *error)
{
    if (!dynamo_options_check(&options->dynamo, options->urls, error))
        return NULL;
    struct fleet *fleet = mem_zalloc(sizeof *fleet);
    *fleet =
        (struct fleet){.base = base, .sched = sched, .options = *options, .events = events, .arg = arg, .lock_fd = -1};
    fleet->weights = mem_zalloc(sizeof *fleet->weights);
    fleet->weights->version = mem_strdup(FIRST_VERSION);
    fleet->disk = worker_new(base);
    fleet_put_headers(options, &fleet->headers);
    add_engines(fleet);
    fleet_survey(fleet);
    if (fleet_state_open(fleet, state_dir, error))
        return fleet;
    release(fleet);
    return NULL;
}

void fleet_free(struct fleet *fleet, bool save)
{
    if (!fleet)
        return;
    if (save)
        fleet_state_close(fleet);
    release(fleet);
}

static bool speaks(const struct engine *engine, enum route route)
{
    return engine->capabilities.kind && engine->capabilities.kind->routes >> route & 1;
}

bool fleet_may_serve(const struct fleet *fleet, enum route route)
{
    bool dynamo_may = fleet->discovery && kind_dynamo.routes >> route & 1;
    for (size_t i = 0; i < fleet->engine_count; i++)
        if ((!fleet->engines[i]->capabilities.kind && !fleet->engines[i]->worker) || speaks(fleet->engines[i], route))
            return true;
    return fleet->discovery ? dynamo_may : !fleet->engine_count;
}

void fleet_explain(const struct fleet *fleet, enum route route, struct buf *out)
{
    size_t count = 0;
    for (size_t i = 0; i < fleet->engine_count; i++) {
        const struct engine *engine = fleet->engines[i];
        if (!engine_problem(engine) || (engine->capabilities.kind && !speaks(engine, route)) ||
            ++count > ENGINES_EXPLAINED)
            continue;
        buf_printf(out, "%s%s is %s (%s)", count > 1 ? "; " : "", engine->url, rank_state_name(engine->ranks[0]),
                   engine_problem(engine));
    }
    if (count > ENGINES_EXPLAINED)
        buf_printf(out, "; and %zu more", count - ENGINES_EXPLAINED);
    if (fleet->discovery && !fleet_may_serve(fleet, route))
        buf_printf(out, "Dynamo's frontend cannot pin %s to a worker: use /v1/completions", route_path(route));
    else if (discovery_problem(fleet))
        buf_printf(out, "%s%s", count ? "; " : "", discovery_problem(fleet));
    else if (!count)
        buf_printf(out, "no engine in TAILGATE_ENGINES serves %s", route_path(route));
}

void fleet_add_rank(struct fleet *fleet, struct rank_state *rank)
{
    rank->replica = sched_add_replica(fleet->sched);
    fleet->ranks = mem_resize(fleet->ranks, (rank->replica->id + 1) * sizeof(struct rank_state *));
    fleet->ranks[rank->replica->id] = rank;
}

void fleet_survey(struct fleet *fleet)
{
    for (int route = 0; route < LANE_COUNT; route++) {
        struct route_support support = {0};
        bool first = true;
        for (size_t i = 0; i < fleet->engine_count; i++) {
            const struct capabilities *capabilities = &fleet->engines[i]->capabilities;
            if (!speaks(fleet->engines[i], (enum route)route))
                continue;
            support.kind =
                first || engine_kinds_generate_alike(support.kind, capabilities->kind) ? capabilities->kind : NULL;
            support.uncuttable = support.uncuttable ? support.uncuttable : capabilities->uncuttable;
            if (!support.uncuttable && route == ROUTE_COMPLETIONS && !(capabilities->can & CAN_RETURN_COMPLETION_IDS))
                support.uncuttable = "the engine's release is not known to give token ids on this route";
            support.default_limit_unknown |= capabilities->default_limit_unknown;
            first = false;
        }
        if (!support.kind || support.kind == &kind_generic)
            support = (struct route_support){.uncuttable = "the engines are unknown, or of different kinds"};
        fleet->support[route] = support;
    }
}

void fleet_changed(struct fleet *fleet)
{
    fleet->events->changed(fleet->arg);
}

void fleet_report_poll(struct engine *engine, uint64_t late_ns, uint32_t missed_polls)
{
    struct fleet *fleet = engine->fleet;
    for (uint32_t i = 0; i < engine->capabilities.ranks; i++) {
        sched_sample(fleet->sched, clock_now(), engine->ranks[i]->replica, &engine->ranks[i]->sample);
        fleet->events->polled(fleet->arg, engine->ranks[i], late_ns, missed_polls);
    }
}

void fleet_evict(struct engine *engine, const char *why)
{
    engine->fleet->events->evict(engine->fleet->arg, engine, why);
}

void fleet_version_observed(struct fleet *fleet, const char *version)
{
    if (fleet->weights->managed || strcmp(version, fleet->weights->version) == 0)
        return;
    mem_replace(&fleet->weights->version, version);
    /* A poll sees the change late. A wave that began since the last poll is already the new version's. */
    const struct wave *current = fleet->sched->waves.current;
    if (current && current->stats.began_ns + fleet->options.poll_interval_ns < clock_now())
        waves_boundary(&fleet->sched->waves);
}

void fleet_forget_version(struct fleet *fleet)
{
    fleet->weights->managed = fleet->weights->may_be_new_run = fleet->weights->version_counted = false;
    mem_replace(&fleet->weights->version, FIRST_VERSION);
    mem_replace(&fleet->weights->path, NULL);
    fleet_save(fleet);
}
