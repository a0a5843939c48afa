/*
 * A refused connection or a failing health route is death at once. Silence is not: a busy engine is slow to answer, so
 * it takes several probes in a row with no sign of life, and even then its running requests are left alone until
 * TAILGATE_ENGINE_TIMEOUT has passed.
 */
#include "engines/prober.h"

#include "base/log.h"
#include "engines/adapter_supply.h"
#include "engines/fleet.h"
#include "engines/weights.h"

#include <math.h>

#define MISSES_TO_DIE 3
#define PROMPT_CLOSE_NS (5 * MILLISECOND)
#define PROMPT_CLOSES_HEEDED 8
#define UNWATCHED_NS SECOND /* This is well before an idle connection, whose end would show a restart, is closed. */

/* These two bits of `missing_routes` are for a description in which a route failed. */
#define DESCRIBING_AGAIN (1U << 30)
#define PARTLY_DESCRIBED (1U << 31)

static bool has_version_to_lose(const struct engine *engine)
{
    return engine->fleet->weights->managed || engine->weights->updating || engine->weights->observed ||
           engine->adapters.copies.count;
}

/* What its generations have shown was of a process that may be gone. */
static void forget_conduct(struct engine *engine)
{
    for (uint32_t i = 0; i < engine->rank_count; i++) {
        bench_clear(engine->ranks[i]);
        stall_reset(engine->ranks[i]);
    }
}

static void set_health(struct engine *engine, enum health health, const char *problem)
{
    mem_replace(&engine->problem, problem);
    if (health == engine->health)
        return;
    bool first = engine->health == HEALTH_DETECTING;
    if (first || health == HEALTH_DEAD || engine->health == HEALTH_DEAD)
        forget_conduct(engine);
    engine->health = health;
    engine->health_since_ns = clock_now();
    if (health == HEALTH_DEAD)
        log_warn("%s is dead: %s", engine->url, problem);
    else if (!first || health != HEALTH_ALIVE)
        log_info("%s is %s", engine->url,
                 health == HEALTH_ALIVE    ? "alive"
                 : health == HEALTH_PAUSED ? "paused"
                                           : "asleep");
}

static void missed(struct engine *engine, enum sequence_outcome outcome, const char *problem)
{
    struct prober *prober = &engine->prober;
    if (outcome == SEQUENCE_STARVED)
        return;
    if (outcome == SEQUENCE_LOST)
        prober->misses = engine->heard_ns > prober->began_ns ? 0 : prober->misses + 1;
    if (outcome != SEQUENCE_LOST || prober->misses >= MISSES_TO_DIE) {
        set_health(engine, HEALTH_DEAD, problem);
        prober->described = false;
        weights_on_death(engine, outcome == SEQUENCE_PORT_CLOSED);
        if (engine->source == ENGINE_RECALLED && !engine->retired) /* It belonged to a run that is over. */
            fleet_retire(engine);
    } else if (engine->health == HEALTH_DETECTING) {
        mem_replace(&engine->problem, problem);
    }
}

bool prober_is_resuming(const struct engine *engine)
{
    return clock_now() < engine->prober.resuming_until_ns;
}

static void on_resumed(const struct admin_call *call)
{
    call->engine->prober.resuming_until_ns = 0;
    fleet_changed(call->engine->fleet);
}

/* A pause of ours can outlive its sync: its reply was lost and it landed after the resume, or the resume failed. */
static void end_stray_pause(struct engine *engine)
{
    const struct weights *weights = engine->weights;
    const struct sync_calls *calls = engine->capabilities.kind->sync;
    if (engine->health != HEALTH_PAUSED || !(weights->paused_by_us || weights->stray_pause_ns) || weights->in_doubt ||
        !calls || !calls->resume || admin_call_is_out(engine, calls->resume->target))
        return;
    engine->prober.resuming_until_ns = clock_now() + engine->fleet->options.probe_timeout_ns;
    /* The next probe tries again. A second attempt of this call could land in the midst of an update. */
    admin_call_unawaited(engine, str_from(calls->resume->target), str_from(calls->resume->body), RESEND_NEVER,
                         on_resumed);
}

static void answered(struct engine *engine)
{
    struct prober *prober = &engine->prober;
    prober->misses = 0;
    prober->evicted = engine->suspect = false;
    engine->heard_ns = clock_now();
    set_health(engine, engine->seen.asleep ? HEALTH_ASLEEP : engine->seen.paused ? HEALTH_PAUSED : HEALTH_ALIVE, NULL);
    supply_on_poll(engine);
    weights_on_poll(engine);
    supply_tend(engine);
    end_stray_pause(engine);
    if (engine->source == ENGINE_RECALLED)
        engine->source = ENGINE_ADDED;
}

/* Hands the figures of a poll to the scheduler and the trace. */
static void report_poll(struct engine *engine, uint64_t late_ns, uint32_t missed_polls)
{
    struct fleet *fleet = engine->fleet;
    for (uint32_t i = 0; i < engine->capabilities.ranks; i++) {
        sched_sample(fleet->sched, clock_now(), engine->ranks[i]->replica, &engine->ranks[i]->sample);
        fleet->events->polled(fleet->arg, engine->ranks[i], late_ns, missed_polls);
    }
}

static void end_probe(void *arg, enum sequence_outcome outcome, const char *problem)
{
    struct engine *engine = arg;
    struct prober *prober = &engine->prober;
    bool broke = prober->sequence.broke;
    prober->answered = outcome == SEQUENCE_DONE;
    if (outcome == SEQUENCE_DONE)
        answered(engine);
    else
        missed(engine, outcome, problem);
    prober->core_is_silent = prober->sequence.core_is_silent;
    stall_on_probed(engine, prober->core_is_silent);
    engine_publish(engine);
    if (outcome == SEQUENCE_DONE && prober->for_deadline_ns) {
        report_poll(engine, clock_now() - prober->for_deadline_ns, prober->skipped);
        prober->skipped = 0;
    }
    uint64_t began_ns = prober->began_ns;
    for (struct probe_waiter *first;
         (first = LIST_FIRST_OF(&prober->waiters, struct probe_waiter, link)) && first->since_ns <= began_ns;) {
        prober_cancel(first);
        first->done(first->arg);
    }
    if (outcome == SEQUENCE_LOST && broke && has_version_to_lose(engine))
        prober_suspect(engine);
    if (prober->waiters.count)
        prober_refresh(engine);
}

static void poll_engine(struct engine *engine)
{
    engine->seen = (struct poll_result){0};
    for (uint32_t i = 0; i < engine->rank_count; i++)
        engine->ranks[i]->sample = NO_SAMPLE;
    sequence_run(&engine->prober.sequence, engine->capabilities.kind->poll, NULL, &engine->prober.missing_routes,
                 engine->fleet->options.probe_timeout_ns, end_probe, engine);
}

static void on_identified(void *arg, enum sequence_outcome outcome, const char *problem);

static void on_described(void *arg, enum sequence_outcome outcome, const char *problem)
{
    struct engine *engine = arg;
    if (outcome != SEQUENCE_DONE) {
        end_probe(engine, outcome, problem);
        return;
    }
    bool has_gaps = engine->prober.sequence.passed_over || engine->found.config_withheld;
    if (has_gaps && !(engine->prober.missing_routes & DESCRIBING_AGAIN)) {
        engine->prober.missing_routes |= DESCRIBING_AGAIN;
        on_identified(engine, SEQUENCE_DONE, NULL);
        return;
    }
    problem = engine->fleet->events->described(engine->fleet->arg, engine);
    if (problem) {
        engine->health = engine->moved ? HEALTH_DEAD : engine->health; /* The log is not to say that it has died. */
        end_probe(engine, SEQUENCE_REFUSED, problem);
        return;
    }
    engine_adopt_capabilities(engine);
    fleet_survey(engine->fleet);
    engine->prober.described = true;
    engine->prober.missing_routes = has_gaps ? PARTLY_DESCRIBED : 0;
    poll_engine(engine);
}

static void on_identified(void *arg, enum sequence_outcome outcome, const char *problem)
{
    struct engine *engine = arg;
    if (outcome != SEQUENCE_DONE) {
        end_probe(engine, outcome, problem);
        return;
    }
    if (!engine->found.kind)
        engine->found.kind = &kind_generic;
    sequence_run(&engine->prober.sequence, engine->found.kind->describe, NULL, NULL,
                 DESCRIBE_TIMEOUTS * engine->fleet->options.probe_timeout_ns, on_described, engine);
}

static void probe(struct engine *engine, uint64_t for_deadline_ns)
{
    struct prober *prober = &engine->prober;
    prober->began_ns = clock_now();
    prober->for_deadline_ns = prober->described ? for_deadline_ns : 0;
    if (prober->described) {
        poll_engine(engine);
        return;
    }
    prober->missing_routes &= ~DESCRIBING_AGAIN;
    engine->found = (struct capabilities){.kind = engine->given.kind, .ranks = 1};
    sequence_run(&prober->sequence, identify_steps, NULL, NULL, engine->fleet->options.probe_timeout_ns, on_identified,
                 engine);
}

static void evict_if_silent(struct engine *engine, uint64_t now)
{
    uint64_t timeout_ns = engine->fleet->options.engine_timeout_ns;
    if (engine->health != HEALTH_DEAD || engine->prober.evicted || !timeout_ns || now < engine->heard_ns + timeout_ns)
        return;
    engine->prober.evicted = true;
    fleet_evict(engine, "the engine stopped answering");
}

/* Deadlines stay on their grid. One that finds the last poll unfinished, or is itself late, is skipped and counted. */
static void on_deadline(void *arg)
{
    struct engine *engine = arg;
    struct prober *prober = &engine->prober;
    if (engine->retired && !engine_in_flight(engine) && !engine->refs) {
        prober_stop(engine);
        fleet_drop(engine);
        return;
    }
    uint64_t now = clock_now(), interval = engine->fleet->options.poll_interval_ns;
    uint64_t passed = (now - prober->due_ns) / interval, deadline = prober->due_ns + passed * interval;
    prober->due_ns = deadline + interval;
    if (!prober->staggered) /* Otherwise a large fleet's polls would all fall into one turn of the loop. */
        prober->due_ns -= engine->ranks[0]->replica->id * 13 % 32 * (interval / 40);
    prober->staggered = true;
    timer_at(&prober->timer, prober->due_ns);
    evict_if_silent(engine, now);
    if (engine->weights->updating)
        stall_stand_down(engine);
    bool occupied = prober->sequence.step || engine->weights->updating;
    prober->skipped += prober->described ? (uint32_t)passed + occupied : 0;
    if (!occupied)
        probe(engine, deadline);
}

void prober_suspect(struct engine *engine)
{
    weights_on_lost_contact(engine);
    if (engine->suspect || !engine_is_there(engine) || !engine->prober.timer.due_ns)
        return;
    engine->suspect = true;
    engine_publish(engine);
    if (!engine->weights->updating)
        probe(engine, 0); /* A probe that began earlier proves nothing. */
}

bool prober_is_unwatched(const struct engine *engine)
{
    return engine->weights->updating && clock_now() > engine->heard_ns + UNWATCHED_NS;
}

/* Only once there is a version to lose is this worth a probe. A server that closes after every reply is no news. */
static void on_connection_dropped(void *arg)
{
    struct engine *engine = arg;
    struct prober *prober = &engine->prober;
    prober->prompt_closes = clock_now() < engine->heard_ns + PROMPT_CLOSE_NS ? prober->prompt_closes + 1 : 0;
    if (has_version_to_lose(engine) && prober->prompt_closes <= PROMPT_CLOSES_HEEDED)
        prober_suspect(engine);
}

void prober_start(struct engine *engine)
{
    struct prober *prober = &engine->prober;
    sequence_init(&prober->sequence, engine);
    timer_init(&prober->timer, engine->fleet->base, on_deadline, engine);
    http_origin_watch(engine->origin, on_connection_dropped, engine);
    prober->due_ns = clock_now();
    timer_soon(&prober->timer);
}

void prober_stop(struct engine *engine)
{
    sequence_stop(&engine->prober.sequence);
    timer_stop(&engine->prober.timer);
    forget_conduct(engine);
}

void prober_refresh(struct engine *engine)
{
    if (engine->prober.timer.due_ns && !engine->prober.sequence.step && !engine->weights->updating)
        probe(engine, 0);
}

void prober_await(struct probe_waiter *waiter, struct engine *engine, void (*done)(void *arg), void *arg)
{
    *waiter = (struct probe_waiter){.engine = engine_ref(engine), .since_ns = clock_now(), .done = done, .arg = arg};
    list_append(&engine->prober.waiters, &waiter->link);
    prober_refresh(engine);
}

void prober_fill_gaps(struct engine *engine)
{
    if (!(engine->prober.missing_routes & PARTLY_DESCRIBED) || engine->weights->updating)
        return;
    engine->prober.described = false;
    probe(engine, 0);
}

void prober_cancel(struct probe_waiter *waiter)
{
    if (!waiter->engine)
        return;
    list_remove(&waiter->engine->prober.waiters, &waiter->link);
    engine_unref(waiter->engine);
    waiter->engine = NULL;
}

void prober_interrupt(struct engine *engine)
{
    stall_stand_down(engine);
    sequence_stop(&engine->prober.sequence);
}

void prober_start_over(struct engine *engine, bool process_gone)
{
    engine->health = HEALTH_DETECTING;
    engine->prober.described = false;
    weights_on_death(engine, process_gone);
}

void prober_assume_paused(struct engine *engine, bool paused)
{
    prober_interrupt(engine); /* A probe that is under way may have seen the engine as it was. */
    engine->health = paused ? HEALTH_PAUSED : HEALTH_ALIVE;
}
