/* Tokenizers that the simulated engines do not imitate. */
#include "protocol/text_join.h"
#include "test.h"

#define WIDE "\xe4\xb8\x96"
#define BROKEN "\xef\xbf\xbd"

/* A first piece that ends inside a character, then a second whose own text is wrong. */
static void assert_repair(const char *first, const char *detokenised, const char *expected, bool unrepaired)
{
    struct text_join text_join = {0};
    text_join_close(&text_join, str_from(first), STR_NONE, true, 0);
    assert_true(text_join.open);
    text_join_close(&text_join, STR("\"wrong\""), str_from(detokenised), false, 0);
    assert_str_is(buf_str(&text_join.text), expected);
    assert_int_equal(text_join.unrepaired, unrepaired);
    text_join_free(&text_join);
}

TEST(the_detokenised_text_is_lined_up_with_what_was_already_given)
{
    assert_repair("\" a b" BROKEN "\"", " a b" WIDE " c", " a b" WIDE " c", false);
    assert_repair("\" a b" BROKEN BROKEN "\"", "a b" WIDE " c", " a b" WIDE " c", false);
    assert_repair("\"one two three\\ufffd\"", "one<|special|> two three" WIDE, "one two three" WIDE, false);
    assert_repair("\"" BROKEN "\"", WIDE, WIDE, false);
}

TEST(without_it_the_engines_text_is_used_and_marked)
{
    assert_repair("\"a" BROKEN "\"", NULL, "awrong", true);
}

TEST(a_special_token_that_the_engine_skips_is_not_brought_back)
{
    struct text_join text_join = {0};
    text_join_close(&text_join, STR("\"a" BROKEN "\""), STR_NONE, true, 0);
    text_join_close(&text_join, STR("\"" BROKEN " <b> 1<2\""), STR("a" WIDE "</s> <b>[INST] 1<2<|end|>"), false, 0);
    assert_str_is(buf_str(&text_join.text), "a" WIDE " <b> 1<2");
    text_join_free(&text_join);
}

TEST(a_character_stays_unfinished_behind_special_tokens)
{
    struct text_join text_join = {0};
    text_join_close(&text_join, STR("\"a\""), STR("a" BROKEN "</s>[END]"), true, 0);
    assert_true(text_join.open);
    text_join_close(&text_join, STR("\"the prompt" BROKEN "b\""), STR("a" BROKEN "</s>[END]b"), true, 0);
    assert_str_is(buf_str(&text_join.text), "a" BROKEN "b");
    assert_false(text_join.open);
    text_join_free(&text_join);
}

RUN_TESTS(cmocka_unit_test(a_character_stays_unfinished_behind_special_tokens),
          cmocka_unit_test(a_special_token_that_the_engine_skips_is_not_brought_back),
          cmocka_unit_test(the_detokenised_text_is_lined_up_with_what_was_already_given),
          cmocka_unit_test(without_it_the_engines_text_is_used_and_marked))
