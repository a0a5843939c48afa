/* The `auto` policy: what it gains on generated waves, and what it must hold to whatever engines do. */
#include "base/settings.h"
#include "scheduler/auto/state.h"
#include "scheduler/sched.h"
#include "sim/offline/waves.h"
#include "tests/unit/lognormal.h"
#include "tests/unit/test.h"

#define WAVES 2

struct workload {
    uint32_t groups, prompt_tokens, median_tokens, turns;
};

static const struct policy *policy_named(const char *name)
{
    return policy_at(choice_find(policy_name, str_from(name)));
}

static struct input generate(struct workload workload)
{
    struct input input = {.wave_count = WAVES};
    uint64_t seed = 1, line = 0;
    for (uint32_t wave = 0; wave < WAVES; wave++) {
        uint64_t level_seed = 1000;
        for (uint32_t group = 0; group < workload.groups; group++) {
            double level = lognormal(&level_seed, workload.median_tokens, 0.7);
            struct turn turn = {.wave = input_label(&input, (struct str){&"ab"[wave], 1}, 0),
                                .group = input_label(&input, (struct str){(char[]){'g', (char)(1 + group)}, 2}, 0),
                                .max_tokens = 8 * workload.median_tokens};
            for (turn.sample = 0; turn.sample < 8; turn.sample++) {
                turn.prompt_tokens = workload.prompt_tokens;
                for (turn.number = 0; turn.number < workload.turns; turn.number++) {
                    turn.line = ++line;
                    turn.output_tokens = (uint32_t)fmin(lognormal(&seed, level, 0.3) + 1, turn.max_tokens);
                    input_add(&input, turn);
                    turn.prompt_tokens += turn.output_tokens + 1000;
                }
            }
        }
    }
    return input;
}

struct setup {
    struct workload workload;
    enum cutting cutting;
    uint32_t kv_tokens;
    double slowdown, time_scale; /* of the last replica, and of everything; 0 for 1 */
    bool no_metrics;
    uint32_t slots, last_slots;
    uint64_t order; /* of arrival */
};

/* Totals over the waves. Every run checks that no token is lost or made twice. */
static struct wave_outcome run(const char *policy, struct setup setup)
{
    double scale = setup.time_scale > 0 ? setup.time_scale : 1;
    struct hardware fleet[4];
    for (size_t i = 0; i < COUNT_OF(fleet); i++) {
        double factor = scale * (i == 3 && setup.slowdown > 0 ? setup.slowdown : 1);
        fleet[i] = (struct hardware){7e-3 * factor,
                                     9e-6 * factor,
                                     50e-9 * factor,
                                     22e-6 * factor,
                                     setup.kv_tokens ? setup.kv_tokens : 400000,
                                     setup.slots ? setup.slots : 256,
                                     {0, 0}};
        if (i == 3 && setup.last_slots)
            fleet[i].slots = setup.last_slots;
    }
    struct simulation_options options = {.fleet = fleet,
                                         .replica_count = COUNT_OF(fleet),
                                         .cutting = setup.cutting,
                                         .shares_prompts = true,
                                         .round_trip_ns = (uint64_t)(scale * 4e6),
                                         .arrival_ns = (uint64_t)(scale * 1e8),
                                         .poll_ns = setup.no_metrics ? 0 : (uint64_t)(scale * 1e9)};
    struct input input = generate(setup.workload);
    struct wave_outcome waves[WAVES], sum = {0};
    simulate_waves(&input, &options, policy_named(policy), setup.order, waves, NULL);
    for (size_t i = 0; i < WAVES; i++)
        outcome_add(&sum, &waves[i], 1);
    double wanted = 0;
    for (size_t i = 0; i < input.turns.count; i++)
        wanted += input.turns.items[i].output_tokens;
    assert_near(sum.generated_tokens, wanted, 0);
    input_free(&input);
    return sum;
}

static double speedup(struct setup setup)
{
    return run("least_in_flight", setup).seconds / run("auto", setup).seconds;
}

/* Where requests cannot be cut, a single order of arrival is mostly luck. */
static double mean_speedup(struct setup setup)
{
    double sum = 0;
    for (setup.order = 1; setup.order <= 8; setup.order++)
        sum += speedup(setup) / 8;
    return sum;
}

static const struct workload reasoning = {48, 200, 4000, 1};

TEST(a_slow_replica_is_spared_by_every_means_of_cutting)
{
    assert_true(speedup((struct setup){reasoning, CUT_BY_ABORT, .slowdown = 2}) > 1.5);
    assert_true(speedup((struct setup){reasoning, CUT_BY_CHUNK, .slowdown = 2}) > 1.4);
    assert_true(speedup((struct setup){reasoning, CUT_NEVER, .slowdown = 2}) > 1.15);
    assert_true(speedup((struct setup){reasoning, CUT_BY_ABORT, .slowdown = 2, .no_metrics = true}) > 1.3);
}

TEST(the_gain_is_the_same_at_any_time_scale)
{
    double usual = speedup((struct setup){reasoning, .slowdown = 2});
    assert_near(speedup((struct setup){reasoning, .slowdown = 2, .time_scale = 0.001}), usual, 0.06);
    assert_near(speedup((struct setup){reasoning, .slowdown = 2, .time_scale = 100}), usual, 0.06);
}

TEST(tight_memory_is_used_better_and_engines_rarely_preempt)
{
    struct setup setup = {reasoning, .kv_tokens = 100000};
    struct wave_outcome baseline = run("least_in_flight", setup), under_auto = run("auto", setup);
    assert_true(under_auto.preemptions < baseline.preemptions / 10);
    assert_true(under_auto.seconds < baseline.seconds / 1.04);
    assert_true(under_auto.calls < 3 * baseline.calls);
    assert_near(run("auto", setup).seconds, under_auto.seconds, 0);
}

TEST(where_slots_are_scarce_it_does_as_well_as_longest_first)
{
    const enum cutting means[] = {CUT_BY_ABORT, CUT_NEVER};
    for (size_t i = 0; i < COUNT_OF(means); i++) {
        struct setup setup = {{64, 100, 2000, 1}, means[i], .slots = 24};
        double longest_first = run("history_lfs", setup).seconds;
        assert_true(longest_first < run("least_in_flight", setup).seconds / 1.04);
        assert_true(run("auto", setup).seconds < 1.03 * longest_first);
    }
}

TEST(with_cutting_off_each_request_is_one_call)
{
    assert_near(run("auto", (struct setup){reasoning, CUT_NEVER, 100000, .slowdown = 2}).calls, WAVES * 48 * 8, 0);
}

TEST(with_cutting_off_it_keeps_up_where_memory_is_tight_or_the_fastest_replicas_have_few_slots)
{
    assert_true(mean_speedup((struct setup){reasoning, CUT_NEVER, .kv_tokens = 80000}) > 0.98);
    assert_true(mean_speedup((struct setup){reasoning, CUT_NEVER, .slowdown = 0.4, .last_slots = 48}) > 0.98);
}

TEST(long_prompts_and_conversations_stay_with_their_prefix)
{
    const struct workload workloads[] = {{32, 8000, 200, 1}, {32, 300, 60, 8}};
    for (size_t i = 0; i < COUNT_OF(workloads); i++) {
        struct setup setup = {.workload = workloads[i]};
        assert_true(run("auto", setup).prefilled_tokens < 0.75 * run("least_in_flight", setup).prefilled_tokens);
    }
}

/* SGLang counts a request's tokens when it ends, so its costs too are learned from finished calls alone. */
TEST(equal_replicas_without_a_token_counter_do_not_trade_long_prompts_back_and_forth)
{
    struct setup setup = {{48, 12000, 880, 1}, .no_metrics = true};
    double needed = WAVES * setup.workload.groups * setup.workload.prompt_tokens, prefilled = 0;
    for (setup.order = 1; setup.order <= 8; setup.order++)
        prefilled += run("auto", setup).prefilled_tokens / 8;
    assert_true(prefilled < 1.67 * needed);
}

/* A first answer that came at once makes the engine look boundlessly fast, and it has no metrics to say otherwise. */
TEST(a_wild_estimate_of_progress_neither_spins_nor_fills_memory)
{
    struct history history = {0};
    struct sched *s =
        sched_new(&(struct sched_options){.own_policy = policy_named("auto"), .wave_max_requests = 9}, &history, 0);
    sched_set_replica(s, 1, sched_add_replica(s),
                      (struct replica_spec){
                          .availability = REPLICA_OPEN, .lanes = 1, .slots = 8, .kv_tokens = 10000, .can_abort = true});
    struct job_spec spec = {
        .prompt = STR("p"), .width = 1, .prompt_tokens = 10, .max_tokens = 2000, .resumable = true, .abortable = true};
    struct job jobs[3];
    struct decision decision;
    const uint64_t times_ns[] = {1, MILLISECOND, 10 * SECOND};
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        int wakes = 0;
        for (uint64_t wake; (wake = sched_wake_ns(s)) && wake < times_ns[i]; wakes++)
            require(wakes < 200 && !sched_next(s, wake, &decision));
        sched_submit(s, times_ns[i], &jobs[i], &spec);
        require(sched_next(s, times_ns[i], &decision) && decision.kind == DECIDE_SEND);
        if (i == 1)
            sched_end(s, times_ns[i], &jobs[0], &(struct job_result){.ending = JOB_FINISHED, .output_tokens = 1000});
    }
    sched_free(s);
}

#define JOBS 400

struct subject {
    struct job job;
    uint32_t length, chunk_tokens, cuts_this_call;
};

struct storm {
    struct sched *sched;
    struct subject subjects[JOBS];
    uint64_t seed, now_ns;
    size_t submitted, ended, cuts, chunks;
    double generated[3];
};

static bool one_in(struct storm *storm, uint64_t count)
{
    return random_next(&storm->seed) % count == 0;
}

static void take_decisions(struct storm *storm)
{
    for (struct decision decision; sched_next(storm->sched, storm->now_ns, &decision);) {
        if (decision.kind == DECIDE_WAVE_ENDED)
            continue;
        struct subject *subject = CONTAINER_OF(decision.job, struct subject, job);
        const struct job *job = decision.job;
        require(job->state == JOB_RUNNING);
        if (decision.kind == DECIDE_CUT) {
            require(job->spec.resumable && job->spec.abortable && job->replica->spec.can_abort);
            require(subject->cuts_this_call++ == 0);
            storm->cuts++;
        } else {
            require(job->replica->spec.availability == REPLICA_OPEN && job->replica->in_flight <= 16);
            require(!decision.chunk_tokens || job->spec.resumable);
            subject->cuts_this_call = 0;
            subject->chunk_tokens = decision.chunk_tokens;
            storm->chunks += decision.chunk_tokens > 0;
        }
    }
}

static void submit(struct storm *storm)
{
    struct subject *subject = &storm->subjects[storm->submitted];
    uint64_t prompt = storm->submitted++ / 6;
    subject->length = (uint32_t)lognormal(&storm->seed, 2000, 0.8) + 2;
    struct job_spec spec = {.prompt = {(const char *)&prompt, sizeof prompt},
                            .lane = one_in(storm, 10),
                            .width = one_in(storm, 10) ? 2 : 1,
                            .prompt_tokens = one_in(storm, 50) ? 60000 : 100,
                            .max_tokens = one_in(storm, 30) ? 1 : NO_TOKEN_LIMIT,
                            .resumable = !one_in(storm, 5),
                            .abortable = !one_in(storm, 5)};
    sched_submit(storm->sched, storm->now_ns, &subject->job, &spec);
}

/* Calls end, fail and are cancelled at any moment, and one job in seven never hears of an abort. */
static void disturb(struct storm *storm, struct subject *subject)
{
    struct job *job = &subject->job;
    bool running = job->state == JOB_RUNNING;
    uint32_t made =
        running ? (uint32_t)((storm->now_ns - job->sent_ns) / (10 * MILLISECOND * (1 + job->replica->id))) : 0;
    bool finished = running && job->held_tokens + made >= subject->length;
    if (finished || one_in(storm, 3000)) {
        struct job_result result = {.ending = finished ? JOB_FINISHED : JOB_ABORTED,
                                    .output_tokens = (uint64_t)(job->held_tokens + made) * job->spec.width};
        sched_end(storm->sched, storm->now_ns, job, &result);
        storm->ended++;
    } else if (running && one_in(storm, 300)) {
        sched_requeue(storm->sched, storm->now_ns, job, 0, REQUEUE_REFUSED);
    } else if (running && ((subject->cuts_this_call && job->serial % 7) ||
                           (subject->chunk_tokens && made >= subject->chunk_tokens))) {
        sched_requeue(storm->sched, storm->now_ns, job, made, REQUEUE_CUT);
    }
}

static void change_fleet(struct storm *storm, struct replica *replica)
{
    struct replica_spec spec = {.availability = REPLICA_OPEN,
                                .lanes = replica->id ? 1 : 3,
                                .slots = 16,
                                .kv_tokens = replica->id == 1 ? 0 : 30000,
                                .can_abort = replica->id != 1};
    if (one_in(storm, 20))
        spec.availability = one_in(storm, 2) ? REPLICA_DOWN : REPLICA_RESTING;
    sched_set_replica(storm->sched, storm->now_ns, replica, spec);
    double *generated = &storm->generated[replica->id];
    *generated = one_in(storm, 200) ? 0 : *generated + 50.0 * replica->in_flight / (1 + replica->id);
    struct replica_sample sample = {replica->in_flight, 0, NAN, *generated, NAN, NAN, NAN, {0, 0, 0}};
    if (one_in(storm, 20))
        sample = (struct replica_sample){
            one_in(storm, 2) ? NAN : 1e300, -1, INFINITY, one_in(storm, 2) ? INFINITY : 1e300, 0, NAN, NAN,
            {1e300, NAN, INFINITY}};
    sched_sample(storm->sched, storm->now_ns, replica, &sample);
}

TEST(every_job_ends_and_the_books_balance_whatever_happens)
{
    for (uint64_t seed = 0; seed < 8; seed++) {
        struct history history = {.capacity = 100, .decay = 0.5};
        struct sched_options options = {
            .own_policy = policy_named("auto"), .wave_max_requests = 150, .wave_gap_ns = SECOND};
        static struct storm storm;
        storm = (struct storm){.sched = sched_new(&options, &history, 0), .seed = seed << 32};
        struct sched *s = storm.sched;
        for (size_t i = 0; i < COUNT_OF(storm.generated); i++)
            sched_add_replica(s);
        while (storm.ended < JOBS) {
            storm.now_ns += SECOND / 2;
            require(storm.now_ns < 2000 * SECOND);
            if (one_in(&storm, s->gate.closed ? 5 : 50))
                s->gate.closed ? gate_open(s, storm.now_ns, true) : gate_close(s);
            for (size_t i = 0; i < s->replica_count; i++)
                change_fleet(&storm, s->replicas[i]);
            while (storm.submitted < JOBS && !one_in(&storm, 3))
                submit(&storm);
            for (size_t i = 0; i < storm.submitted; i++) {
                if (storm.subjects[i].job.state != JOB_ENDED)
                    disturb(&storm, &storm.subjects[i]);
                if (i % 50 == 0)
                    take_decisions(&storm);
            }
        }
        assert_true(storm.cuts > 0 && storm.chunks > 0);
        assert_true(auto_of(s)->sum.jobs == 0 && !auto_of(s)->groups.count && !s->cuts.count);
        for (size_t i = 0; i < s->replica_count; i++) {
            assert_near(auto_replica(s->replicas[i])->sum.jobs, 0, 0);
            assert_near(auto_replica(s->replicas[i])->moving_tokens, 0, 1e-3);
            assert_true(isfinite(s->replicas[i]->fit.cost.step));
        }
        sched_free(s);
        history_free(&history);
    }
}

/* Sends 32 siblings of one prompt, so many at a time, and returns what `auto` then knows of groups in general. */
static struct population population_after(size_t at_once, bool evaluation)
{
    struct history history = {.capacity = 100, .decay = 0.5};
    struct sched_options options = {
        .own_policy = policy_named("auto"), .wave_max_requests = 150, .wave_gap_ns = SECOND};
    struct sched *s = sched_new(&options, &history, 0);
    sched_set_replica(s, 1, sched_add_replica(s),
                      (struct replica_spec){.availability = REPLICA_OPEN, .lanes = 1, .slots = 32});
    struct job_spec spec = {.prompt = STR("prompt"), .width = 1, .max_tokens = 1000, .evaluation = evaluation};
    struct job jobs[32] = {0};
    for (size_t first = 0; first < COUNT_OF(jobs); first += at_once) {
        uint64_t now_ns = (1 + first) * MILLISECOND;
        for (size_t i = first; i < first + at_once; i++)
            sched_submit(s, now_ns, &jobs[i], &spec);
        for (struct decision decision; sched_next(s, now_ns, &decision);)
            continue;
        for (size_t i = first; i < first + at_once; i++)
            sched_end(s, now_ns + MILLISECOND, &jobs[i],
                      &(struct job_result){.ending = JOB_FINISHED, .output_tokens = 100});
    }
    struct population population = auto_of(s)->population;
    sched_free(s);
    history_free(&history);
    return population;
}

static double samples_learned(struct population population)
{
    double sum = 0;
    for (size_t i = 0; i < NOISE_BINS; i++)
        sum += population.noise_counts[i];
    return sum;
}

TEST(siblings_that_come_one_at_a_time_count_at_most_twice)
{
    assert_near(samples_learned(population_after(32, false)), 32, 0.1);
    assert_in_range(samples_learned(population_after(1, false)), 32, 64);
}

TEST(an_evaluation_wave_leaves_nothing_in_the_forecasts_of_other_groups)
{
    struct population population = population_after(32, true);
    assert_near(population.live[CLUE_NONE].count, 0, 1e-9);
    assert_near(population.past[CLUE_NONE].count + samples_learned(population), 0, 0);
}

RUN_TESTS(cmocka_unit_test(siblings_that_come_one_at_a_time_count_at_most_twice),
          cmocka_unit_test(an_evaluation_wave_leaves_nothing_in_the_forecasts_of_other_groups),
          cmocka_unit_test(a_wild_estimate_of_progress_neither_spins_nor_fills_memory),
          cmocka_unit_test(a_slow_replica_is_spared_by_every_means_of_cutting),
          cmocka_unit_test(the_gain_is_the_same_at_any_time_scale),
          cmocka_unit_test(tight_memory_is_used_better_and_engines_rarely_preempt),
          cmocka_unit_test(where_slots_are_scarce_it_does_as_well_as_longest_first),
          cmocka_unit_test(with_cutting_off_each_request_is_one_call),
          cmocka_unit_test(with_cutting_off_it_keeps_up_where_memory_is_tight_or_the_fastest_replicas_have_few_slots),
          cmocka_unit_test(long_prompts_and_conversations_stay_with_their_prefix),
          cmocka_unit_test(equal_replicas_without_a_token_counter_do_not_trade_long_prompts_back_and_forth),
          cmocka_unit_test(every_job_ends_and_the_books_balance_whatever_happens))
