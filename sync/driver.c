#include "sync/driver.h"

#include "base/log.h"
#include "engines/versions.h"
#include "sync/order.h"

#include <stdlib.h>

#define DISK_TIMEOUT_NS (30 * SECOND)

static void begin_phase(struct sync *sync);
static void finish(struct sync *sync);

static struct sync_member *member_of(const struct participant *participant)
{
    return &participant->sync->machine.members[participant - participant->sync->participants];
}

static void next_phase(void *arg)
{
    struct sync *sync = arg;
    timer_stop(&sync->timer);
    sync->phases[sync->phase_count - 1].ended_ns = clock_now();
    sync_machine_advance(&sync->machine);
    if (sync->machine.phase == PHASE_DONE)
        finish(sync);
    else
        begin_phase(sync);
}

static void report(struct participant *participant, enum member_report what, const char *problem)
{
    struct sync *sync = participant->sync;
    if (problem && !participant->error) {
        participant->error = mem_printf("%s: %s", sync_phase_name(sync->machine.phase), problem);
        log_warn("sync to %s: %s: %s", sync->order.version, participant->engine->url, participant->error);
    }
    if (problem && (!sync->error || (what != REPORT_ABSENT && sync->machine.phase == PHASE_CHECK))) {
        free(sync->error);
        sync->error = mem_printf("%s: %s", participant->engine->url, participant->error);
    }
    sync_machine_report(&sync->machine, (size_t)(participant - sync->participants), what);
    if (!sync->machine.awaited)
        timer_soon(&sync->timer);
}

static void on_script_done(void *arg, enum script_outcome outcome, const char *problem)
{
    struct participant *participant = arg;
    struct engine *engine = participant->engine;
    const struct sync *sync = participant->sync;
    struct error mismatch;
    if (outcome == SCRIPT_DONE && sync->machine.phase == PHASE_VERIFY && engine->facts.kind->stamp_is_label &&
        *engine->seen.stamp && strcmp(engine->seen.stamp, sync->order.version) != 0) {
        error_set(&mismatch, "it reports version %s", engine->seen.stamp);
        outcome = SCRIPT_REFUSED;
        problem = mismatch.text;
    }
    if (outcome == SCRIPT_DONE && sync->machine.phase == PHASE_RESUME)
        engine->weights.paused_by_us = false;
    report(participant,
           outcome == SCRIPT_DONE   ? REPORT_OK
           : outcome == SCRIPT_LOST ? REPORT_LOST
                                    : REPORT_FAILED,
           problem);
}

static void run_script(struct participant *participant, enum sync_script which)
{
    struct sync *sync = participant->sync;
    script_run(&participant->script, participant->engine->facts.kind->sync[which], &sync->order, NULL,
               sync->options.phase_timeout_ns, on_script_done, participant);
}

static void on_refreshed(void *arg)
{
    struct participant *participant = arg;
    const struct engine *engine = participant->engine;
    const struct sync *sync = participant->sync;
    /* A router whose model failed to load counts as dead, and a sync is what mends it. */
    bool reachable = engine->health != HEALTH_DEAD || (engine->weights.in_doubt && engine->facts.router);
    if (!reachable || !engine->facts.kind)
        report(participant, REPORT_ABSENT, engine_problem(engine));
    else if (sync->fleet->managed && !engine->version_observed &&
             str_is(str_from(engine_version(engine)), sync->order.version))
        report(participant, REPORT_CURRENT, NULL);
    else if (engine->health == HEALTH_ASLEEP)
        report(participant, REPORT_FAILED, "it is asleep, and has no room for weights: wake it first");
    else if (!engine->facts.kind->sync[SYNC_SCRIPT_TRANSFER])
        report(participant, REPORT_FAILED, "it is of no known kind: add ?kind=vllm, sglang or llama to its URL");
    else
        run_script(participant, SYNC_SCRIPT_CHECK);
}

static void call_engines(struct sync *sync)
{
    enum sync_phase phase = sync->machine.phase;
    for (size_t i = 0; i < sync->machine.count; i++) {
        struct participant *participant = &sync->participants[i];
        if (!member_of(participant)->awaited)
            continue;
        if (phase == PHASE_VERIFY)
            participant->engine->seen.stamp[0] = '\0';
        if (phase == PHASE_CHECK)
            prober_await(&participant->probe, participant->engine, on_refreshed, participant);
        else if (sync->machine.aborted && participant->before.in_doubt) /* it stays paused over its doubtful weights */
            report(participant, REPORT_OK, NULL);
        else
            run_script(participant, (enum sync_script)(SYNC_SCRIPT_PAUSE + (phase - PHASE_PAUSE)));
        participant->was_paused |= phase == PHASE_PAUSE;
    }
    if (!sync->machine.awaited)
        timer_soon(&sync->timer);
}

enum drain { DRAIN_GOES_ON, DRAIN_OVER, DRAIN_STUCK };

/*
 * Requests that wait for weights which no engine holds any more cannot end on them, and do not hold up the drain. Those
 * that only a paused or sleeping engine could finish never will, if whoever stopped it is waiting for this sync.
 */
static enum drain drain_state(const struct sync *sync)
{
    const struct fleet *fleet = sync->fleet;
    bool stuck = false;
    for (size_t i = 0; i < fleet->engine_count; i++) {
        const struct engine *engine = fleet->engines[i];
        bool has_work = false, may_serve = !engine->fence && engine->health != HEALTH_DEAD && engine->facts.kind;
        for (uint32_t rank = 0; rank < engine->rank_count; rank++)
            has_work |= engine->ranks[rank]->replica->in_flight > 0;
        for (int route = 0; may_serve && route < LANE_COUNT; route++)
            has_work |= engine->facts.kind->routes >> route & 1 && queue_oldest(&fleet->sched->lanes[route].queue);
        if (has_work && engine->health != HEALTH_PAUSED && engine->health != HEALTH_ASLEEP)
            return DRAIN_GOES_ON;
        stuck |= has_work;
    }
    return stuck ? DRAIN_STUCK : DRAIN_OVER;
}

static void give_up(struct sync *sync, const char *why)
{
    struct buf error = {0};
    buf_add_text(&error, why);
    if (sync->machine.phase == PHASE_DRAIN)
        sync->events->name_holdouts(sync->arg, &error);
    mem_replace(&sync->error, buf_text(&error));
    buf_free(&error);
    sync_machine_abort(&sync->machine);
}

void sync_poke(struct sync *sync)
{
    enum drain drain = sync->machine.phase == PHASE_DRAIN && !sync->abandoned ? drain_state(sync) : DRAIN_GOES_ON;
    if (drain == DRAIN_STUCK)
        give_up(sync, "earlier requests cannot finish until their engines are resumed: ");
    if (drain != DRAIN_GOES_ON)
        next_phase(sync);
}

/* A phase has ended, or run out of time. A commit that is slow to reach the disk leaves the journal's doubt there. */
static void on_timer(void *arg)
{
    struct sync *sync = arg;
    if (sync->machine.phase == PHASE_DRAIN && drain_state(sync) != DRAIN_OVER)
        give_up(sync, "earlier requests did not finish within TAILGATE_DRAIN_TIMEOUT: ");
    else if (sync->machine.phase == PHASE_JOURNAL)
        give_up(sync, "the state folder's disk did not answer in time");
    fleet_journal(sync->fleet, NULL, NULL);
    next_phase(sync);
}

static void await_disk(struct sync *sync)
{
    timer_after(&sync->timer, MIN(sync->options.phase_timeout_ns, DISK_TIMEOUT_NS));
    fleet_journal(sync->fleet, next_phase, sync);
}

static void begin_drain(struct sync *sync)
{
    sync->closed_at_ns = clock_now();
    gate_close(sync->fleet->sched);
    if (sync->options.drain_timeout_ns)
        timer_after(&sync->timer, sync->options.drain_timeout_ns);
    fleet_changed(sync->fleet);
}

static void write_journal(struct sync *sync)
{
    for (size_t i = 0; i < sync->machine.count; i++) {
        struct participant *participant = &sync->participants[i];
        struct engine *engine = participant->engine;
        if (member_of(participant)->result == MEMBER_CURRENT)
            continue;
        prober_interrupt(engine);
        engine->updating = true; /* an absent one too, which must not come back to serve the old weights meanwhile */
        engine_publish(engine);
        if (member_of(participant)->result == MEMBER_ABSENT)
            continue;
        participant->before = engine->weights;
        engine->weights.in_doubt = true;
        engine->weights.paused_by_us |= engine->facts.kind->sync[SYNC_SCRIPT_PAUSE] && engine->health != HEALTH_PAUSED;
    }
    waves_hurry(&sync->fleet->sched->waves); /* so that they are recorded under the version that they ran on */
    await_disk(sync);
}

static void commit(struct sync *sync)
{
    struct fleet *fleet = sync->fleet;
    enum sync_outcome outcome = sync_machine_outcome(&sync->machine);
    if (outcome == SYNC_COMMITTED || outcome == SYNC_PARTIALLY_COMMITTED) {
        mem_replace(&fleet->version, sync->order.version);
        mem_replace(&fleet->path, sync->order.path);
        fleet->managed = true;
        fleet->may_be_new_run = false;
    }
    for (size_t i = 0; i < sync->machine.count; i++) {
        struct participant *participant = &sync->participants[i];
        struct engine *engine = participant->engine;
        enum member_result result = member_of(participant)->result;
        if (result == MEMBER_UNTOUCHED) {
            engine->weights.in_doubt = participant->before.in_doubt;
            engine->weights.paused_by_us &= participant->before.paused_by_us || participant->was_paused;
        } else if (result == MEMBER_UPDATED) {
            versions_commit(engine, sync->order.version);
        } else if (result == MEMBER_ABSENT && outcome == SYNC_PARTIALLY_COMMITTED) {
            mem_replace(&engine->weights.version, NULL); /* its name may be given to other weights later */
            engine->version_observed = false;
        }
    }
    await_disk(sync);
}

static void reopen(struct sync *sync)
{
    for (size_t i = 0; i < sync->machine.count; i++) {
        struct engine *engine = sync->participants[i].engine;
        if (!engine->updating)
            continue;
        versions_judge(engine);
        engine->updating = false;
        if (sync->participants[i].before.paused_by_us && !engine->weights.paused_by_us)
            engine->health = HEALTH_ALIVE;
        engine_publish(engine);
        if (engine->health != HEALTH_ALIVE || engine->suspect || sync->participants[i].error)
            prober_refresh(engine);
    }
    if (sync->closed_at_ns)
        gate_open(sync->fleet->sched, clock_now(), true);
    fleet_changed(sync->fleet);
}

static void finish(struct sync *sync)
{
    reopen(sync);
    struct buf replicas = {0};
    for (size_t i = 0; i < sync->machine.count; i++) {
        const struct participant *participant = &sync->participants[i];
        const struct engine *engine = participant->engine;
        for (uint32_t rank = 0; rank < engine->facts.ranks; rank++) {
            struct sync_replica_record replica = {engine->ranks[rank]->name,
                                                  member_result_name(member_of(participant)->result),
                                                  engine_version(engine), participant->error};
            buf_add(&replicas, &replica, sizeof replica);
        }
    }
    enum sync_outcome outcome = sync_machine_outcome(&sync->machine);
    struct sync_record record = {
        .version = sync->order.version,
        .previous_version = sync->previous_version,
        .method = SYNC_METHOD,
        .mode = SYNC_MODE,
        .outcome = sync_outcome_name(outcome),
        .error = sync->error || sync->machine.count ? sync->error : "there are no engines",
        .began_ns = sync->began_ns,
        .closed_ns = sync->closed_at_ns ? clock_now() - sync->closed_at_ns : 0,
        .phases = sync->phases,
        .phase_count = sync->phase_count,
        .replicas = (const struct sync_replica_record *)replicas.ptr,
        .replica_count = replicas.len / sizeof(struct sync_replica_record),
    };
    log_write(outcome == SYNC_COMMITTED ? LOG_INFO : LOG_ERROR, "sync to %s: %s after %.3f s%s%s", record.version,
              record.outcome, ns_to_seconds(clock_now() - sync->began_ns), record.error ? ": " : "",
              record.error ? record.error : "");
    sync->events->done(sync->arg, outcome, &record);
    buf_free(&replicas);
    sync_abandon(sync);
    sync_free(sync);
}

static void begin_phase(struct sync *sync)
{
    enum sync_phase phase = sync->machine.phase;
    sync->phases[sync->phase_count++] = (struct sync_phase_record){sync_phase_name(phase), clock_now(), 0};
    if (phase == PHASE_DRAIN)
        begin_drain(sync);
    else if (phase == PHASE_JOURNAL)
        write_journal(sync);
    else if (phase == PHASE_COMMIT)
        commit(sync);
    else
        call_engines(sync);
}

struct sync *sync_start(struct fleet *fleet, const struct sync_options *options, struct sync_order order,
                        const struct sync_events *events, void *arg)
{
    struct sync *sync = mem_zalloc(sizeof *sync);
    *sync = (struct sync){.fleet = fleet, .options = *options, .events = events, .arg = arg, .order = order};
    sync->began_ns = clock_now();
    sync->previous_version = mem_strdup(fleet->version);
    sync->participants = mem_zalloc(fleet->engine_count * sizeof *sync->participants);
    for (size_t i = 0; i < fleet->engine_count; i++) {
        sync->participants[i] = (struct participant){.sync = sync, .engine = fleet->engines[i]};
        script_init(&sync->participants[i].script, fleet->engines[i]);
    }
    timer_init(&sync->timer, fleet->base, on_timer, sync);
    log_info("sync to %s from %s begins", order.version, order.path);
    sync_machine_start(&sync->machine, mem_zalloc(fleet->engine_count * sizeof(struct sync_member)),
                       fleet->engine_count);
    begin_phase(sync);
    return sync;
}

void sync_abandon(struct sync *sync)
{
    sync->abandoned = true;
    fleet_journal(sync->fleet, NULL, NULL);
    timer_stop(&sync->timer);
    for (size_t i = 0; i < sync->machine.count; i++) {
        prober_cancel(&sync->participants[i].probe);
        script_stop(&sync->participants[i].script);
    }
}

void sync_free(struct sync *sync)
{
    for (size_t i = 0; i < sync->machine.count; i++)
        free(sync->participants[i].error);
    sync_order_free(&sync->order);
    free(sync->participants);
    free(sync->machine.members);
    free(sync->previous_version);
    free(sync->error);
    free(sync);
}
