/* Orders of calls that the end-to-end tests reach only by chance. */
#include "protocol/join.h"
#include "test.h"

#define REPLY(ids, meta) "{\"text\":\"\",\"output_ids\":[" ids "],\"meta_info\":{" meta "}}"

/* `out` is NULL for a call that is cut. */
static void add_call(struct joiner *joiner, const char *text, struct buf *out)
{
    struct reply reply;
    assert_true(reply_read(&reply, str_from(text), NULL, false));
    joiner->style.cumulative = true;
    joiner_close(joiner, &reply, !out, STR_NONE, out);
    joiner_end_call(joiner);
}

TEST(the_prompt_is_described_by_the_first_call_that_makes_a_token)
{
    const char *empty_calls[] = {REPLY("", "\"id\":\"a\""),
                                 REPLY("", "\"id\":\"a\",\"cached_tokens\":0,\"input_token_logprobs\":[]")};
    for (size_t i = 0; i < COUNT_OF(empty_calls); i++) {
        struct joiner *joiner = joiner_new(2);
        struct buf out = {0};
        add_call(joiner, empty_calls[i], NULL);
        add_call(joiner, REPLY("7", "\"id\":\"b\",\"cached_tokens\":1,\"input_token_logprobs\":[[null,6,null]]"), NULL);
        add_call(joiner, REPLY("8", "\"id\":\"c\",\"cached_tokens\":2,\"input_token_logprobs\":[[null,7,null]]"), &out);
        assert_str_is(buf_str(&out),
                      REPLY("7,8", "\"id\":\"a\",\"cached_tokens\":1,\"input_token_logprobs\":[[null,6,null]]"));
        buf_free(&out);
        joiner_free(joiner);
    }
}

RUN_TESTS(cmocka_unit_test(the_prompt_is_described_by_the_first_call_that_makes_a_token))
