/* How many tokens a step gives each sequence on one replica, learned from the engine's counters of speculation. */
#pragma once

#include "base/util.h"

#define MOST_TOKENS_PER_STEP 64 /* No draft is so deep, so a higher figure comes from a broken counter. */

struct replica_sample;

/* What an engine reports of its speculation. Each figure is 0 or NaN if it says nothing. */
struct speculation_sample {
    double drafts_total;    /* This counts, over all sequences, the steps that checked a draft. */
    double accepted_total;  /* This counts the tokens that those steps made beyond their first. */
    double tokens_per_step; /* An engine without the counters may give a recent mean. */
};

/* Sums over sequences, in which the past fades. All zeros has seen no speculation. */
struct acceptance {
    double tokens, steps;
};

/* `recent` follows the present batch, and `usual` spans waves. */
struct speculation {
    struct acceptance recent, usual;
};

void speculation_take_sample(struct speculation *speculation, const struct replica_sample *last,
                             const struct replica_sample *sample);

/* This includes the token that every step makes anyway, so it is exactly 1 without speculation. */
static inline double tokens_per_step(struct acceptance acceptance)
{
    return acceptance.steps > 0 ? acceptance.tokens / acceptance.steps : 1;
}
