/*
 * Each piece of a chat is a chat call, whose prompt is given as ids. The engine's parser sees only that piece, so its
 * message is replaced by what derendering makes of all the tokens so far. That is done at every cut too, since a
 * trainer may abort the sample while no engine has it.
 */
#include "dispatch/request/parsed_chat.h"

#include "dispatch/request/call_end.h"
#include "dispatch/request/errand.h"
#include "protocol/derender.h"

/* Returns true if the errand's status has ended the call. */
static bool end_if_failed(struct call *call, int status)
{
    if (status / 100 == 4 && status != 429)
        piece_give_up(call, "message");
    else if (status != 200)
        call_end_lost(call, HTTP_BROKEN, "it did not render or derender a chat that was cut");
    return status != 200;
}

/* The engine was tried with other chats when it was found, so this seldom finds anything. */
static void on_rendered(struct call *call, int status, struct str json)
{
    if (end_if_failed(call, status))
        return;
    if (rendered_keeps_state(json, body_get(call->generation.body, BODY_STOP)) || !rendered_shows_specials(json))
        piece_give_up(call, "sampling_params");
    else
        piece_go_on(call);
}

static bool has_new_tokens(const struct call *call)
{
    return call->sample->is_parsed && call->reply.at[REPLY_TOKEN_IDS].count;
}

bool parsed_chat_render(struct call *call)
{
    if (!has_new_tokens(call) || sample_held_tokens(call->sample) || !piece_is_cut(call))
        return false;
    buf_add_str(errand_body(call), call->generation.body->text);
    errand_start(call, RENDER_CHAT_PATH, on_rendered);
    return true;
}

static void on_derendered(struct call *call, int status, struct str json)
{
    if (end_if_failed(call, status))
        return;
    struct reply derendered;
    struct buf changed = {0};
    if (!json.ptr || !reply_read(&derendered, json, NULL, false) ||
        !derender_chat_apply(&derendered, &call->reply, &changed)) {
        piece_give_up(call, "message");
        return;
    }
    piece_replace_reply(call, &changed);
    call->answer = (struct answer){0};
    answer_add(&call->answer, &call->reply, false);
    piece_go_on(call);
}

bool parsed_chat_derender(struct call *call)
{
    const struct joiner *joiner = call->sample->joiner;
    if (!has_new_tokens(call) || !joiner->held_tokens)
        return false;
    struct buf ids = {0};
    joiner_tail(joiner, &call->reply, SIZE_MAX, &ids);
    derender_chat_write(call->generation.body, joiner_prompt_ids(joiner), buf_str(&ids), &call->reply,
                        errand_body(call));
    buf_free(&ids);
    errand_start(call, DERENDER_CHAT_PATH, on_derendered);
    return true;
}
