#include "base/hash.h"
#include "scheduler/cost.h"
#include "tests/unit/test.h"

/* Far from the typical proportions. */
static const struct step_cost truth = {5e-3, 20e-6, 60e-9, 8e-6};

/* Stretches under loads of every kind, timed with 2% of jitter. */
static void observe(struct cost_fit *fit, double scale, int count, uint64_t *seed)
{
    while (count--) {
        double sequences = 256 * random_unit(seed), context = 4e5 * random_unit(seed),
               prefill = 3e4 * random_unit(seed);
        double seconds = 300 * step_seconds(&truth, sequences, context) + truth.prefill_token * prefill;
        seconds *= scale * (0.98 + 0.04 * random_unit(seed));
        cost_observe(fit, &(struct stretch){seconds, 300, seconds * sequences, seconds * context, prefill});
    }
}

static void assert_predicts(const struct cost_fit *fit, double scale, double tolerance)
{
    assert_near(step_seconds(&fit->cost, 1, 1e3) / step_seconds(&truth, 1, 1e3) / scale, 1, tolerance);
    assert_near(step_seconds(&fit->cost, 200, 4e5) / step_seconds(&truth, 200, 4e5) / scale, 1, tolerance);
}

TEST(the_cost_is_found_at_any_time_scale)
{
    const double scales[] = {1e-3, 1, 1e3};
    for (size_t i = 0; i < COUNT_OF(scales); i++) {
        struct cost_fit fit = {0};
        uint64_t seed = 1;
        observe(&fit, scales[i], 200, &seed);
        assert_predicts(&fit, scales[i], 0.06);
        assert_near(fit.cost.context_token / truth.context_token / scales[i], 1, 0.1);
    }
}

TEST(a_replica_that_degrades_is_noticed_soon)
{
    struct cost_fit fit = {0};
    uint64_t seed = 2;
    observe(&fit, 1, 200, &seed);
    observe(&fit, 2, 12, &seed);
    assert_predicts(&fit, 2, 0.12);
}

TEST(one_stall_is_soon_forgotten)
{
    struct cost_fit fit = {0};
    uint64_t seed = 3;
    observe(&fit, 1, 200, &seed);
    observe(&fit, 1000, 1, &seed);
    observe(&fit, 1, 8, &seed);
    assert_predicts(&fit, 1, 0.1);
}

TEST(a_load_that_never_varies_still_gives_positive_terms)
{
    struct cost_fit fit = {0};
    for (int i = 0; i < 500; i++)
        cost_observe(&fit, &(struct stretch){3, 300, 3 * 10, 3 * 5e4, 0});
    assert_near(step_seconds(&fit.cost, 10, 5e4), 0.01, 1e-4);
    assert_true(fit.cost.sequence > 0 && fit.cost.context_token > 0 && fit.cost.prefill_token > 0);
}

#define SLOW_STEP 0.13

/* Eight sequences on a slow engine, as polls a second apart or as whole calls show them. */
static void observe_slowly(struct cost_fit *fit, int count, double steps, double scale, double stall_seconds)
{
    double seconds = scale * SLOW_STEP * steps + stall_seconds;
    while (count--)
        cost_observe(fit, &(struct stretch){seconds, steps, 8 * seconds, 400 * seconds, 0});
}

static double slow_scale(const struct cost_fit *fit)
{
    return step_seconds(&fit->cost, 8, 400) / SLOW_STEP;
}

TEST(a_warm_up_between_polls_is_left_out)
{
    struct cost_fit fit = {0};
    observe_slowly(&fit, 30, 0, 1, 1);
    observe_slowly(&fit, 16, 8, 1, 0);
    assert_near(slow_scale(&fit), 1, 0.02);
}

TEST(a_warm_up_that_every_call_of_a_wave_waited_for_is_forgotten)
{
    const int first_calls[] = {4, 16, 256};
    for (size_t i = 0; i < COUNT_OF(first_calls); i++) {
        struct cost_fit fit = {0};
        observe_slowly(&fit, first_calls[i], 40, 1, 27);
        assert_true(slow_scale(&fit) > 6);
        observe_slowly(&fit, 24, 8, 1, 0);
        assert_near(slow_scale(&fit), 1, 0.1);
    }
}

TEST(a_slow_engine_that_changes_is_followed_both_ways)
{
    struct cost_fit fit = {0};
    observe_slowly(&fit, 1000, 8, 1, 0);
    observe_slowly(&fit, 32, 8, 5, 0);
    assert_near(slow_scale(&fit), 5, 0.5);
    observe_slowly(&fit, 32, 8, 1, 0);
    assert_near(slow_scale(&fit), 1, 0.1);
}

RUN_TESTS(cmocka_unit_test(a_warm_up_between_polls_is_left_out),
          cmocka_unit_test(a_warm_up_that_every_call_of_a_wave_waited_for_is_forgotten),
          cmocka_unit_test(a_slow_engine_that_changes_is_followed_both_ways),
          cmocka_unit_test(the_cost_is_found_at_any_time_scale),
          cmocka_unit_test(a_replica_that_degrades_is_noticed_soon), cmocka_unit_test(one_stall_is_soon_forgotten),
          cmocka_unit_test(a_load_that_never_varies_still_gives_positive_terms))
