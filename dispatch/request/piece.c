/*
 * Ends a call that is one piece of a generation.
 *
 * Some engines report a cut without looking whether the last step drew an end token, and none says what its end tokens
 * are. That step is then drawn again, whatever it holds. Keeping it only when it looks like an end, or dropping a step
 * that the engine had checked, would give the sample two chances to stop there, and so favour short samples.
 */
#include "base/json/write.h"
#include "base/log.h"
#include "dispatch/request/call_end.h"
#include "dispatch/request/errand.h"
#include "dispatch/request/parsed_chat.h"
#include "dispatch/request/straddle.h"
#include "protocol/sse.h"

bool piece_is_cut(const struct call *call)
{
    enum finish finish = call->reply.finish;
    if (finish == FINISH_ABORT)
        return call->cut_asked && !reply_error_status(&call->reply);
    /* An unknown release may well see the end token at the limit, and that step is drawn again like any other. */
    bool at_limit =
        finish == FINISH_LENGTH || (finish == FINISH_STOP && !engine_can(call->rank->engine, CAN_SEE_END_AT_LIMIT));
    uint64_t made = tally_output_tokens(&call->tally), context = call->rank->engine->capabilities.context_tokens;
    bool fills_context = context && call->tally.prompt_tokens + made >= context;
    return at_limit && call->generation.limit && made >= call->generation.limit && !fills_context;
}

static void pass_frame(struct call *call, struct buf *data)
{
    buf_add_text(data, "\n\n");
    call->sample->request->frame(call->sample, buf_str(data));
}

static void join_frames(struct call *call, bool cut, struct str detokenised)
{
    struct joiner *joiner = call->sample->joiner;
    struct str rest = buf_str(&call->last);
    struct buf out = {0};
    bool shown = !cut || !call_is_translated(call); /* A translation's last frame holds only the ending. */
    buf_add_text(&out, "data: ");
    joiner_close(joiner, &call->reply, cut, detokenised, shown ? &out : NULL);
    if (shown)
        pass_frame(call, &out);
    rest = str_slice(rest, sse_frame_length(rest, 0), rest.len);
    for (size_t length; (length = sse_frame_length(rest, 0)); rest = str_slice(rest, length, rest.len)) {
        struct str frame = str_slice(rest, 0, length), data = sse_data(frame);
        out.len = strlen("data: ");
        if (json_type_of(data) == JSON_OBJECT && reply_read(&call->reply, data, NULL, true)) {
            joiner_trailer(joiner, &call->reply, cut ? NULL : &out);
            if (!cut)
                pass_frame(call, &out);
        } else if (!cut) {
            call->sample->request->frame(call->sample, frame);
        }
    }
    buf_free(&out);
}

/* Marks the engine as one whose generations cannot be cut, and returns whether that is news. `why` is static. */
static bool stop_cutting(struct call *call, const char *why)
{
    struct engine *engine = call->rank->engine;
    bool is_news = !engine->capabilities.uncuttable;
    engine->capabilities.uncuttable = why;
    fleet_survey(engine->fleet);
    return is_news;
}

/* Returns true if the sample is to be drawn again in one call. A streamed or aborted one is only marked. */
static bool give_up_on_unjoined_field(struct call *call)
{
    struct sample *sample = call->sample;
    if (!sample->joiner->unjoined || sample->unjoined)
        return false;
    sample->unjoined = mem_strdup(sample->joiner->unjoined);
    if (stop_cutting(call, "the engine's replies have a field that cannot be joined"))
        log_error("the field %s in the replies of %s cannot be joined, so generations are no longer cut",
                  sample->unjoined, call->rank->engine->url);
    bool ends_by_abort = sample->aborted || (call->tally.finish == FINISH_ABORT && !call->cut_asked);
    if (!call->streaming && !ends_by_abort)
        return true;
    log_warn("the field %s of request %s may cover only its last call", sample->unjoined, sample->request->id);
    return false;
}

static void draw_again_whole(struct sample *sample)
{
    sample_requeue(sample, "lost", 0, REQUEUE_REFUSED);
    sample_forfeit_tokens(sample);
}

void piece_give_up(struct call *call, const char *field)
{
    struct engine *engine = call->rank->engine;
    if (engine->capabilities.rendering.plain != CHAT_KEEPS_STATE)
        log_error("the field %s of a chat on %s does not survive a cut, so chats are no longer cut", field,
                  engine->url);
    engine->capabilities.rendering.plain = CHAT_KEEPS_STATE;
    fleet_survey(engine->fleet);
    mem_replace(&call->sample->unjoined, field);
    draw_again_whole(call->sample);
}

static void join(struct call *call, struct str detokenised)
{
    struct sample *sample = call->sample;
    bool cut = piece_is_cut(call);
    sample->straddle = call->straddle;
    sample->joiner->trims_text = call->straddle.trims;
    sample->joiner->text_bytes = call->straddle.text_bytes;
    struct buf whole = {0};
    if (call->streaming)
        join_frames(call, cut, detokenised);
    else
        joiner_close(sample->joiner, &call->reply, cut, detokenised, cut ? NULL : &whole);
    if (give_up_on_unjoined_field(call)) {
        buf_free(&whole);
        draw_again_whole(sample);
        return;
    }
    if (!cut) {
        call_end_sample(call, call->tally.finish, &whole);
        return;
    }
    if (call->streaming)
        sample->request->flush(sample, buf_str(&call->headers));
    sample->cuts++;
    sample->fruitless_cuts = sample->joiner->made_tokens ? 0 : sample->fruitless_cuts + 1;
    sample_requeue(sample, "cut", joiner_end_call(sample->joiner), REQUEUE_CUT);
}

void piece_replace_reply(struct call *call, struct buf *changed)
{
    buf_free(&call->trimmed);
    call->trimmed = buf_take(changed);
    reply_read(&call->reply, buf_str(&call->trimmed), NULL, call->streaming);
}

static void on_detokenised(struct call *call, int status, struct str json)
{
    call->has_detokenised = json_decode(json_get(json, "prompt"), &call->detokenised) ||
                            json_decode(json_get(json, "text"), &call->detokenised);
    if (!call->has_detokenised && call->is_bridge) {
        call_end_lost(call, HTTP_BROKEN, "it did not give the text in which a stop string may end");
        return;
    }
    if (!call->has_detokenised)
        text_join_doubt(&call->sample->joiner->text_join, status != 404 && piece_is_cut(call));
    piece_go_on(call);
}

static bool detokenise(struct call *call)
{
    const struct joiner *joiner = call->sample->joiner;
    const struct body *body = call->generation.body;
    bool hides = call->api->dialect.hides_partial_characters, cut = piece_is_cut(call);
    if (!joiner_text_of(joiner, &call->reply).ptr || !(joiner->text_join.open || (cut && hides)))
        return false;
    bool skip_special = !str_is(body_get(body, BODY_SKIP_SPECIAL), "false");
    bool stop_is_shown = dialect_keeps_stop(&call->api->dialect, body) && !(skip_special && hides);
    struct buf *json = errand_body(call);
    buf_add_text(json, "{\"tokens\":[");
    joiner_window(joiner, &call->reply, call->reply.finish == FINISH_STOP && !cut && !stop_is_shown, json);
    json_close_array(json);
    json_put_bool(json, "skip_special_tokens", skip_special);
    json_close_object(json);
    errand_start(call, "/detokenize", on_detokenised);
    return true;
}

void piece_go_on(struct call *call)
{
    static bool (*const stages[])(struct call * call) = {parsed_chat_render, detokenise, straddle_measure,
                                                         straddle_check, parsed_chat_derender};
    while (call->stage < COUNT_OF(stages))
        if (stages[call->stage++](call))
            return;
    join(call, piece_detokenised(call));
}

static bool was_aborted_in_queue(const struct call *call)
{
    const char *text = call->api->queued_abort_text;
    struct str message = json_get(reply_get(&call->reply, REPLY_FINISH), "message");
    return text && message.ptr && memmem(message.ptr, message.len, text, strlen(text));
}

/* A step makes one token, unless the request's stop token stands earlier: the engine then speculates unannounced. */
static uint32_t tokens_of_last_step(const struct call *call)
{
    struct str params = body_get(&call->sample->request->body, BODY_PARAMS);
    struct str stops = json_is_true(json_get(params, "ignore_eos")) ? STR_NONE : json_get(params, "stop_token_ids");
    enum reply_field field = reply_ids_field(&call->reply);
    size_t left = call->reply.at[field].count;
    struct str rest = json_elements(reply_get(&call->reply, field)), id;
    while (left > 1 && json_next(&rest, NULL, &id) && !json_array_has(stops, id))
        left--;
    return (uint32_t)left;
}

/* Takes out of a cut's last message whatever cannot be relied on. */
static void keep_only_what_is_certain(struct call *call)
{
    struct sample *sample = call->sample;
    bool aborted = call->reply.finish == FINISH_ABORT;
    if (engine_can(call->rank->engine, aborted ? CAN_SEE_END_WHEN_ABORTED : CAN_SEE_END_AT_LIMIT) ||
        !call->reply.at[reply_ids_field(&call->reply)].count)
        return;
    /* A request that had been retracted returns only the tokens that it last reported, and not all of their text. */
    if (aborted && was_aborted_in_queue(call)) {
        sample->redraws++;
    } else {
        joiner_drop_tokens(sample->joiner, &call->reply, tokens_of_last_step(call), &call->trimmed);
        reply_read(&call->reply, buf_str(&call->trimmed), NULL, call->streaming);
    }
    if (joiner_text_of(sample->joiner, &call->reply).ptr)
        text_join_distrust(&sample->joiner->text_join);
}

static bool lacks_ids(const struct call *call)
{
    const struct sample *sample = call->sample;
    uint32_t made = joiner_made_with(sample->joiner, &call->reply);
    bool knows_prompt = sample_prompt_is_counted(sample) || call->reply.at[REPLY_PROMPT_IDS].count;
    return made != tally_output_tokens(&call->tally) || (made && !knows_prompt);
}

/* An engine that passes over the ids of a chat would begin its answer again. */
static bool began_elsewhere(const struct call *call)
{
    const struct sample *sample = call->sample;
    return call->generation.body->route == ROUTE_CHAT && sample_held_tokens(sample) &&
           call->reply.at[REPLY_TOKEN_IDS].count &&
           call->tally.prompt_tokens != (uint64_t)sample_prompt_tokens(sample) + sample_held_tokens(sample);
}

void piece_end(struct call *call)
{
    if (!call->sample->joiner) /* It was cut by an abort. */
        call_begin_joining(call);
    sample_joiner(call->sample);
    bool cut = piece_is_cut(call);
    if (cut && lacks_ids(call)) {
        if (stop_cutting(call, "the engine returns no token ids"))
            log_error("%s does not return the ids of its tokens, so generations are no longer cut",
                      call->rank->engine->url);
        call_end_lost(call, HTTP_BROKEN, call->rank->engine->capabilities.uncuttable);
        return;
    }
    if (began_elsewhere(call)) {
        piece_give_up(call, "prompt_token_ids");
        return;
    }
    if (cut)
        keep_only_what_is_certain(call);
    call->straddle = call->sample->straddle;
    piece_go_on(call);
}
