#include "cli/replay/request.h"

#include "base/hash.h"
#include "base/json/write.h"

/* Every vocabulary has these ids, and in byte-level and SentencePiece ones they are whole ASCII characters. */
#define FIRST_FILLER 36
#define FILLERS 58

#define SALTED_TOKENS 4 /* of a supplied prompt, after its first, which models treat specially */

static const struct recording *recording_of(const struct replay_work *work, const struct turn *turn)
{
    return map_get(&work->recordings, turn->request_key);
}

const struct buf *replay_forced_tokens(const struct replay_work *work, const struct turn *turn)
{
    const struct recording *recording = recording_of(work, turn);
    return recording && recording->output.len ? &recording->output : NULL;
}

uint32_t replay_length(const struct replay_work *work, const struct turn *turn)
{
    const struct buf *forced = replay_forced_tokens(work, turn);
    return forced ? ids_count(forced) : turn->output_tokens;
}

static uint32_t next_filler(uint64_t *state)
{
    return FIRST_FILLER + (uint32_t)(random_next(state) % FILLERS);
}

void replay_make_prompt(const struct replay_work *work, const struct turn *turn, struct buf *context)
{
    const struct recording *recording = recording_of(work, turn);
    if (recording && recording->prompt.len) {
        context->len = 0;
        buf_add_str(context, buf_str(&recording->prompt));
        uint32_t *ids = (uint32_t *)context->ptr;
        for (uint32_t i = 1; work->salt && i <= SALTED_TOKENS && i < ids_count(context); i++)
            ids[i] = next_filler(&(uint64_t){work->salt + ((uint64_t)ids[i] << 32) + i});
        return;
    }
    /* A group has one prompt, in every wave. What a later turn adds is its own. */
    uint64_t state = hash_str(str_from(turn->group->text), work->salt + (context->len ? turn->line : 0));
    context->len = MIN(context->len, turn->prompt_tokens * sizeof(uint32_t));
    while (ids_count(context) < turn->prompt_tokens)
        buf_add(context, &(uint32_t){next_filler(&state)}, sizeof(uint32_t));
}

static void put_ids(struct buf *out, const char *key, const struct buf *ids)
{
    json_open_array(out, key);
    for (uint32_t i = 0; i < ids_count(ids); i++)
        json_put_int(out, NULL, ((const uint32_t *)ids->ptr)[i]);
    json_close_array(out);
}

void replay_write_body(const struct replay_work *work, const struct turn *turn, const struct buf *prompt,
                       struct buf *out)
{
    const struct buf *forced = replay_forced_tokens(work, turn);
    json_open_object(out, NULL);
    json_put_raw(out, "model", work->model);
    put_ids(out, "prompt", prompt);
    json_put_int(out, "max_tokens", replay_length(work, turn));
    json_put_bool(out, "ignore_eos", true);
    json_put_bool(out, "return_token_ids", true);
    if (forced) {
        json_open_object(out, "vllm_xargs");
        json_put_int(out, "tailgate_start", ids_count(prompt));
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
