#include "predictors/history.h"
#include "predictors/predict.h"
#include "scheduler/job.h"
#include "test.h"

static struct lengths exactly(double tokens)
{
    struct lengths lengths = {0};
    lengths_add(&lengths, tokens, false);
    return lengths;
}

TEST(a_lower_bound_can_raise_the_mean_and_never_lower_it)
{
    struct lengths lengths = exactly(100);
    lengths_add(&lengths, 5, true);
    assert_near(lengths_mean(&lengths), 100, 0);
    lengths_add(&lengths, 300, true);
    assert_near(lengths_mean(&lengths), 200, 0);
    lengths_add(&lengths, 900, false);
    assert_near(lengths_mean(&lengths), 500, 0);
}

static void assert_predicts(const struct evidence *evidence, double tokens, enum prediction_source source)
{
    struct lengths recent = exactly(500);
    struct prediction prediction = predict_length(evidence, &recent, 5000);
    assert_near(prediction.tokens, tokens, 1e-9);
    assert_int_equal(prediction.source, source);
}

TEST(each_kind_of_evidence_has_its_turn)
{
    struct evidence evidence = {0};
    assert_predicts(&evidence, 500, PREDICTED_BY_PRIOR);
    lengths_add(&evidence.siblings, 20, true);
    assert_predicts(&evidence, 500, PREDICTED_BY_PRIOR);
    evidence = (struct evidence){.history = exactly(100)};
    assert_predicts(&evidence, 100, PREDICTED_BY_HISTORY);
    evidence.siblings = exactly(300);
    assert_predicts(&evidence, 200, PREDICTED_BY_SIBLINGS);
    evidence.hint_tokens = 250;
    assert_predicts(&evidence, 300, PREDICTED_BY_SIBLINGS);
    evidence.hint_tokens = 9000;
    assert_predicts(&evidence, 5000, PREDICTED_BY_HINT);
}

static void add(struct history *history, uint64_t prompt, double tokens, bool again)
{
    struct lengths lengths = exactly(tokens);
    history_add(history, prompt, &lengths, again);
}

static double mean_of(const struct history *history, uint64_t prompt)
{
    return history_find(history, prompt) ? lengths_mean(history_find(history, prompt)) : -1;
}

TEST(history_decays_and_is_bounded)
{
    struct history history = {.capacity = 2, .decay = 0.5};
    add(&history, 1, 100, false);
    add(&history, 2, 50, false);
    add(&history, 1, 400, false);
    assert_near(mean_of(&history, 1), 300, 1e-9);
    add(&history, 1, 50, true);
    assert_near(mean_of(&history, 1), 200, 1e-9);
    add(&history, 3, 70, false);
    assert_near(mean_of(&history, 2), -1, 0);
    assert_near(mean_of(&history, 3), 70, 0);
    history_free(&history);
}

TEST(restoring_keeps_the_newest_and_yields_to_the_present)
{
    struct history history = {.capacity = 3, .decay = 0.5};
    add(&history, 1, 111, false);
    struct history_entry stored[] = {{.prompt_hash = 2, .stamp = 3, .lengths = exactly(20)},
                                     {.prompt_hash = 4, .stamp = 1, .lengths = exactly(40)},
                                     {.prompt_hash = 2, .stamp = 9, .lengths = exactly(22)},
                                     {.prompt_hash = 1, .stamp = 8, .lengths = exactly(10)},
                                     {.prompt_hash = 3, .stamp = 5, .lengths = exactly(30)}};
    history_restore(&history, stored, COUNT_OF(stored));
    const double expected[] = {111, 22, 30, -1};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_near(mean_of(&history, i + 1), expected[i], 0);
    add(&history, 5, 1, false);
    assert_near(mean_of(&history, 3), -1, 0);
    history_free(&history);
}

RUN_TESTS(cmocka_unit_test(a_lower_bound_can_raise_the_mean_and_never_lower_it),
          cmocka_unit_test(each_kind_of_evidence_has_its_turn), cmocka_unit_test(history_decays_and_is_bounded),
          cmocka_unit_test(restoring_keeps_the_newest_and_yields_to_the_present))
