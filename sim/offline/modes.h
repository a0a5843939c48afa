/* Compares the modes of a weight sync on one input: the table that `tailgate sim` prints for a trainer. */
#pragma once

#include "base/buf.h"
#include "scheduler/policies.h"
#include "sim/offline/input.h"
#include "sim/offline/options.h"

/* Whether anything is said of the trainer. */
bool modes_wanted(const struct trainer *trainer);

/* What is 0 in `given` takes its default. Each figure is over `orders` of arrival. */
void modes_write(const struct input *input, const struct simulation_options *options, const struct trainer *given,
                 const struct policy *policy, uint32_t orders, bool as_json, struct buf *out);
