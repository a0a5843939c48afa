#include "engines/bench.h"

#include "base/backoff.h"
#include "base/log.h"
#include "engines/fleet.h"

#include <math.h>

#define FAILURES_TO_DOUBT 3
#define STRIKES_TO_BENCH 3
#define STRIKE_WEAR 0.8 /* With this, a replica is benched in the end if it fails more than a third of its calls. */
#define FIRST_BACKOFF_NS SECOND
#define LAST_BACKOFF_NS (60 * SECOND)

/* A trial has passed once it has run this many times as long as any failure took, since one sample can take an hour. */
#define SURVIVAL_FACTOR 4

bool bench_keeps_out(const struct bench *bench)
{
    return bench->place == BENCH_OUT || bench->place == BENCH_ON_TRIAL;
}

bool bench_is_benched(const struct bench *bench)
{
    return bench->place != BENCH_IN && bench->strikes >= STRIKES_TO_BENCH;
}

static void keep_out(struct rank_state *rank)
{
    struct bench *bench = &rank->bench;
    bench->place = BENCH_OUT;
    bench->backoff_ns = backoff_next(bench->backoff_ns, FIRST_BACKOFF_NS, LAST_BACKOFF_NS);
    timer_after(&bench->timer, bench->backoff_ns);
}

static void let_in(struct rank_state *rank)
{
    rank->bench.place = BENCH_IN;
    timer_stop(&rank->bench.timer);
}

/* It keeps most of its strikes, so that one which passes trials and fails under load is soon out again, for longer. */
static void pass_trial(struct rank_state *rank)
{
    struct bench *bench = &rank->bench;
    if (bench_is_benched(bench))
        log_info("%s has passed its trial, and is no longer benched", rank->name);
    bench->strikes = fmin(bench->strikes, STRIKES_TO_BENCH - 1);
    bench->streak = 0;
    bench->slowest_ns = 0;
    bench->cleared_ns = clock_now();
    let_in(rank);
}

static void on_timer(void *arg)
{
    struct rank_state *rank = arg;
    if (rank->bench.place == BENCH_ON_TRIAL && !rank->stall.canary && !rank->stall.found)
        pass_trial(rank);
    else if (rank->bench.place == BENCH_OUT)
        rank->bench.place = BENCH_TRIAL_DUE;
    engine_publish(rank->engine);
}

void bench_init(struct rank_state *rank, struct event_base *base)
{
    timer_init(&rank->bench.timer, base, on_timer, rank);
}

void bench_free(struct rank_state *rank)
{
    timer_stop(&rank->bench.timer);
    mem_replace(&rank->bench.cause, NULL);
}

void bench_clear(struct rank_state *rank)
{
    bench_free(rank);
    rank->bench = (struct bench){.cleared_ns = clock_now()};
    bench_init(rank, rank->engine->fleet->base);
}

bool bench_on_call_began(struct rank_state *rank)
{
    struct bench *bench = &rank->bench;
    if (bench->place != BENCH_TRIAL_DUE)
        return false;
    bench->place = BENCH_ON_TRIAL;
    timer_after(&bench->timer, FIRST_BACKOFF_NS + SURVIVAL_FACTOR * bench->slowest_ns);
    engine_publish(rank->engine);
    return true;
}

void bench_on_trial_over(struct rank_state *rank)
{
    if (rank->bench.place != BENCH_ON_TRIAL)
        return;
    rank->bench.place = BENCH_OUT;
    timer_soon(&rank->bench.timer);
}

void bench_on_success(struct rank_state *rank, bool was_trial)
{
    struct bench *bench = &rank->bench;
    bool was_doubted = bench->streak || bench->place != BENCH_IN;
    if (bench_is_benched(bench) && !was_trial)
        return;
    if (bench->place != BENCH_IN && was_trial)
        pass_trial(rank);
    let_in(rank);
    bench->streak = 0;
    bench->strikes *= STRIKE_WEAR;
    if (bench->strikes < 1)
        bench->backoff_ns = bench->slowest_ns = 0;
    if (was_doubted)
        engine_publish(rank->engine);
}

void bench_on_failure(struct rank_state *rank, bool was_trial, uint64_t sent_ns, const char *problem)
{
    struct bench *bench = &rank->bench;
    rank->failures++;
    bench->streak++;
    bench->slowest_ns = MAX(bench->slowest_ns, clock_now() - sent_ns);
    free(bench->cause);
    bench->cause = mem_printf("its calls keep failing; the last: %s", problem);
    if (bench->place == BENCH_IN ? bench->streak >= FAILURES_TO_DOUBT : was_trial)
        keep_out(rank);
    engine_publish(rank->engine);
}

void bench_on_verdict(struct rank_state *rank, uint64_t failed_ns, bool guilty)
{
    struct bench *bench = &rank->bench;
    if (failed_ns < bench->cleared_ns || rank->engine->health == HEALTH_DEAD || bench_is_benched(bench))
        return;
    if (guilty && ++bench->strikes >= STRIKES_TO_BENCH) {
        log_warn("%s is benched, since requests that fail there succeed elsewhere: %s", rank->name, bench->cause);
        if (bench->place == BENCH_IN)
            keep_out(rank);
    } else if (!guilty && failed_ns > rank->served_ns && bench->streak && --bench->streak < FAILURES_TO_DOUBT) {
        let_in(rank);
    }
    engine_publish(rank->engine);
}
