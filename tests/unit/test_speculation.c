/* What the scheduler makes of a replica that speculates. */
#include "scheduler/replica.h"
#include "tests/unit/test.h"

#define BATCH 50
#define STEPS_A_SECOND 100.0

/* An engine with a fixed batch, whose steps always take the same time. */
struct rig {
    struct job jobs[BATCH];
    uint64_t now_ns;
    double drafts, accepted;
    bool counts_tokens;
    struct replica replica;
};

static void add(struct rig *rig, struct job *job)
{
    *job = (struct job){.spec = {.width = 1, .prompt_tokens = 100, .max_tokens = NO_TOKEN_LIMIT}};
    replica_add_job(&rig->replica, job, rig->now_ns);
}

static void start(struct rig *rig, bool counts_tokens)
{
    *rig = (struct rig){.now_ns = SECOND, .counts_tokens = counts_tokens};
    replica_init(&rig->replica, 0);
    rig->replica.spec.slots = BATCH;
    for (size_t i = 0; i < BATCH; i++)
        add(rig, &rig->jobs[i]);
}

static void run(struct rig *rig, int seconds, double tokens)
{
    while (seconds--) {
        rig->now_ns += SECOND;
        rig->drafts += BATCH * STEPS_A_SECOND;
        rig->accepted += BATCH * STEPS_A_SECOND * (tokens - 1);
        struct replica_sample sample = NO_SAMPLE;
        sample.running = BATCH;
        sample.generated_total = rig->counts_tokens ? rig->drafts + rig->accepted : NAN;
        sample.speculation = (struct speculation_sample){rig->drafts, rig->accepted, NAN};
        replica_take_sample(&rig->replica, &sample, rig->now_ns);
    }
}

static void end_and_replace(struct rig *rig, size_t index, double made_tokens)
{
    replica_remove_job(&rig->replica, &rig->jobs[index], made_tokens, rig->now_ns);
    add(rig, &rig->jobs[index]);
}

static double seconds_at(const struct rig *rig, const struct step_cost *cost)
{
    return step_seconds(cost, BATCH, rig->replica.fit.usual_context);
}

TEST(a_change_in_acceptance_moves_the_cost_of_a_token_and_not_that_of_a_step)
{
    struct rig rig;
    start(&rig, true);
    run(&rig, 40, 1.5);
    const struct cost_fit *fit = &rig.replica.fit;
    double step = seconds_at(&rig, &fit->per_step);
    assert_near(step * STEPS_A_SECOND, 1, 0.1);
    assert_near(step / seconds_at(&rig, &fit->cost), 1.5, 0.01);
    run(&rig, 4, 3);
    assert_near(seconds_at(&rig, &fit->per_step) / step, 1, 0.05);
    assert_near(step / seconds_at(&rig, &fit->cost), 3, 0.15);
    assert_near(tokens_per_step(rig.replica.speculation.usual), 1.65, 0.05);
    replica_free(&rig.replica);
}

TEST(without_a_token_counter_progress_follows_acceptance_before_any_call_ends)
{
    struct rig rig;
    start(&rig, false);
    run(&rig, 10, 1.5);
    end_and_replace(&rig, 0, 10 * 1.5 * STEPS_A_SECOND);
    run(&rig, 40, 3);
    assert_near(job_progress(&rig.jobs[0], rig.now_ns) / (40 * 3 * STEPS_A_SECOND), 1, 0.03);
    replica_free(&rig.replica);
}

static bool calls_raise_doubt(double mean_tokens, double own_tokens)
{
    struct rig rig;
    start(&rig, true);
    run(&rig, 20, mean_tokens);
    for (size_t i = 0; i < 8; i++)
        end_and_replace(&rig, i, 20 * own_tokens * STEPS_A_SECOND);
    bool doubts = gauges_doubt_counter(&rig.replica.gauges);
    replica_free(&rig.replica);
    return doubts;
}

TEST(calls_with_luckless_or_lucky_drafts_do_not_discredit_the_counter)
{
    assert_false(calls_raise_doubt(4, 1));
    assert_false(calls_raise_doubt(1.2, 9));
    assert_true(calls_raise_doubt(4, 0.2));
    assert_true(calls_raise_doubt(1, 9));
}

static double after(struct speculation *speculation, double generated, struct speculation_sample said)
{
    struct replica_sample last = {.speculation = {100, 100, 0}, .generated_total = 200}, sample = NO_SAMPLE;
    sample.running = 1;
    sample.generated_total = generated;
    sample.speculation = said;
    speculation_take_sample(speculation, &last, &sample);
    return tokens_per_step(speculation->recent);
}

TEST(steps_without_a_draft_count_and_broken_counters_do_not)
{
    assert_near(after(&(struct speculation){0}, 350, (struct speculation_sample){110, 150, NAN}), 1.5, 1e-9);
    assert_near(after(&(struct speculation){0}, NAN, (struct speculation_sample){NAN, NAN, 2.5}), 2.5, 1e-9);
    struct speculation known = {{200, 100}, {200, 100}};
    const struct speculation_sample broken[] = {{5, 5, NAN},         {101, 1e9, NAN}, {INFINITY, INFINITY, NAN},
                                                {1e300, 1e300, NAN}, {110, 50, NAN},  {NAN, NAN, INFINITY},
                                                {NAN, NAN, NAN}};
    for (size_t i = 0; i < COUNT_OF(broken); i++)
        assert_near(after(&known, NAN, broken[i]), 2, 0);
}

TEST(an_engine_that_comes_back_without_speculation_makes_one_token_a_step)
{
    assert_near(after(&(struct speculation){{2, 1}, {2, 1}}, 300, (struct speculation_sample){NAN, NAN, NAN}), 1, 0);
    assert_near(after(&(struct speculation){{2, 1}, {2, 1}}, NAN, (struct speculation_sample){NAN, NAN, 0}), 1, 0);
}

RUN_TESTS(cmocka_unit_test(a_change_in_acceptance_moves_the_cost_of_a_token_and_not_that_of_a_step),
          cmocka_unit_test(without_a_token_counter_progress_follows_acceptance_before_any_call_ends),
          cmocka_unit_test(calls_with_luckless_or_lucky_drafts_do_not_discredit_the_counter),
          cmocka_unit_test(steps_without_a_draft_count_and_broken_counters_do_not),
          cmocka_unit_test(an_engine_that_comes_back_without_speculation_makes_one_token_a_step))
