/* Simulates a trace's waves as they were run, and warns if too many come out at another length. */
#include "sim/offline/fleet_check.h"

#include "base/log.h"
#include "base/settings.h"
#include "sim/offline/table.h"
#include "sim/offline/waves.h"

#include <math.h>
#include <stdlib.h>

#define TOLERANCE 1.25     /* The luck of placement moves a wave by less than this factor. */
#define LEAST_SECONDS 0.05 /* A shorter wave says more of the network than of the fleet. */

struct comparison {
    size_t waves, misses;
    double worst_error, worst_seconds, worst_recorded_seconds;
};

/* A wave whose policy cannot be run is compared under the baseline. */
static int row_of(const struct input *input, const struct recorded_wave *wave)
{
    struct policy policy;
    bool runs = wave->policy >= 0 && table_row_policy(input, wave->policy, &policy);
    return runs ? wave->policy : choice_find(policy_name, STR("least_in_flight"));
}

static void compare_row(const struct input *input, const struct simulation_options *options, int row,
                        struct comparison *comparison)
{
    struct wave_outcome *outcomes = NULL;
    for (size_t i = 0, first = 0; i < input->wave_count; i++, first = input_wave_end(input, first)) {
        const struct recorded_wave *wave = map_get(&input->recorded_waves, input->turns.items[first].wave->order);
        if (!wave || !(wave->seconds >= LEAST_SECONDS) || row_of(input, wave) != row)
            continue;
        if (!outcomes) {
            struct policy policy;
            table_row_policy(input, row, &policy);
            outcomes = mem_zalloc(input->wave_count * sizeof *outcomes);
            simulate_waves(input, options, &policy, 0, outcomes, NULL);
        }
        double error = fabs(log(outcomes[i].seconds / wave->seconds));
        comparison->waves++;
        comparison->misses += error > log(TOLERANCE);
        if (error > comparison->worst_error)
            *comparison =
                (struct comparison){comparison->waves, comparison->misses, error, outcomes[i].seconds, wave->seconds};
    }
    free(outcomes);
}

void check_fleet_against_trace(const struct input *input, const struct simulation_options *options)
{
    struct comparison found = {0};
    for (int row = 0; input->recorded_waves.count && table_row_name(row); row++)
        compare_row(input, options, row, &found);
    if (3 * found.misses > found.waves)
        log_warn(
            "this fleet does not reproduce the trace, so the table may not hold for that run: %zu of %zu waves are "
            "off by more than %.0f%%, and the worst takes %.3g s here against %.3g s there; check --fleet, "
            "--arrival and --tool-time",
            found.misses, found.waves, 100 * (TOLERANCE - 1), found.worst_seconds, found.worst_recorded_seconds);
    else if (found.waves)
        log_info(
            "this fleet reproduces %zu of the trace's %zu waves within %.0f%%; the worst takes %.3g s here against "
            "%.3g s there",
            found.waves - found.misses, found.waves, 100 * (TOLERANCE - 1), found.worst_seconds,
            found.worst_recorded_seconds);
}
