#include "engines/fleet.h"

#include "base/log.h"
#include "engines/fleet_state.h"
#include "engines/versions.h"

#include <stdlib.h>
#include <unistd.h>

#define ENGINES_EXPLAINED 4

static void add_engines(struct fleet *fleet)
{
    for (struct str rest = str_from(fleet->options.urls), entry; engine_urls_next(&rest, &entry);) {
        struct engine_url url;
        struct error checked_already;
        if (!engine_url_parse(entry, &url, &checked_already))
            continue;
        fleet->engines = mem_resize(fleet->engines, (fleet->engine_count + 1) * sizeof(struct engine *));
        fleet->engines[fleet->engine_count++] = engine_new(fleet, &url);
    }
    if (!fleet->engine_count)
        log_warn("there are no engines: set TAILGATE_ENGINES");
}

static void release(struct fleet *fleet)
{
    worker_free(fleet->disk);
    for (size_t i = 0; i < fleet->engine_count; i++)
        engine_free(fleet->engines[i]);
    if (fleet->lock_fd >= 0)
        close(fleet->lock_fd);
    buf_free(&fleet->headers);
    void *owned[] = {fleet->engines, fleet->ranks,      fleet->version,
                     fleet->path,    fleet->state_path, fleet->saving.problem};
    for (size_t i = 0; i < COUNT_OF(owned); i++)
        free(owned[i]);
    free(fleet);
}

struct fleet *fleet_new(struct event_base *base, struct sched *sched, const struct fleet_options *options,
                        const char *state_dir, const struct fleet_events *events, void *arg, struct error *error)
{
    struct fleet *fleet = mem_zalloc(sizeof *fleet);
    *fleet =
        (struct fleet){.base = base, .sched = sched, .options = *options, .events = events, .arg = arg, .lock_fd = -1};
    fleet->version = mem_strdup(FIRST_VERSION);
    fleet->disk = worker_new(base);
    buf_add_text(&fleet->headers, "Content-Type: application/json\r\n");
    if (options->engine_token)
        buf_printf(&fleet->headers, "Authorization: Bearer %s\r\n", options->engine_token);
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
    return engine->facts.kind && engine->facts.kind->routes >> route & 1;
}

bool fleet_may_serve(const struct fleet *fleet, enum route route)
{
    for (size_t i = 0; i < fleet->engine_count; i++)
        if (!fleet->engines[i]->facts.kind || speaks(fleet->engines[i], route))
            return true;
    return !fleet->engine_count;
}

void fleet_explain(const struct fleet *fleet, enum route route, struct buf *out)
{
    size_t count = 0;
    for (size_t i = 0; i < fleet->engine_count; i++) {
        const struct engine *engine = fleet->engines[i];
        if (!engine_problem(engine) || (engine->facts.kind && !speaks(engine, route)) || ++count > ENGINES_EXPLAINED)
            continue;
        buf_printf(out, "%s%s is %s (%s)", count > 1 ? "; " : "", engine->url, rank_state_name(engine->ranks[0]),
                   engine_problem(engine));
    }
    if (count > ENGINES_EXPLAINED)
        buf_printf(out, "; and %zu more", count - ENGINES_EXPLAINED);
    if (!count)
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
            const struct facts *facts = &fleet->engines[i]->facts;
            if (!speaks(fleet->engines[i], (enum route)route))
                continue;
            support.kind = first || support.kind == facts->kind ? facts->kind : NULL;
            support.uncuttable = support.uncuttable ? support.uncuttable : facts->uncuttable;
            support.default_limit_unknown |= facts->default_limit_unknown;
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
    for (uint32_t i = 0; i < engine->facts.ranks; i++) {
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
    if (fleet->managed || strcmp(version, fleet->version) == 0)
        return;
    mem_replace(&fleet->version, version);
    /* A poll sees the change late. A wave that began since the last poll is already the new version's. */
    const struct wave *current = fleet->sched->waves.current;
    if (current && current->stats.began_ns + fleet->options.poll_interval_ns < clock_now())
        waves_boundary(&fleet->sched->waves);
}

void fleet_forget_version(struct fleet *fleet)
{
    fleet->managed = fleet->may_be_new_run = false;
    mem_replace(&fleet->version, FIRST_VERSION);
    mem_replace(&fleet->path, NULL);
    fleet_save(fleet);
}
