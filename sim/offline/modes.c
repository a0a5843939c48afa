/* Runs each row of the table of sync modes, and writes it as text or JSON. */
#include "sim/offline/table.h"
#include "sim/offline/trainer.h"

bool modes_wanted(const struct trainer *trainer)
{
    return trainer->train_ns || trainer->transfer_ns || trainer->look_ahead || trainer->training_steps ||
           trainer->modes;
}

/* Whole laps of the input give every row the same waves, wherever its warm-up ends. */
static struct trainer with_defaults(struct trainer given, size_t wave_count)
{
    size_t laps = (LEAST_DEFAULT_STEPS + wave_count - 1) / wave_count;
    return (struct trainer){
        .train_ns = given.train_ns ? given.train_ns : DEFAULT_TRAIN_NS,
        .transfer_ns = given.transfer_ns ? given.transfer_ns : DEFAULT_TRANSFER_NS,
        .look_ahead = MAX(given.look_ahead, 1),
        .training_steps = given.training_steps ? given.training_steps : (uint32_t)(laps * wave_count),
        .modes = given.modes ? given.modes : ~0U,
    };
}

static struct training run_row(const struct input *input, const struct simulation_options *options,
                               const struct trainer *trainer, const struct policy *policy, int mode, uint32_t orders)
{
    struct training sum = {0};
    for (uint32_t order = 0; order < orders; order++)
        simulate_training(input, options, trainer, policy, (enum sync_mode)mode, order, &sum);
    return sum;
}

static void write_row(int mode, uint32_t look_ahead, const struct training *sum, double baseline_seconds, bool as_json,
                      struct buf *out)
{
    const char *name = sync_mode_name(mode);
    double pace = sum->training_steps * 3600 / sum->fleet.seconds, speedup = baseline_seconds / sum->fleet.seconds;
    double staleness = sum->staleness_sum / sum->tokens, mixed = sum->mixed_samples / sum->samples;
    double idle = sum->fleet.idle_seconds / sum->fleet.seconds, prefilled = sum->fleet.prefilled_tokens / sum->samples;
    if (as_json)
        buf_printf(out,
                   "{\"mode\":\"%s\",\"look_ahead\":%u,\"waves_per_hour\":%.9g,\"vs_no_look_ahead\":%.4f,"
                   "\"mean_staleness\":%.6g,\"worst_staleness\":%u,\"mixed_share\":%.6g,\"idle_share\":%.6g,"
                   "\"prefilled_tokens_per_sample\":%.0f}\n",
                   name, look_ahead, pace, speedup, staleness, sum->worst_staleness, mixed, idle, prefilled);
    else
        buf_printf(out, "%-8s %6u %14.2f %8.3fx %10.2f %6u %7.2f%% %6.1f%% %10.0f\n", name, look_ahead, pace, speedup,
                   staleness, sum->worst_staleness, 100 * mixed, 100 * idle, prefilled);
}

void modes_write(const struct input *input, const struct simulation_options *options, const struct trainer *given,
                 const struct policy *policy, uint32_t orders, bool as_json, struct buf *out)
{
    struct trainer trainer = with_defaults(*given, input->wave_count), in_turn = trainer;
    in_turn.look_ahead = 0;
    if (!as_json)
        buf_printf(out,
                   "Simulated: %u step%s on %zu replica%s under %s. Training takes %g s, and a transfer %g s.\n\n"
                   "%-8s %6s %14s %9s %10s %6s %8s %7s %10s\n",
                   trainer.training_steps, trainer.training_steps == 1 ? "" : "s", options->replica_count,
                   options->replica_count == 1 ? "" : "s", policy->name, ns_to_seconds(trainer.train_ns),
                   ns_to_seconds(trainer.transfer_ns), "mode", "ahead", "waves an hour", "speed-up", "staleness",
                   "worst", "mixed", "idle", "prefilled");
    struct training baseline = run_row(input, options, &in_turn, policy, MODE_DRAIN, orders);
    write_row(MODE_DRAIN, 0, &baseline, baseline.fleet.seconds, as_json, out);
    for (int mode = 0; sync_mode_name(mode); mode++) {
        if (trainer.modes >> mode & 1) {
            struct training row = run_row(input, options, &trainer, policy, mode, orders);
            write_row(mode, trainer.look_ahead, &row, baseline.fleet.seconds, as_json, out);
        }
    }
    if (!as_json)
        buf_add_text(out, "\nSpeed-up is over the first row; what drain gains is due to looking ahead alone.\n"
                          "Staleness is in versions, over tokens. Mixed samples have more than one version.\n"
                          "Idle is the replicas' time. Prefilled tokens are per sample.\n");
}
