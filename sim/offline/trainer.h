/* A training loop around a simulation: it waits for a wave, trains on it, and syncs the weights. */
#pragma once

#include "sim/offline/simulation.h"
#include "sync/managed/request.h"

/* Sums over the measured training steps. A token's staleness is the versions from the one that made it to the one
 * trained. */
struct training {
    struct wave_outcome fleet;
    double training_steps, samples, tokens;
    double mixed_samples; /* samples whose tokens came from more than one version */
    double staleness_sum; /* the sum over all tokens */
    uint32_t worst_staleness;
};

/* These two run the simulation meanwhile. The second returns once every engine holds `version`. */
void simulation_pass_time(struct simulation *sim, uint64_t ns);
void simulation_sync(struct simulation *sim, uint32_t version, enum sync_mode mode, uint64_t transfer_ns);

/* Adds to `sum` a run of the trainer, after training steps that warm it up. `shuffle` is as for simulate_waves(). */
void simulate_training(const struct input *input, const struct simulation_options *options,
                       const struct trainer *trainer, const struct policy *policy, enum sync_mode mode,
                       uint64_t shuffle, struct training *sum);
