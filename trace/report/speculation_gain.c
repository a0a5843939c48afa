/*
 * Prefills and tools take as long as before. The rest of the wave is decoding, to which each output token adds the
 * prefill of its draft, and which then shrinks by the tokens a step. Drafting itself is taken to be free, and checking
 * a draft to read the context only once, so the gain is an upper estimate.
 */
#include "trace/report/speculation_gain.h"

#include "base/json/write.h"
#include "engines/speculation_advice.h"

struct wave_parts {
    double fixed_seconds, decode_seconds;
    double draft_seconds; /* Each token of depth adds this to a replica's steps, if they still make one token each. */
};

/* A figure that the record lacks counts as 0, which errs towards a gain. */
static double amount(const msgpack_object *map, const char *key)
{
    return fmax(field_number(map, key), 0);
}

/* Where no engine said what it found in its cache, siblings and turns are taken to have shared all that they could. */
static double prefilled_tokens(const msgpack_object *wave)
{
    double prompts = amount(wave, "prompt_tokens"), hits = field_number(wave, "prefix_hit_share");
    if (hits >= 0 && hits <= 1)
        return prompts * (1 - hits);
    return fmax(prompts - amount(wave, "repeated_tokens"), 0) * amount(wave, "groups") /
           fmax(amount(wave, "requests"), 1);
}

static struct wave_parts take_apart(const msgpack_object *wave)
{
    msgpack_object_array fleet = field_array(wave, "fleet");
    double token_seconds = 0, wall = field_number(wave, "wall_seconds"), replicas = fmax(amount(wave, "replicas"), 1);
    for (uint32_t i = 0; i < fleet.size; i++)
        token_seconds += amount(&fleet.ptr[i], "prefill_token_ns") / (double)SECOND / fleet.size;
    double tool_seconds = amount(wave, "tool_seconds") / fmax(amount(wave, "episodes"), 1);
    double fixed = fmin(token_seconds * prefilled_tokens(wave) / replicas + tool_seconds, wall);
    return (struct wave_parts){fixed, wall - fixed, token_seconds * amount(wave, "output_tokens") / replicas};
}

static void put_flags(const msgpack_object *replays, uint32_t depth, struct buf *out)
{
    struct advised_engine engine = {field_str(replays, "engine"), field_str(replays, "release"),
                                    (uint32_t)fmin(amount(replays, "slots"), UINT32_MAX)};
    struct buf flags = {0};
    const char *caveat = speculation_advise(engine, depth, &flags);
    json_put_text(out, "flags", buf_text(&flags));
    json_put_text(out, "caveat", caveat ? caveat : "");
    buf_free(&flags);
}

void speculation_gain_write(const msgpack_object *wave, struct buf *out)
{
    const msgpack_object *replays = unpack_get(wave, "speculation");
    msgpack_object_array depths = field_array(replays, "tokens_per_step");
    struct wave_parts parts = take_apart(wave);
    double least_seconds = INFINITY;
    uint32_t chosen = 0;
    for (uint32_t depth = 1; depth <= MIN(depths.size, DRAFT_DEPTHS); depth++) {
        double tokens = unpack_number(&depths.ptr[depth - 1]);
        double seconds = parts.fixed_seconds + (parts.decode_seconds + depth * parts.draft_seconds) / tokens;
        if (tokens >= 1 && tokens <= depth + 1 && seconds > 0 && seconds * DEEPER_DRAFT_SPEEDUP < least_seconds) {
            least_seconds = seconds;
            chosen = depth;
        }
    }
    if (!chosen)
        return;
    json_open_object(out, "speculation");
    json_put_number(out, "samples", amount(replays, "samples"));
    json_put_int(out, "depth", chosen);
    json_put_number(out, "tokens_per_step", unpack_number(&depths.ptr[chosen - 1]));
    json_put_number(out, "seconds", least_seconds);
    json_put_bool(out, "worthwhile", least_seconds * WORTHWHILE_SPEEDUP <= parts.fixed_seconds + parts.decode_seconds);
    put_flags(replays, chosen, out);
    json_close_object(out);
}
