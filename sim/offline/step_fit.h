/* Fits a replica's costs to the exact steps that the vLLM plugin reported. */
#pragma once

#include "sim/model.h"

#define STEPS_FOR_A_FIT 100

struct exact_step {
    float seconds;
    float decode_requests, decode_context, prefill_tokens;
};

/* Sets the four times of `hardware`. The steps are in order, each has taken more than no time, and they may be
 * rescaled. */
void step_fit(struct exact_step *steps, size_t count, struct hardware *hardware);
