/*
 * An engine looks for stop strings only in its own call's output. That is enough after a cut at which no string has
 * begun, and no character is unfinished. After any other, the sample goes on by bridges: calls of one token each, with
 * no stop strings. We match after each as the engine would have, so no token is ever dropped or drawn twice.
 *
 * vLLM matches in the text that it would return, and only once a token has added whole characters to that. SGLang
 * matches in the spelling of its last few tokens, special ones too: one more than its longest stop string takes.
 */
#include "dispatch/request/straddle.h"

#include "base/json/write.h"
#include "dispatch/request/call_end.h"
#include "dispatch/request/errand.h"
#include "protocol/derender.h"
#include "protocol/stop_strings.h"

#define SKIPPED_TOKENS 256 /* So many special tokens may lie inside a stop string, and add no text to it. */

static struct str stops_of(const struct sample *sample)
{
    return body_get(&sample->request->body, BODY_STOP);
}

bool straddle_needs_bridge(const struct sample *sample)
{
    return sample->needs >> RESUME_STOPS & 1 && sample_held_tokens(sample) &&
           (sample->straddle.in_doubt || sample->joiner->text_join.open);
}

static bool needs_check(const struct call *call)
{
    bool ends = call->reply.finish == FINISH_STOP || call->reply.finish == FINISH_LENGTH;
    return call->sample->needs >> RESUME_STOPS & 1 && call->reply.at[reply_ids_field(&call->reply)].count &&
           (piece_is_cut(call) || (call->is_bridge && ends));
}

/* A bridge's token may have ended the sample, so it cannot be kept unchecked. Other pieces were checked by the engine.
 */
static void go_on_without_text(struct call *call)
{
    if (call->is_bridge) {
        call_end_lost(call, HTTP_BROKEN, "it did not spell the tokens in which a stop string may end");
        return;
    }
    call->straddle.in_doubt = true;
    piece_go_on(call);
}

static void end_at_stop(struct call *call, struct str stop)
{
    const struct reply *reply = &call->reply;
    struct splice splice = {0};
    if (json_type_of(reply_get(reply, REPLY_FINISH)) == JSON_OBJECT) {
        buf_printf(splice_replace(&splice, reply->at[REPLY_FINISH]), "{\"type\":\"stop\",\"matched\":%.*s}",
                   (int)stop.len, stop.ptr);
    } else {
        buf_add_text(splice_replace(&splice, reply->at[REPLY_FINISH]), "\"stop\"");
        if (reply->at[REPLY_STOP_REASON].end)
            buf_add_str(splice_replace(&splice, reply->at[REPLY_STOP_REASON]), stop);
    }
    struct buf changed = {0};
    splice_apply(&splice, reply->text, &changed);
    splice_free(&splice);
    piece_replace_reply(call, &changed);
    call->tally.finish = FINISH_STOP;
}

static bool keeps_stop(const struct call *call)
{
    return dialect_keeps_stop(&call->api->dialect, call->generation.body);
}

/* vLLM looks for none until the sample has its `min_tokens`. */
static struct stop_match match_as_vllm(const struct call *call, struct str text, size_t checked)
{
    uint32_t least = json_count_or(body_get(call->generation.body, BODY_MIN_TOKENS), 0);
    return call->is_bridge && sample_held_tokens(call->sample) >= least
               ? stop_strings_find(stops_of(call->sample), text, checked, STOP_THAT_ENDS_FIRST)
               : (struct stop_match){0};
}

static void trim_at(struct call *call, struct stop_match match)
{
    call->straddle.trims = match.stop.ptr;
    call->straddle.text_bytes = keeps_stop(call) ? match.end : match.start;
}

static void check_joined_text(struct call *call)
{
    struct text_join joined;
    joiner_preview_text(call->sample->joiner, &call->reply, piece_detokenised(call), &joined);
    struct str text = buf_str(&joined.text);
    struct straddle *straddle = &call->straddle;
    struct stop_match match = joined.open ? (struct stop_match){0} : match_as_vllm(call, text, straddle->text_bytes);
    if (!call->is_bridge || !joined.open)
        straddle->text_bytes = text.len;
    straddle->in_doubt = joined.open || stop_strings_have_begun(stops_of(call->sample), text);
    if (match.stop.ptr) {
        trim_at(call, match);
        end_at_stop(call, match.stop);
    }
    text_join_free(&joined);
}

/* A token that adds no text is either skipped, or leaves a character unfinished. */
static void on_derendered(struct call *call, int status, struct str json)
{
    (void)status;
    struct str rest = json_elements(json_get(json, "choices")), choice;
    struct buf now = {0}, before = {0};
    bool got = json_next(&rest, NULL, &choice) && json_decode(json_get(choice, "text"), &now);
    if (json_next(&rest, NULL, &choice))
        got &= json_decode(json_get(choice, "text"), &before);
    struct stop_match match = match_as_vllm(call, buf_str(&now), before.len);
    call->straddle.in_doubt = now.len <= before.len || stop_strings_have_begun(stops_of(call->sample), buf_str(&now));
    buf_free(&now);
    buf_free(&before);
    if (got && match.stop.ptr)
        end_at_stop(call, match.stop);
    (got ? piece_go_on : go_on_without_text)(call);
}

static void ask_to_derender(struct call *call)
{
    struct buf ids = {0};
    joiner_tail(call->sample->joiner, &call->reply, stop_strings_longest(stops_of(call->sample)) + SKIPPED_TOKENS,
                &ids);
    const char *comma = memrchr(ids.ptr, ',', ids.len);
    struct str lists[] = {buf_str(&ids), str_slice(buf_str(&ids), 0, comma ? (size_t)(comma - ids.ptr) : 0)};
    bool skip_special =
        !call->sample->is_parsed && !str_is(body_get(call->generation.body, BODY_SKIP_SPECIAL), "false");
    derender_text_write(lists, comma ? 2 : 1, skip_special, errand_body(call));
    buf_free(&ids);
    errand_start(call, DERENDER_TEXT_PATH, on_derendered);
}

static void on_spelled(struct call *call, int status, struct str json)
{
    (void)status;
    struct buf tail = {0};
    bool got = json_decode(json_get(json, "text"), &tail);
    struct str stops = stops_of(call->sample), text = buf_str(&tail);
    struct stop_match match = stop_strings_find(stops, text, 0, STOP_LISTED_FIRST);
    call->straddle.in_doubt = text_ends_inside_character(text) || stop_strings_have_begun(stops, text);
    buf_free(&tail);
    if (call->is_bridge && match.stop.ptr) { /* It trims where the string first stands in the text, if it does. */
        struct text_join joined;
        joiner_preview_text(call->sample->joiner, &call->reply, piece_detokenised(call), &joined);
        trim_at(call, stop_strings_find(match.stop, buf_str(&joined.text), 0, STOP_LISTED_FIRST));
        text_join_free(&joined);
        end_at_stop(call, match.stop);
    }
    (got ? piece_go_on : go_on_without_text)(call);
}

static void ask_to_spell(struct call *call)
{
    struct buf *json = errand_body(call);
    buf_add_text(json, "{\"skip_special_tokens\":false,\"tokens\":[");
    joiner_tail(call->sample->joiner, &call->reply, call->straddle.window_tokens, json);
    buf_add_text(json, "]}");
    errand_start(call, "/detokenize", on_spelled);
}

static void on_measured(struct call *call, int status, struct str json)
{
    (void)status;
    for (struct str rest = json_elements(json_get(json, "count")), count; json_next(&rest, NULL, &count);)
        call->straddle.window_tokens =
            MAX(call->straddle.window_tokens, MIN(json_count_or(count, 0), LONGEST_STOP_BYTES) + 1);
    piece_go_on(call);
}

bool straddle_measure(struct call *call)
{
    if (!needs_check(call) || !call->api->dialect.matches_stops_in_tokens || call->straddle.window_tokens)
        return false;
    struct buf *json = errand_body(call);
    buf_add_text(json, "{\"add_special_tokens\":false,\"prompt\":[");
    buf_add_str(json, stop_strings_of(stops_of(call->sample)));
    buf_add_text(json, "]}");
    errand_start(call, "/tokenize", on_measured);
    return true;
}

bool straddle_check(struct call *call)
{
    if (!needs_check(call))
        return false;
    if (call->api->dialect.matches_stops_in_tokens) {
        (call->straddle.window_tokens ? ask_to_spell : go_on_without_text)(call);
        return true;
    }
    if (joiner_text_of(call->sample->joiner, &call->reply).ptr) {
        check_joined_text(call);
        return false;
    }
    if (call->reply.finish == FINISH_STOP && !keeps_stop(call)) /* A stop token adds no text. */
        return false;
    ask_to_derender(call);
    return true;
}
