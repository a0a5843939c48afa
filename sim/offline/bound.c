/* Bounds a wave's time by its slowest episode, and by its work over the whole fleet. */
#include "sim/offline/waves.h"

#include <math.h>

struct amount {
    double prefill_tokens, tokens, context_area;
    double stored_area; /* context_area, without what siblings might share */
};

static double seconds_on(const struct hardware *hardware, const struct amount *amount, double steps)
{
    return hardware_decode_seconds(hardware, steps, amount->tokens, amount->context_area) +
           hardware->prefill_token_seconds * amount->prefill_tokens;
}

static void add_turn(struct amount *amount, const struct turn *turn, double cached_tokens, double shared_tokens)
{
    double tokens = turn->output_tokens, area = tokens * (turn->prompt_tokens + (tokens - 1) / 2);
    amount->prefill_tokens += fmax(turn->prompt_tokens - cached_tokens, 0);
    amount->tokens += tokens;
    amount->context_area += area;
    amount->stored_area += area - tokens * fmin(shared_tokens, turn->prompt_tokens);
}

/* The most that a cache can hold of the turn after `before`. A prompt that is too short to share is stored apart. */
static double left_by(const struct turn *before, double shared_tokens)
{
    return (double)before->prompt_tokens + before->output_tokens +
           (before->prompt_tokens < shared_tokens ? shared_tokens : 0);
}

static double seconds_alone(const struct simulation_options *options, const struct turn *turn, double cached_tokens)
{
    struct amount amount = {0};
    double fastest = INFINITY;
    add_turn(&amount, turn, cached_tokens, 0);
    for (size_t r = 0; r < options->replica_count; r++)
        fastest = fmin(fastest, seconds_on(&options->fleet[r], &amount, amount.tokens));
    return fastest;
}

struct wave_bound wave_lower_bound(const struct input *input, size_t first, size_t end,
                                   const struct simulation_options *options)
{
    const struct turn *turns = input->turns.items, *opening = &turns[first];
    struct amount all = {0};
    double longest = 0, path = 0, rate = 0;
    for (size_t i = first; i < end; i++) {
        bool continues = i > first && same_sample(&turns[i], &turns[i - 1]);
        if (turns[i].group != opening->group)
            opening = &turns[i];
        double shared = options->shares_prompts ? opening->prompt_tokens : 0;
        double cached = continues ? left_by(&turns[i - 1], shared) : 0;
        add_turn(&all, &turns[i], opening == &turns[i] ? 0 : fmax(cached, shared), shared);
        path = continues ? path + ns_to_seconds(turn_tool_ns(&turns[i], options->tool_ns)) : 0;
        path += seconds_alone(options, &turns[i], cached);
        longest = fmax(longest, path);
    }
    for (const struct hardware *hardware = options->fleet; hardware < options->fleet + options->replica_count;
         hardware++) {
        double steps = fmin(fmax(all.stored_area / hardware->kv_tokens, all.tokens / hardware->slots), all.tokens);
        rate += 1 / seconds_on(hardware, &all, steps);
    }
    return (struct wave_bound){fmax(longest, 1 / rate), all.prefill_tokens};
}
