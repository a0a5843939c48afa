/* Runs each policy under an asynchronous trainer, and writes the table as text or JSON. */
#include "base/settings.h"
#include "sim/offline/async_trainer.h"
#include "sim/offline/table.h"
#include "sim/offline/trainer.h"

/* cli/config.c tells users of these. */
#define DEFAULT_BATCHES_IN_FLIGHT 4
#define MEASURED_TURNOVERS 4

bool async_complete(struct trainer *trainer, const struct input *input, struct error *error)
{
    if (!trainer->groups_in_flight)
        return FAIL(
            error,
            "--batch-groups and --staleness-limit describe an asynchronous trainer; give --groups-in-flight too");
    if (trainer->look_ahead)
        return FAIL(error,
                    "--look-ahead counts waves, and a trainer with --groups-in-flight sends none; give one of the two");
    if (trainer->modes & (trainer->modes - 1))
        return FAIL(error, "with --groups-in-flight the table compares policies, so --modes must name one mode");
    if (!trainer->modes)
        trainer->modes = 1U << MODE_KEEP;
    if (!trainer->batch_groups)
        trainer->batch_groups = MAX(trainer->groups_in_flight / DEFAULT_BATCHES_IN_FLIGHT, 1);
    if (!trainer->staleness_limit)
        trainer->staleness_limit = async_steps_to_turn_over(trainer) - 1;
    if (!trainer->train_ns)
        trainer->train_ns = DEFAULT_TRAIN_NS;
    if (!trainer->transfer_ns)
        trainer->transfer_ns = DEFAULT_TRANSFER_NS;
    uint32_t lap = (uint32_t)((input->group_count + trainer->batch_groups - 1) / trainer->batch_groups);
    uint32_t turnovers = MEASURED_TURNOVERS * async_steps_to_turn_over(trainer);
    if (!trainer->training_steps)
        trainer->training_steps = MAX(LEAST_DEFAULT_STEPS, MAX(lap, turnovers));
    return true;
}

/* A row that cannot be run has no samples. */
static struct async_training run_row(const struct input *input, const struct simulation_options *options,
                                     const struct trainer *trainer, int row, uint32_t orders)
{
    struct async_training sum = {0};
    struct policy policy;
    for (uint32_t order = 0; order < orders && table_row_policy(input, row, &policy); order++)
        simulate_async_training(input, options, trainer, &policy, order, &sum, NULL);
    return sum;
}

static double samples_an_hour(const struct async_training *sum)
{
    return sum->samples * 3600 / sum->fleet.seconds;
}

static void write_row(const char *name, const struct async_training *sum, double baseline_pace, bool as_json,
                      struct buf *out)
{
    double pace = samples_an_hour(sum), staleness = sum->staleness_sum / sum->samples;
    double past = sum->samples_past_limit / sum->samples, idle = sum->fleet.idle_seconds / sum->fleet.seconds;
    double prefilled = sum->fleet.prefilled_tokens / sum->samples;
    if (as_json)
        buf_printf(out,
                   "{\"policy\":\"%s\",\"samples_per_hour\":%.9g,\"vs_least_in_flight\":%.4f,\"mean_staleness\":%.6g,"
                   "\"worst_staleness\":%u,\"past_limit_share\":%.6g,\"idle_share\":%.6g,"
                   "\"prefilled_tokens_per_sample\":%.0f}\n",
                   name, pace, pace / baseline_pace, staleness, sum->worst_staleness, past, idle, prefilled);
    else
        buf_printf(out, "%-18s %15.0f %8.3fx %10.2f %6u %10.1f%% %6.1f%% %10.0f\n", name, pace, pace / baseline_pace,
                   staleness, sum->worst_staleness, 100 * past, 100 * idle, prefilled);
}

void async_write(const struct input *input, const struct simulation_options *options, const struct trainer *trainer,
                 unsigned rows, uint32_t orders, bool as_json, struct buf *out)
{
    if (!as_json)
        buf_printf(
            out,
            "Simulated: %u step%s on %zu replica%s, with %u group%s in flight and %u in a batch.\n"
            "Training takes %g s, and a transfer %g s in the mode %s.\n\n%-18s %15s %9s %10s %6s %11s %7s %10s\n",
            trainer->training_steps, trainer->training_steps == 1 ? "" : "s", options->replica_count,
            options->replica_count == 1 ? "" : "s", trainer->groups_in_flight,
            trainer->groups_in_flight == 1 ? "" : "s", trainer->batch_groups, ns_to_seconds(trainer->train_ns),
            ns_to_seconds(trainer->transfer_ns), sync_mode_name(__builtin_ctz(trainer->modes)), "policy",
            "samples an hour", "speed-up", "staleness", "worst", "past limit", "idle", "prefilled");
    int baseline_index = choice_find(policy_name, STR("least_in_flight"));
    struct async_training baseline = run_row(input, options, trainer, baseline_index, orders);
    for (int index = 0; table_row_name(index); index++) {
        if (!(rows >> index & 1))
            continue;
        struct async_training row =
            index == baseline_index ? baseline : run_row(input, options, trainer, index, orders);
        if (row.samples > 0)
            write_row(table_row_name(index), &row, samples_an_hour(&baseline), as_json, out);
    }
    if (!as_json)
        buf_printf(
            out,
            "\nSpeed-up is over least_in_flight. Idle is the replicas' time. Prefilled tokens are per sample.\n"
            "Staleness is in versions, from a group's oldest token to the step that trains on it. The limit is %u.\n",
            trainer->staleness_limit);
}
