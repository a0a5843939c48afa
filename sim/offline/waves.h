/* Sends the input's waves into a simulation, and says how fast they could be at best. */
#pragma once

#include "sim/offline/simulation.h"

/* Sends the input's next wave, and after the last the first again. Free it once it has ended, or the simulation has. */
struct sent_wave *simulation_send_wave(struct simulation *sim);

/* Sends the input's next group in the same way, under a name of its own and without that of a wave. */
struct sent_wave *simulation_send_group(struct simulation *sim);
void sent_wave_free(struct sent_wave *wave);

/*
 * Runs the waves one after another, with one history, and fills an outcome for each. A `shuffle` other than 0 seeds
 * another order of arrival. Trace records are appended to `records`, unless it is NULL.
 */
void simulate_waves(const struct input *input, const struct simulation_options *options, const struct policy *policy,
                    uint64_t shuffle, struct wave_outcome *outcomes, struct buf *records);

struct wave_bound {
    double seconds;          /* This is the slowest episode alone, or all the work spread perfectly. */
    double prefilled_tokens; /* So many are needed if none is prefilled twice. */
};

/* No run of turns [first, end) does better, and none may do as well. */
struct wave_bound wave_lower_bound(const struct input *input, size_t first, size_t end,
                                   const struct simulation_options *options);
