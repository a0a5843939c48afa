/* A training loop that waits for no wave: it keeps groups in flight, and trains on those that finish first. */
#pragma once

#include "sim/offline/simulation.h"

/* Sums over the measured steps. A sample is as stale as the oldest token of its group. */
struct async_training {
    struct wave_outcome fleet;
    double samples, staleness_sum, samples_past_limit;
    uint32_t worst_staleness;
};

/* The steps in which the trainer takes as many groups as it can have out. */
uint32_t async_steps_to_turn_over(const struct trainer *trainer);

/*
 * Adds to `sum` a run of the trainer, after steps that warm it up. A `shuffle` other than 0 also chooses the group of
 * the input that is sent first. Trace records are appended to `records`, unless it is NULL.
 */
void simulate_async_training(const struct input *input, const struct simulation_options *options,
                             const struct trainer *trainer, const struct policy *policy, uint64_t shuffle,
                             struct async_training *sum, struct buf *records);
