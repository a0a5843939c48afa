#include "sim/offline/what_if_drafts.h"

#include "base/json/write.h"
#include "engines/speculation_advice.h"
#include "sim/offline/waves.h"

static double mean_wave_seconds(const struct input *input, const struct simulation_options *options,
                                const struct policy *policy, struct drafting drafting)
{
    struct hardware *fleet = mem_zalloc(options->replica_count * sizeof *fleet);
    for (size_t i = 0; i < options->replica_count; i++) {
        fleet[i] = options->fleet[i];
        fleet[i].drafting = drafting;
    }
    struct simulation_options changed = *options;
    changed.fleet = fleet;
    struct wave_outcome *outcomes = mem_zalloc(input->wave_count * sizeof *outcomes);
    simulate_waves(input, &changed, policy, 0, outcomes, NULL);
    double seconds = 0;
    for (size_t i = 0; i < input->wave_count; i++)
        seconds += outcomes[i].seconds / (double)input->wave_count;
    free(outcomes);
    free(fleet);
    return seconds;
}

struct draft_outlook draft_outlook_find(const struct input *input, const struct simulation_options *options,
                                        const struct policy *policy)
{
    struct draft_outlook outlook = {0};
    bool speculates = false;
    for (size_t i = 0; i < options->replica_count; i++)
        speculates |= options->fleet[i].drafting.accepted > 0;
    if (speculates || !input->drafts.samples)
        return outlook;
    outlook.plain_seconds = mean_wave_seconds(input, options, policy, (struct drafting){0});
    for (uint32_t depth = 1; depth <= DRAFT_DEPTHS; depth++) {
        struct drafting drafting;
        if (!drafting_set(&drafting, input->drafts.tokens_per_step[depth - 1], depth, ERROR_IGNORED))
            continue;
        double seconds = outlook.seconds[depth - 1] = mean_wave_seconds(input, options, policy, drafting);
        if (!outlook.depth || seconds * DEEPER_DRAFT_SPEEDUP < outlook.seconds[outlook.depth - 1])
            outlook.depth = depth;
    }
    return outlook;
}

static double speedup_at(const struct draft_outlook *outlook, uint32_t depth)
{
    return outlook->plain_seconds / outlook->seconds[depth - 1];
}

static const char *advise(const struct recorded_drafts *drafts, const struct draft_outlook *outlook, struct buf *flags)
{
    struct advised_engine engine = {str_from(drafts->engine), str_from(drafts->release), drafts->slots};
    return speedup_at(outlook, outlook->depth) < WORTHWHILE_SPEEDUP ? NULL
                                                                    : speculation_advise(engine, outlook->depth, flags);
}

void draft_outlook_write_text(const struct input *input, const struct draft_outlook *outlook, const char *policy,
                              struct buf *out)
{
    if (!outlook->depth)
        return;
    const struct recorded_drafts *drafts = &input->drafts;
    buf_printf(out, "\nSimulated: %s with speculation, from %u replayed output%s. Each gain is an upper estimate.\n\n",
               policy, drafts->samples, drafts->samples == 1 ? "" : "s");
    buf_printf(out, "%-11s %13s %12s %9s\n%-11s %13.2f %12.2f %8.3fx\n", "draft depth", "tokens a step", "wave seconds",
               "speed-up", "none", 1.0, outlook->plain_seconds, 1.0);
    for (uint32_t depth = 1; depth <= DRAFT_DEPTHS; depth++)
        if (outlook->seconds[depth - 1] > 0)
            buf_printf(out, "%-11u %13.2f %12.2f %8.3fx\n", depth, drafts->tokens_per_step[depth - 1],
                       outlook->seconds[depth - 1], speedup_at(outlook, depth));
    struct buf flags = {0};
    const char *caveat = advise(drafts, outlook, &flags);
    if (flags.len)
        buf_printf(out, "\nTo try a depth of %u, start the engines with:\n  %s\n", outlook->depth, buf_text(&flags));
    else if (speedup_at(outlook, outlook->depth) < WORTHWHILE_SPEEDUP)
        buf_add_text(out, "\nSuch drafts would not make these waves notably shorter.\n");
    if (caveat)
        buf_printf(out, "%s\n", caveat);
    buf_free(&flags);
}

void draft_outlook_write_json(const struct input *input, const struct draft_outlook *outlook, struct buf *out)
{
    if (!outlook->depth)
        return;
    struct buf flags = {0};
    const char *caveat = advise(&input->drafts, outlook, &flags);
    json_open_object(out, "speculation");
    json_put_int(out, "depth", outlook->depth);
    json_put_number(out, "tokens_per_step", input->drafts.tokens_per_step[outlook->depth - 1]);
    json_put_number(out, "upper_speedup", speedup_at(outlook, outlook->depth));
    json_put_text(out, "flags", flags.len ? buf_text(&flags) : NULL);
    json_put_text(out, "caveat", caveat);
    json_close_object(out);
    buf_free(&flags);
}
