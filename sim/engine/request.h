/* What a simulated engine makes of a request's body: its rank, its id, and where each of its choices ends. */
#pragma once

#include "sim/engine/engine.h"

/* Reads the body into choices. Returns 200, or the status with which the request is refused. */
int sim_read_request(struct sim_generation *generation, struct error *error);

/* The token at this position of the choice's output, under the present weights, unless it is the stop token. */
uint32_t sim_choice_token(const struct sim_choice *choice, uint32_t position);

/* Works out where the choice ends under the present weights. */
void sim_choose_end(struct sim_choice *choice);

/* The most that a prompt and its output may add up to. */
uint32_t sim_longest_sequence(const struct sim_engine *engine);
