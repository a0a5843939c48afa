/* Runs each row of the table of policies, and writes it as text or JSON. */
#include "sim/offline/table.h"

#include "base/json/write.h"
#include "base/settings.h"
#include "scheduler/auto/auto.h"
#include "sim/offline/waves.h"
#include "sim/offline/what_if_drafts.h"

#include <math.h>
#include <stdlib.h>

enum reference { PINNED_GROUPS, TRUE_LENGTHS, LOWER_BOUND };

struct row {
    double *seconds; /* the time of each wave */
    struct wave_outcome total;
    struct draft_outlook outlook; /* Only the row of `auto` may have one. */
};

static int policy_count(void)
{
    int count = 0;
    while (policy_name(count))
        count++;
    return count;
}

const char *table_row_name(int row)
{
    static const char *const references[] = {"pinned_groups", "auto_true_lengths", "lower_bound"};
    size_t reference = (size_t)(row - policy_count());
    return reference < COUNT_OF(references) ? references[reference] : policy_name(row);
}

bool table_row_policy(const struct input *input, int row, struct policy *policy)
{
    switch (row - policy_count()) {
    case PINNED_GROUPS:
        *policy = policy_pinned_groups;
        return true;
    case TRUE_LENGTHS:
        *policy = policy_auto;
        policy->name = table_row_name(row);
        policy->needs = HINT_EXACT_TOKENS;
        return true;
    case LOWER_BOUND:
        return false;
    default:
        *policy = *policy_at(row);
        return policy->needs != HINT_PREDICTED_TOKENS || input->predicted;
    }
}

/* The row's `seconds` are NULL if it cannot be run. */
static struct row run_row(const struct input *input, const struct simulation_options *options, int index,
                          uint32_t orders)
{
    struct policy policy;
    bool runs = table_row_policy(input, index, &policy);
    if (!runs && index != policy_count() + LOWER_BOUND)
        return (struct row){0};
    struct row row = {.seconds = mem_zalloc(input->wave_count * sizeof(double))};
    struct wave_outcome *outcomes = mem_zalloc(input->wave_count * sizeof *outcomes);
    for (uint32_t order = 0; runs && order < orders; order++) {
        simulate_waves(input, options, &policy, order, outcomes, NULL);
        for (size_t i = 0; i < input->wave_count; i++) {
            row.seconds[i] += outcomes[i].seconds / orders;
            outcome_add(&row.total, &outcomes[i], 1.0 / orders);
        }
    }
    for (size_t i = 0, first = 0, end; !runs && i < input->wave_count; i++, first = end) {
        end = input_wave_end(input, first);
        struct wave_bound bound = wave_lower_bound(input, first, end, options);
        row.seconds[i] = bound.seconds;
        row.total.seconds += bound.seconds;
        row.total.prefilled_tokens += bound.prefilled_tokens;
    }
    free(outcomes);
    return row;
}

/* The geometric mean, over waves, of one row's time over another's. */
static double ratio(const struct row *over, const struct row *under, size_t waves)
{
    double log_sum = 0;
    for (size_t i = 0; i < waves; i++)
        log_sum += log(over->seconds[i] / under->seconds[i]);
    return exp(log_sum / (double)waves);
}

static void write_row(const struct input *input, const char *name, const struct row *row, const struct row *baseline,
                      const struct row *bound, bool as_json, struct buf *out)
{
    const struct wave_outcome *total = &row->total;
    double speedup = ratio(baseline, row, input->wave_count), over_bound = ratio(row, bound, input->wave_count);
    double waves = (double)input->wave_count, requests = (double)input->turns.count;
    double over_needed = total->prefilled_tokens / bound->total.prefilled_tokens;
    if (as_json) {
        buf_printf(
            out,
            "{\"policy\":\"%s\",\"seconds\":%.9g,\"vs_least_in_flight\":%.4f,\"over_bound\":%.4f,\"requests\":%zu,"
            "\"calls\":%.0f,\"preemptions\":%.0f,\"prefilled_tokens\":%.0f,\"prefilled_over_needed\":%.4f,"
            "\"wave_seconds\":[",
            name, total->seconds, speedup, over_bound, input->turns.count, total->calls, total->preemptions,
            total->prefilled_tokens, over_needed);
        for (size_t i = 0; i < input->wave_count; i++)
            buf_printf(out, "%s%.9g", i ? "," : "", row->seconds[i]);
        json_close_array(out);
        draft_outlook_write_json(input, &row->outlook, out);
        json_close_object(out);
    } else {
        buf_printf(out, "%-18s %12.2f %8.3fx %9.2f", name, total->seconds / waves, speedup, over_bound);
        if (total->calls > 0)
            buf_printf(out, " %8.2f %12.0f %10.0f", total->calls / requests, total->preemptions / waves,
                       total->prefilled_tokens / requests);
        if (total->calls > 0 && input->has_episodes)
            buf_printf(out, " %10.2f", over_needed);
    }
    buf_add_char(out, '\n');
}

void table_write(const struct input *input, const struct simulation_options *options, unsigned rows, uint32_t orders,
                 bool as_json, struct buf *out)
{
    int baseline_index = choice_find(policy_name, STR("least_in_flight"));
    struct row baseline = run_row(input, options, baseline_index, orders);
    struct row bound = run_row(input, options, policy_count() + LOWER_BOUND, orders);
    if (!as_json)
        buf_printf(out,
                   "Simulated: %zu requests in %zu wave%s on %zu replica%s.\n\n%-18s %12s %9s %9s %8s %12s %10s%s\n",
                   input->turns.count, input->wave_count, input->wave_count == 1 ? "" : "s", options->replica_count,
                   options->replica_count == 1 ? "" : "s", "policy", "wave seconds", "speed-up", "of bound", "calls",
                   "preemptions", "prefilled", input->has_episodes ? "  of needed" : "");
    struct draft_outlook outlook = {0};
    for (int index = 0; baseline.seconds && bound.seconds && table_row_name(index); index++) {
        if (!(rows >> index & 1))
            continue;
        struct row row = index == baseline_index ? baseline : run_row(input, options, index, orders);
        if (strcmp(table_row_name(index), policy_auto.name) == 0)
            outlook = row.outlook = draft_outlook_find(input, options, &policy_auto);
        if (row.seconds)
            write_row(input, table_row_name(index), &row, &baseline, &bound, as_json, out);
        else if (!as_json)
            buf_printf(out, "%-18s needs a predicted_tokens column\n", table_row_name(index));
        if (index != baseline_index)
            free(row.seconds);
    }
    if (!as_json)
        buf_add_text(
            out,
            "\nSpeed-up is over least_in_flight. Calls and prefilled tokens are per request, preemptions per wave.\n"
            "oracle_probe_lfs, exact_length_lpt and auto_true_lengths are told the true lengths.\n");
    if (!as_json && input->has_episodes)
        buf_add_text(out, "Of needed is the prefilled tokens over those needed if none is prefilled twice.\n");
    if (!as_json)
        draft_outlook_write_text(input, &outlook, policy_auto.name, out);
    free(baseline.seconds);
    free(bound.seconds);
}
