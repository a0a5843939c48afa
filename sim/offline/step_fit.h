/* Fits a replica's costs to the exact steps that the vLLM plugin reported. */
#pragma once

#include "sim/model.h"

#define STEPS_FOR_A_FIT 100

struct exact_step {
    float seconds;
    float decode_requests, decode_context, prefill_tokens;
};

/* Sets the four times of `hardware`. Each step has taken more than no time. */
void step_fit(const struct exact_step *steps, size_t count, struct hardware *hardware);
