/* The collective that a trainer forms with what it takes for one engine: its size, and each real engine's ranks. */
#pragma once

#include "sync/trainer/call.h"

/*
 * The engines that can take part in an update, for VEC_FREE(). Ranks that step together do so all or none: one that was
 * left out would not be in doubt, and would yet compute with the others' weights.
 */
engine_list collective_candidates(const struct fleet *fleet);

/* Asks the engines how many GPUs they have. One of the other two follows. */
stage_fn collective_measure;
stage_fn collective_answer_size;

/* Chooses the engines of a join, and gives each its own rank offset. */
stage_fn collective_lay_out;
