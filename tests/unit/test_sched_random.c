/* Seeded random events under every policy. The test keeps its own books, and checks the scheduler's against them. */
#include "base/hash.h"
#include "scheduler/sched.h"
#include "test.h"

#include <stdio.h>

#define SEEDS 40
#define JOBS 600
#define MOST_REPLICAS 5

struct entry {
    struct job job;
    enum { UNBORN, WAITING, RUNNING, ENDED } state;
    bool after_gate, cut_asked;
};

struct run {
    uint64_t seed, now, digest;
    struct history history;
    struct sched *sched;
    struct entry entries[JOBS];
    size_t born, ended;
    uint32_t in_flight[MOST_REPLICAS], total;
};

static size_t cuts_asked;

static uint32_t below(struct run *run, uint64_t bound)
{
    return (uint32_t)(random_next(&run->seed) % bound);
}

static void release(struct run *run, struct entry *entry)
{
    if (entry->state == RUNNING) {
        run->in_flight[entry->job.replica->id] -= entry->job.spec.width;
        run->total -= entry->job.spec.width;
    }
}

static void end(struct run *run, struct entry *entry, enum job_ending ending)
{
    require(entry->state == WAITING || entry->state == RUNNING);
    uint64_t tokens = entry->job.held_tokens + (entry->state == RUNNING ? below(run, 3000) : 0);
    release(run, entry);
    entry->state = ENDED;
    run->ended++;
    sched_end(run->sched, run->now, &entry->job,
              &(struct job_result){.ending = ending, .output_tokens = tokens * entry->job.spec.width});
}

static void requeue(struct run *run, struct entry *entry, enum requeue_cause cause)
{
    release(run, entry);
    entry->state = WAITING;
    entry->cut_asked = false;
    sched_requeue(run->sched, run->now, &entry->job, cause == REQUEUE_CUT ? below(run, 200) : 0, cause);
}

static void check_send(struct run *run, struct entry *entry)
{
    const struct sched *s = run->sched;
    const struct replica *replica = entry->job.replica;
    uint32_t width = entry->job.spec.width, *in_flight = &run->in_flight[replica->id];
    require(entry->state == WAITING);
    assert_false(s->gate.closed && entry->after_gate);
    assert_true(replica->spec.availability == REPLICA_OPEN && replica->spec.lanes >> entry->job.spec.lane & 1);
    if (!s->policy->uncapped) {
        assert_true(!*in_flight ||
                    *in_flight + width <= (s->options.max_inflight ? s->options.max_inflight : replica->spec.slots));
        assert_true(!run->total || !s->options.max_inflight_total ||
                    run->total + width <= s->options.max_inflight_total);
    }
    *in_flight += width;
    run->total += width;
    entry->state = RUNNING;
    assert_int_equal(replica->in_flight, *in_flight);
}

static void take_decisions(struct run *run)
{
    for (struct decision decision; sched_next(run->sched, run->now, &decision);) {
        uint64_t told[] = {decision.kind, decision.job ? decision.job->serial : decision.wave->serial, 0};
        struct entry *entry = decision.job ? CONTAINER_OF(decision.job, struct entry, job) : NULL;
        if (decision.kind == DECIDE_WAVE_ENDED) {
            const struct wave_stats *stats = &decision.wave->stats;
            struct wave_summary summary = wave_stats_summarise(stats, run->sched->replicas, run->sched->replica_count);
            assert_int_equal(stats->arrived, stats->ended);
            /* A full wave takes no new group, but still takes its own groups' siblings and later turns. */
            assert_true(decision.wave->groups.count <= run->sched->options.wave_max_requests);
            assert_true(summary.lower_bound_seconds <= summary.seconds);
        } else if (decision.kind == DECIDE_GIVE_UP) {
            require(entry && entry->state == WAITING && !run->sched->gate.closed);
            end(run, entry, JOB_FAILED);
        } else if (decision.kind == DECIDE_CUT) {
            require(entry && entry->state == RUNNING && !entry->cut_asked);
            assert_true(entry->job.spec.abortable && entry->job.replica->spec.can_abort);
            entry->cut_asked = true;
            cuts_asked++;
        } else {
            require(entry && (!decision.chunk_tokens || entry->job.spec.resumable));
            check_send(run, entry);
            told[2] = entry->job.replica->id;
        }
        run->digest = hash_str((struct str){(const char *)told, sizeof told}, run->digest);
    }
    assert_int_equal(run->sched->queued + run->sched->held.count + run->sched->running, run->born - run->ended);
}

/* A caller that is told to wake at once must not be told so for ever. */
static void decide(struct run *run)
{
    int turns = 0;
    do {
        require(turns++ <= 2 * MOST_REPLICAS);
        take_decisions(run);
    } while (sched_wake_ns(run->sched) && sched_wake_ns(run->sched) <= run->now);
}

static void arrive(struct run *run)
{
    char prompt[128], wave[8];
    snprintf(prompt, sizeof prompt, "%u,%.*s", below(run, 25), below(run, 4) ? 0 : 60,
             "an answer, and what the environment had to say about that answer");
    snprintf(wave, sizeof wave, "w%u", below(run, 12));
    struct job_spec spec = {.prompt = str_from(prompt)};
    spec.wave = below(run, 8) ? NULL : wave;
    spec.group = below(run, 8) ? NULL : wave;
    spec.lane = below(run, 2);
    spec.width = below(run, 10) ? 1 : 1 + below(run, 9);
    spec.prompt_tokens = below(run, 500);
    spec.max_tokens = below(run, 10) ? 4000 : below(run, 2) ? below(run, 2) : NO_TOKEN_LIMIT;
    spec.predicted_tokens = below(run, 2000);
    spec.exact_tokens = 1 + below(run, 2000);
    spec.resumable = spec.width == 1 && below(run, 4);
    spec.abortable = spec.resumable && below(run, 4);
    struct entry *entry = &run->entries[run->born++];
    entry->state = WAITING;
    entry->after_gate = run->sched->gate.closed;
    sched_submit(run->sched, run->now, &entry->job, &spec);
}

static void set_replica(struct run *run, size_t index, enum availability availability, uint32_t lanes)
{
    struct replica_spec spec = {.availability = availability, .lanes = lanes, .slots = 1 + below(run, 12)};
    spec.kv_tokens = (uint64_t)below(run, 3) * 9000;
    spec.can_abort = below(run, 4);
    sched_set_replica(run->sched, run->now, run->sched->replicas[index], spec);
}

static void toggle_gate(struct run *run)
{
    if (!run->sched->gate.closed) {
        gate_close(run->sched);
        return;
    }
    gate_open(run->sched, run->now, true);
    for (size_t i = 0; i < run->born; i++)
        run->entries[i].after_gate = false;
}

static void disturb(struct run *run)
{
    uint32_t roll = below(run, 100);
    size_t replica = below(run, run->sched->replica_count);
    struct entry *entry = &run->entries[run->born - below(run, MIN(run->born, 40) + 1)];
    if (roll < 30) {
        arrive(run);
    } else if (roll < 33) {
        enum availability availability = below(run, 2) ? REPLICA_OPEN : (enum availability)below(run, 2);
        set_replica(run, replica, availability, 1 + below(run, 3));
    } else if (roll < 34) {
        toggle_gate(run);
    } else if (roll < 38) {
        double running = run->in_flight[replica];
        sched_sample(run->sched, run->now, run->sched->replicas[replica],
                     &(struct replica_sample){
                         running, 0, random_unit(&run->seed), (double)run->now / 1e6, NAN, NAN, NAN, {0, 0, 0}});
    } else if (entry->state == RUNNING && roll < 48) {
        requeue(run, entry,
                entry->job.spec.resumable && roll % 2 ? REQUEUE_CUT : (enum requeue_cause)below(run, REQUEUE_CUT));
    } else if (entry->state == RUNNING) {
        end(run, entry, roll < 85 ? JOB_FINISHED : (enum job_ending)below(run, 4));
    } else if (entry->state == WAITING && roll < 44) {
        end(run, entry, JOB_ABORTED);
    }
}

/* With every replica open, all that is left must run. */
static void drain(struct run *run)
{
    if (run->sched->gate.closed)
        toggle_gate(run);
    for (size_t i = 0; i < run->sched->replica_count; i++)
        set_replica(run, i, REPLICA_OPEN, 3);
    while (run->ended < run->born) {
        decide(run);
        require(run->sched->running);
        for (size_t i = 0; i < run->born; i++)
            if (run->entries[i].state == RUNNING)
                end(run, &run->entries[i], JOB_FINISHED);
        run->now += MILLISECOND;
    }
    /* A wave waits for episodes that may be in tools, by a margin over the longest time that any has been away. */
    run->now += SECOND + 3 * run->now;
    decide(run);
}

static uint64_t play(int policy, uint64_t seed)
{
    struct run *run = mem_zalloc(sizeof *run);
    run->seed = seed << 32;
    run->now = 1;
    run->history = (struct history){.capacity = 10, .decay = 0.5};
    struct sched_options options = {.policy = policy, .wave_gap_ns = 20 * MILLISECOND, .hold_timeout_ns = SECOND};
    options.max_inflight = below(run, 4);
    options.max_inflight_total = below(run, 2) * 7;
    options.wave_max_requests = 20 + below(run, 200);
    struct sched *s = run->sched = sched_new(&options, &run->history, 0);
    for (size_t i = 0, count = 1 + below(run, MOST_REPLICAS); i < count; i++) {
        sched_add_replica(s);
        set_replica(run, i, REPLICA_OPEN, 3);
    }
    while (run->born < JOBS - 1) {
        run->now += below(run, 50) ? below(run, 2 * MILLISECOND) : below(run, SECOND);
        disturb(run);
        if (below(run, 3))
            decide(run);
    }
    drain(run);

    assert_int_equal(s->queued + s->running + s->in_flight + s->held.count + sched_wake_ns(s), 0);
    assert_int_equal(s->waves.lists[WAVE_ACTIVE].count + s->waves.lists[WAVE_IDLE].count, 0);
    assert_true(s->waves.lists[WAVE_ENDED].count <= ENDED_WAVES_KEPT && run->history.by_age.count <= 10);
    for (size_t i = 0; i < s->replica_count; i++)
        assert_true(s->replicas[i]->in_flight == 0 && s->replicas[i]->load_tokens == 0);
    uint64_t digest = run->digest;
    sched_free(s);
    history_free(&run->history);
    free(run);
    return digest;
}

TEST(invariants_hold_and_the_same_events_give_the_same_decisions)
{
    for (int policy = 0; policy_name(policy); policy++) {
        uint64_t previous = 0;
        for (uint64_t seed = 1; seed <= SEEDS; seed++) {
            uint64_t digest = play(policy, seed);
            assert_int_equal(digest, play(policy, seed));
            assert_int_not_equal(digest, previous);
            previous = digest;
        }
    }
    assert_true(cuts_asked > 0);
}

RUN_TESTS(cmocka_unit_test(invariants_hold_and_the_same_events_give_the_same_decisions))
