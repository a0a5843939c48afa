/* The drafter against a slow one that drafts afresh at every step, as an engine does. */
#include "base/hash.h"
#include "tests/unit/test.h"
#include "trace/drafter.h"

#define MOST_TOKENS 400

static void slow_draft(const uint32_t *text, uint32_t length, uint32_t depth, uint32_t *draft)
{
    uint32_t longest = 0, from = length;
    for (uint32_t end = 1; end < length; end++) {
        uint32_t match = 0;
        while (match < 24 && match < end && text[end - 1 - match] == text[length - 1 - match])
            match++;
        if (match && match >= longest) {
            longest = match;
            from = end;
        }
    }
    for (uint32_t i = 0; i < depth; i++)
        draft[i] = text[MIN(from + i, length - 1)];
}

static uint64_t slow_steps(const uint32_t *tokens, uint32_t prompt, uint32_t count, uint32_t depth)
{
    uint64_t steps = 1;
    for (uint32_t length = prompt + 1; length < count; steps++) {
        uint32_t draft[DRAFT_DEPTHS], kept = 0;
        slow_draft(tokens, length, depth, draft);
        while (kept < depth && length + kept < count && draft[kept] == tokens[length + kept])
            kept++;
        length += kept + 1;
    }
    return steps;
}

/* Fresh tokens from a small or a large vocabulary, among copies of earlier passages that may overlap themselves. */
static void write_text(uint32_t *tokens, uint32_t count, uint64_t *seed)
{
    const uint32_t vocabularies[] = {1, 2, 5, 50, UINT32_MAX};
    uint32_t vocabulary = vocabularies[random_next(seed) % COUNT_OF(vocabularies)];
    for (uint32_t at = 0; at < count;) {
        uint32_t copied = at && random_unit(seed) < 0.2 ? (uint32_t)(random_next(seed) % 40) : 0;
        for (uint32_t from = copied ? (uint32_t)(random_next(seed) % at) : 0; copied && at < count; copied--)
            tokens[at++] = tokens[from++];
        if (at < count)
            tokens[at++] = (uint32_t)(random_next(seed) % vocabulary);
    }
}

TEST(every_depth_takes_as_many_steps_as_with_the_slow_drafter)
{
    uint64_t seed = 0;
    for (int round = 0; round < 400; round++) {
        uint32_t tokens[MOST_TOKENS], count = 1 + (uint32_t)(random_next(&seed) % (round % 4 ? MOST_TOKENS : 6));
        uint32_t prompt = round % 3 ? (uint32_t)(random_next(&seed) % count) : 0;
        write_text(tokens, count, &seed);
        struct draft_tally tally = drafter_replay(tokens, prompt, count);
        assert_int_equal(tally.tokens, count - prompt);
        for (uint32_t depth = 1; depth <= DRAFT_DEPTHS; depth++)
            assert_int_equal(tally.steps[depth - 1], slow_steps(tokens, prompt, count, depth));
    }
}

TEST(a_copy_of_the_prompt_takes_a_step_for_each_draft_and_new_text_one_for_each_token)
{
    uint32_t tokens[200];
    for (uint32_t i = 0; i < COUNT_OF(tokens); i++)
        tokens[i] = i % 100;
    assert_int_equal(drafter_replay(tokens, 100, 181).steps[3], 1 + 80 / 5);
    assert_int_equal(drafter_replay(tokens, 10, 100).steps[7], 90);
}

RUN_TESTS(cmocka_unit_test(every_depth_takes_as_many_steps_as_with_the_slow_drafter),
          cmocka_unit_test(a_copy_of_the_prompt_takes_a_step_for_each_draft_and_new_text_one_for_each_token))
