/* Makes up the prompt, the body and the headers of a replayed request. */
#include "cli/replay/request.h"

#include "base/hash.h"
#include "base/json/write.h"

/* Every vocabulary has these ids, and in byte-level and SentencePiece ones they are whole ASCII characters. */
#define FIRST_FILLER 36
#define FILLERS 58

#define SALTED_TOKENS 4 /* So many ids of a supplied prompt change. Models treat the first specially, so it stays. */

static const struct recording *recording_of(const struct replay_work *work, const struct turn *turn)
{
    return map_get(&work->recordings, turn->request_key);
}

const id_vec *replay_forced_tokens(const struct replay_work *work, const struct turn *turn)
{
    const struct recording *recording = recording_of(work, turn);
    return recording && recording->output.count ? &recording->output : NULL;
}

uint32_t replay_length(const struct replay_work *work, const struct turn *turn)
{
    const id_vec *forced = replay_forced_tokens(work, turn);
    return forced ? (uint32_t)forced->count : turn->output_tokens;
}

static uint32_t next_filler(uint64_t *state)
{
    return FIRST_FILLER + (uint32_t)(random_next(state) % FILLERS);
}

void replay_make_prompt(const struct replay_work *work, const struct turn *turn, id_vec *context)
{
    const struct recording *recording = recording_of(work, turn);
    if (recording && recording->prompt.count) {
        context->count = 0;
        VEC_FOR_EACH (id, &recording->prompt) {
            size_t at = context->count;
            bool salted = work->salt && at >= 1 && at <= SALTED_TOKENS;
            VEC_ADD(context, salted ? next_filler(&(uint64_t){work->salt + ((uint64_t)*id << 32) + at}) : *id);
        }
        return;
    }
    /* A group has one prompt, in every wave. What a later turn adds is its own. */
    uint64_t state = hash_str(str_from(turn->group->text), work->salt + (context->count ? turn->line : 0));
    context->count = MIN(context->count, turn->prompt_tokens);
    while (context->count < turn->prompt_tokens)
        VEC_ADD(context, next_filler(&state));
}

static void put_ids(struct buf *out, const char *key, const id_vec *ids)
{
    json_open_array(out, key);
    VEC_FOR_EACH (id, ids)
        json_put_int(out, NULL, *id);
    json_close_array(out);
}

void replay_write_body(const struct replay_work *work, const struct turn *turn, const id_vec *prompt, struct buf *out)
{
    const id_vec *forced = replay_forced_tokens(work, turn);
    json_open_object(out, NULL);
    json_put_raw(out, "model", work->model);
    put_ids(out, "prompt", prompt);
    json_put_int(out, "max_tokens", replay_length(work, turn));
    json_put_bool(out, "ignore_eos", true);
    json_put_bool(out, "return_token_ids", true);
    if (forced) {
        json_open_object(out, "vllm_xargs");
        json_put_int(out, "tailgate_start", (int64_t)prompt->count);
        put_ids(out, "tailgate_tokens", forced);
        json_close_object(out);
    }
    json_close_object(out);
}

/* A run under an oracle policy records the true lengths as its predictions. */
bool replay_may_hint(const struct turn *turns, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (turns[i].predicted_tokens && turns[i].predicted_tokens != turns[i].output_tokens)
            return true;
    return false;
}

void replay_write_hints(const struct replay_work *work, const struct turn *turn, bool with_prediction, struct buf *out)
{
    uint32_t length = replay_length(work, turn);
    buf_printf(out, "X-Tailgate-Group: %llu\r\n", (unsigned long long)turn->group->order);
    buf_printf(out, "X-Tailgate-Apparent-Limit: %u\r\n", turn->max_tokens ? MAX(turn->max_tokens, length) : INT32_MAX);
    buf_printf(out, "X-Tailgate-Exact-Tokens: %u\r\n", length);
    if (with_prediction && turn->predicted_tokens)
        buf_printf(out, "X-Tailgate-Predicted-Tokens: %u\r\n", turn->predicted_tokens);
}
