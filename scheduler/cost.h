/* What a decode step costs on one replica, fitted online. The proportions have a prior, and the time scale none. */
#pragma once

#include "base/util.h"

#define COST_TERMS 4
#define POOL_SLICES 16
#define SETTLED_POOLS 8 /* a fit that has learned from fewer is rough */

/* Seconds: for a step, for each sequence in it, for each token of their context, and for prefilling a token. */
struct step_cost {
    double step, sequence, context_token, prefill_token;
};

/* A stretch of time in which the replica was busy. */
struct stretch {
    double seconds, steps;
    double sequence_seconds, context_seconds; /* the batch's size and context, summed over that time */
    double prefill_tokens;
};

/* All zeros is a fit that has seen nothing. */
struct cost_fit {
    double xx[COST_TERMS][COST_TERMS], xy[COST_TERMS];
    double surprise;                       /* the logarithm of recent step times over fitted ones */
    double usual_sequences, usual_context; /* the load at which the fit is surest */
    double pools;                          /* how many it has learned from, each counted by how far it was trusted */
    double last_error;                     /* If the last pool was far off, this is the logarithm of the factor. */
    struct pool {
        double seconds, steps, tokens, context_area, prefill_tokens;
    } slices[POOL_SLICES]; /* These hold the stretches that it has yet to learn from. */
    size_t full_slices;
    double recent_prefill_tokens; /* The time of these, which fade with each pool, may fall in any slice. */
    double extra_tokens;          /* A step gives each sequence so many tokens beyond the first. */
    struct step_cost fitted,
        per_step;          /* `per_step` includes the surprise, and is zero until something has been seen. */
    struct step_cost cost; /* This is the part of `per_step` that goes to one token for each sequence. */
};

/* The proportions of a typical model on a GPU, with a step of one second. */
extern const struct step_cost typical_proportions;

/* The stretch's `steps` are the tokens that each sequence made, however many of the engine's steps those took. */
void cost_observe(struct cost_fit *fit, const struct stretch *stretch);

/* Sets what speculation gives from now on. The fit is of the engine's own steps, so it outlasts any change in that. */
void cost_set_tokens_per_step(struct cost_fit *fit, double tokens);

/* What one token for each sequence costs, if a step makes so many. */
struct step_cost cost_per_token(const struct step_cost *per_step, double tokens);

/* The time that the stretch's steps and prefills take at this cost. */
double stretch_seconds(const struct step_cost *cost, const struct stretch *stretch);

/* Adds `weight` times `from`. */
void stretch_add(struct stretch *into, const struct stretch *from, double weight);
void step_cost_add(struct step_cost *into, const struct step_cost *from, double weight);

static inline double step_seconds(const struct step_cost *cost, double sequences, double context_tokens)
{
    return cost->step + cost->sequence * sequences + cost->context_token * context_tokens;
}
