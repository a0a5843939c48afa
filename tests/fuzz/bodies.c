/* Generation requests and replies, through all that reads, rewrites, joins or merges them. */
#include "engines/generation.h"
#include "protocol/agent_reply.h"
#include "protocol/answer.h"
#include "protocol/cut_rules.h"
#include "protocol/derender.h"
#include "protocol/join.h"
#include "protocol/merge.h"
#include "protocol/rewrite.h"
#include "protocol/stop_strings.h"
#include "tests/fuzz/fuzz.h"

static void try_request(enum route route, struct str text)
{
    struct body body;
    struct error error;
    body_start(&body, route);
    if (!body_finish(&body, text, &error))
        return;
    struct buf scratch = {0}, why_not = {0}, headers = {0}, sent = {0};
    const struct generation_api *api = route == ROUTE_VLLM_GENERATE ? &generation_vllm : &generation_sglang;
    struct prompt prompt = prompt_read(&body, body_get(&body, body_prompt_field(&body)), &scratch);
    struct rewrite rewrite = {0};
    if (!body.batched && body.n == 1 && body_can_cut(&body, &api->dialect, &why_not)) {
        struct str stops = body_get(&body, BODY_STOP);
        stop_strings_find(stops, text, text.len / 2, STOP_THAT_ENDS_FIRST);
        stop_strings_have_begun(stops, text);
        rewrite.without_stops = body_needs(&body, &prompt) >> RESUME_STOPS & 1;
        rewrite.prompt_ids = prompt.is_ids ? STR_NONE : STR("3");
        rewrite.chat_ids_field = api->dialect.chat_ids_field;
        rewrite.held_ids = STR("1,2");
        rewrite.held_tokens = rewrite.max_tokens = 2;
    }
    struct splice splice = {0};
    struct str parts[HTTP_MAX_BODY_PARTS];
    rewrite_body(&body, &rewrite, &splice);
    static struct engine engine = {.capabilities.ranks = 2};
    api->address(&(struct generation_call){.engine = &engine, .body = &body, .id = "id", .is_single = true}, &splice,
                 &headers);
    for (size_t i = 0, count = splice_parts(&splice, text, parts, COUNT_OF(parts)); i < count; i++)
        buf_add_str(&sent, parts[i]);
    assert(json_parse(buf_str(&sent), NULL).ptr);
    splice_free(&splice);
    buf_free(&scratch);
    buf_free(&why_not);
    buf_free(&headers);
    buf_free(&sent);
}

static void try_reply(struct str text, bool cumulative)
{
    struct reply reply;
    struct tally tally = {0};
    if (!reply_read(&reply, text, &tally, !cumulative))
        return;
    reply_version(&reply);
    reply_error_status(&reply);
    struct buf out = {0};
    struct joiner *joiner = joiner_new(3);
    joiner->style.cumulative = cumulative;
    joiner->style.prompt_is_text = reply.at[REPLY_PROMPT_IDS].end;
    joiner->style.is_parsed = cumulative && reply.at[REPLY_REASONING].end;
    joiner->style.joins_content = cumulative && reply.at[REPLY_MESSAGE].end && !joiner->style.is_parsed;
    derender_chat_apply(&reply, &reply, &out);
    joiner_tail(joiner, &reply, 2, &out);
    joiner_window(joiner, &reply, false, &out);
    joiner_close(joiner, &reply, true, STR_NONE, cumulative ? NULL : &out);
    joiner_end_call(joiner);
    joiner_drop_tokens(joiner, &reply, 1, &out);
    joiner_close(joiner, &reply, false, STR_NONE, &out);
    joiner_free(joiner);

    struct merger merger = {0};
    merge_part(&merger, 1, 2, text, &out);
    merge_part(&merger, 0, 2, text, &out);
    merge_envelope(&merger, &out, &(size_t){0});
    merger_free(&merger);
    buf_free(&out);
}

static void try_agents_reply(enum route route, struct str text, bool is_frame)
{
    struct reply reply;
    struct tally tally = {0};
    struct answer answer = {0};
    if (reply_read_on(route, &reply, text, &tally, is_frame) && !reply_error_status(&reply))
        answer_add(&answer, &reply, route == ROUTE_SKYRL_GENERATE);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct str text;
    unsigned choice = take_choice(data, size, &text);
    try_request((enum route)(choice % LANE_COUNT), text);
    try_reply(text, choice & 4);
    try_agents_reply((enum route)(choice % LANE_COUNT), text, choice & 16);
    return 0;
}
