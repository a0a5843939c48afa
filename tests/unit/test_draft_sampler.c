/* The sampler's budget, and the bounds on what it reads. */
#include "base/buf.h"
#include "dispatch/draft_sampler.h"
#include "tests/unit/test.h"

static struct event_base *base;
static struct draft_sampler sampler;

static void start(void)
{
    base = loop_new(false);
    draft_sampler_start(&sampler, base);
}

static void stop(void)
{
    draft_sampler_free(&sampler);
    event_base_free(base);
}

static struct draft_tally replay(struct str prompt, struct str front, struct str back)
{
    draft_sampler_take(&sampler, (struct finished_output){prompt, front, back});
    assert_false(draft_sampler_has_room(&sampler));
    while (sampler.task)
        event_base_loop(base, EVLOOP_ONCE);
    return draft_sampler_tally(&sampler);
}

TEST(nothing_is_taken_while_the_budget_is_overdrawn_or_the_sampler_is_off)
{
    assert_false(draft_sampler_has_room(&(struct draft_sampler){0}));
    start();
    assert_true(draft_sampler_has_room(&sampler));
    replay(STR("1"), STR_NONE, STR("2"));
    assert_true(sampler.loop_ns > 0);
    sampler.worker_ns = 10 * SECOND;
    uint64_t began_ns = clock_now();
    assert_false(draft_sampler_has_room(&sampler));
    assert_true(sampler.next_look_ns >= began_ns + 50 * sampler.worker_ns);
    stop();
}

TEST(the_parts_of_an_output_are_one_text_and_what_is_not_ids_is_left_out)
{
    start();
    struct draft_tally tally = replay(STR("1, 2,\n3 ,4"), STR("1,2"), STR("3, 4"));
    assert_true(tally.samples == 1 && tally.tokens == 4 && tally.steps[0] == 3 && tally.steps[2] == 2);
    const char *const others[] = {"", "1,,2", "-1", "1.5", "[1,2]", "\"a\"", "4294967296", "null"};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        assert_int_equal(replay(STR("1"), STR_NONE, str_from(others[i])).samples, 1);
    assert_int_equal(replay(STR_NONE, STR("5,6"), STR("")).tokens, 6);
    stop();
}

TEST(only_so_much_of_a_huge_sample_is_read_and_old_outputs_are_forgotten)
{
    struct buf dense = {0}, wide = {0};
    for (uint32_t i = 0; i < 400000; i++) {
        buf_add_text(&dense, i ? ",7" : "7");
        buf_printf(&wide, "%s%u", i ? ", " : "", 4000000000U + i);
    }
    start();
    assert_int_equal(replay(buf_str(&dense), buf_str(&dense), buf_str(&dense)).tokens, 65536);
    struct draft_tally tally = replay(buf_str(&wide), STR("1,2"), buf_str(&wide));
    assert_in_range(tally.tokens - 65536, 40000, 45000);
    sampler.older.tokens = sampler.newer.tokens = 1000000;
    assert_int_equal(replay(STR_NONE, STR_NONE, STR("1,2")).tokens, 1000002);
    draft_sampler_take(&sampler,
                       (struct finished_output){.back = buf_str(&wide)}); /* It stops in the middle of this. */
    stop();
    buf_free(&dense);
    buf_free(&wide);
}

RUN_TESTS(cmocka_unit_test(nothing_is_taken_while_the_budget_is_overdrawn_or_the_sampler_is_off),
          cmocka_unit_test(the_parts_of_an_output_are_one_text_and_what_is_not_ids_is_left_out),
          cmocka_unit_test(only_so_much_of_a_huge_sample_is_read_and_old_outputs_are_forgotten))
