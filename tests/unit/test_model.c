#include "sim/model.h"
#include "tests/unit/test.h"

static const struct hardware small = {1e-2, 1e-3, 1e-5, 1e-4, 1000, 4, {0, 0}};

static void run_dry(struct model *model)
{
    while (isfinite(model_next_event(model)))
        model_advance(model, model_next_event(model));
    while (model_take_finished(model))
        ;
}

TEST(a_batch_takes_the_sum_of_its_steps)
{
    struct model model;
    struct sequence a = {.prompt_tokens = 100, .wanted_tokens = 30}, b = {.prompt_tokens = 50, .wanted_tokens = 70};
    model_init(&model, small);
    model_add(&model, &a);
    model_add(&model, &b);
    run_dry(&model);
    double expected = 150 * 1e-4;
    for (int step = 0; step < 70; step++)
        expected += step < 30 ? 1e-2 + 2e-3 + 1e-5 * (150 + 2 * step) : 1e-2 + 1e-3 + 1e-5 * (50 + step);
    assert_near(model.now, expected, 1e-9);
    assert_int_equal(model.kv_used, 0);
    model_free(&model);
}

TEST(the_newest_sequence_is_preempted_and_prefilled_again)
{
    struct model model;
    struct sequence old = {.prompt_tokens = 400, .wanted_tokens = 300}, young = old;
    model_init(&model, small);
    model_add(&model, &old);
    model_add(&model, &young);
    model_advance(&model, model_next_event(&model));
    assert_int_equal(young.state, SEQUENCE_WAITING);
    assert_int_equal(young.made_tokens, 100);
    run_dry(&model);
    assert_int_equal(model.preemptions, 1);
    assert_int_equal(model.prefilled_tokens, 400 + 400 + 500);
    assert_int_equal(model.generated_tokens, 600);
    model_free(&model);
}

static uint64_t prefill_of(struct model *model, struct sequence sequence)
{
    uint64_t before = model->prefilled_tokens;
    model_add(model, &sequence);
    run_dry(model);
    return model->prefilled_tokens - before;
}

TEST(a_resumed_sequence_finds_what_has_not_been_displaced)
{
    struct model model;
    model_init(&model, small);
    assert_int_equal(prefill_of(&model, (struct sequence){.prompt_tokens = 300, .wanted_tokens = 100, .own_key = 1}),
                     300);
    assert_int_equal(prefill_of(&model, (struct sequence){.prompt_tokens = 400, .wanted_tokens = 100, .own_key = 1}),
                     0);
    assert_int_equal(prefill_of(&model, (struct sequence){.prompt_tokens = 700, .wanted_tokens = 100}), 700);
    assert_int_equal(prefill_of(&model, (struct sequence){.prompt_tokens = 500, .wanted_tokens = 10, .own_key = 1}),
                     300);
    model_free(&model);
}

TEST(siblings_store_a_prompt_once_and_each_attend_to_it)
{
    struct model model;
    struct sequence siblings[3];
    model_init(&model, small);
    for (size_t i = 0; i < COUNT_OF(siblings); i++) {
        siblings[i] =
            (struct sequence){.prompt_tokens = 610, .wanted_tokens = 20, .shared_key = 9, .shared_tokens = 600};
        model_add(&model, &siblings[i]);
    }
    assert_int_equal(model.running.count, 3);
    assert_int_equal(model.prefilled_tokens, 630);
    assert_int_equal(model.kv_used, 630);
    assert_int_equal(model.context_tokens, 1830);
    model_remove(&model, &siblings[0]);
    assert_int_equal(model.kv_used, 620);
    run_dry(&model);
    assert_int_equal(model.kv_used, 0);
    assert_int_equal(
        prefill_of(&model,
                   (struct sequence){.prompt_tokens = 650, .wanted_tokens = 1, .shared_key = 9, .shared_tokens = 600}),
        50);
    model_free(&model);
}

RUN_TESTS(cmocka_unit_test(a_batch_takes_the_sum_of_its_steps),
          cmocka_unit_test(the_newest_sequence_is_preempted_and_prefilled_again),
          cmocka_unit_test(a_resumed_sequence_finds_what_has_not_been_displaced),
          cmocka_unit_test(siblings_store_a_prompt_once_and_each_attend_to_it))
