/* Simulates a trace's waves with the speculation that its replays promise, at each depth, and says which is best. */
#pragma once

#include "base/buf.h"
#include "scheduler/policy.h"
#include "sim/offline/input.h"
#include "sim/offline/options.h"

struct draft_outlook {
    uint32_t depth; /* This is the best one, and 0 if the input holds no replays or the fleet already speculates. */
    double plain_seconds, seconds[DRAFT_DEPTHS]; /* These are of the mean wave. A depth that was not run has 0. */
};

/* It runs the input's own order of arrival. */
struct draft_outlook draft_outlook_find(const struct input *input, const struct simulation_options *options,
                                        const struct policy *policy);

/* These append a table, and a member with a comma before it. With no depth they append nothing. */
void draft_outlook_write_text(const struct input *input, const struct draft_outlook *outlook, const char *policy,
                              struct buf *out);
void draft_outlook_write_json(const struct input *input, const struct draft_outlook *outlook, struct buf *out);
