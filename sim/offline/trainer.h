/* A training loop around a replay: it waits for a wave, trains on it, and syncs the weights. */
#pragma once

#include "sim/offline/simulation.h"
#include "sync/managed/request.h"

/* Sums over the measured steps. A token's staleness is the versions from the one that made it to the one trained. */
struct training {
    struct wave_outcome fleet;
    double steps, samples, tokens;
    double mixed_samples; /* whose tokens came from more than one version */
    double staleness_sum; /* over tokens */
    uint32_t worst_staleness;
};

/* Adds to `sum` a run of the trainer, after steps that warm it up. `shuffle` is as for replay_run(). */
void replay_train(const struct input *input, const struct replay_options *options, const struct trainer *trainer,
                  const struct policy *policy, enum sync_mode mode, uint64_t shuffle, struct training *sum);
