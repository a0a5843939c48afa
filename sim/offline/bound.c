/* Bounds a wave's time by its longest conversation, and by its work over the whole fleet. */
#include "sim/offline/waves.h"

#include <math.h>

struct amount {
    double prefill_tokens, tokens, context_area;
    double stored_area; /* context_area, without what siblings might share */
};

static double seconds_on(const struct hardware *hardware, const struct amount *amount, double steps)
{
    return hardware->step_seconds * steps + hardware->sequence_seconds * amount->tokens +
           hardware->context_token_seconds * amount->context_area +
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

double wave_lower_bound(const struct input *input, size_t first, size_t end, const struct simulation_options *options)
{
    const struct turn *turns = input->turns.items, *opening = &turns[first];
    struct amount all = {0}, path = {0};
    double longest = 0, tool_seconds = 0, rate = 0;
    for (size_t i = first; i < end; i++) {
        bool continues = i > first && same_sample(&turns[i], &turns[i - 1]);
        if (turns[i].group != opening->group)
            opening = &turns[i];
        if (!continues)
            path = (struct amount){0};
        tool_seconds = continues ? tool_seconds + ns_to_seconds(turn_tool_ns(&turns[i], options->tool_ns)) : 0;
        double shared = options->shares_prompts ? opening->prompt_tokens : 0;
        double cached = continues ? (double)turns[i - 1].prompt_tokens + turns[i - 1].output_tokens : 0;
        add_turn(&path, &turns[i], cached, shared);
        add_turn(&all, &turns[i], opening == &turns[i] ? 0 : fmax(cached, shared), shared);
        double fastest = INFINITY;
        for (size_t r = 0; r < options->replica_count; r++)
            fastest = fmin(fastest, seconds_on(&options->fleet[r], &path, path.tokens));
        longest = fmax(longest, fastest + tool_seconds);
    }
    for (const struct hardware *hardware = options->fleet; hardware < options->fleet + options->replica_count;
         hardware++) {
        double steps = fmin(fmax(all.stored_area / hardware->kv_tokens, all.tokens / hardware->slots), all.tokens);
        rate += 1 / seconds_on(hardware, &all, steps);
    }
    return fmax(longest, 1 / rate);
}
